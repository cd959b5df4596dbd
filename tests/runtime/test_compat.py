"""A release of PyTorch or Triton that gpuopt does not know costs speed, and says so."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpuopt
from gpuopt.check import check
from gpuopt.runtime import compat, device

PACKAGE = Path(gpuopt.__file__).parent
PRIVATE = re.compile(
    r"\b(?:torch|triton)(?:\.\w+)*\._[a-zA-Z]"
    r"|from (?:torch|triton)\S* import .*\b_[a-z]"
    r"|triton\.(?:backends|runtime|knobs)"
)


def test_private_names_are_in_one_file():
    assert [path.name for path in PACKAGE.rglob("*.py") if PRIVATE.search(path.read_text())] == ["compat.py"]


def test_this_release_of_torch_has_them_all():
    missing = [name for name, value in vars(compat).items() if getattr(value, "__name__", "") == "missing"]
    assert not missing and not compat._substituted


def test_imports_with_none_of_them():
    script = """
import pkgutil, torch
def resolve_name(path): raise AttributeError(path)
pkgutil.resolve_name = resolve_name
import gpuopt
assert "has no torch._C._dynamo.guards._empty_strided_cuda" in str(gpuopt.convert(torch.nn.Linear(4, 4)))
try:
    gpuopt.MXLinear(4, 4)(torch.ones(4))
except RuntimeError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=PACKAGE.parent, capture_output=True, text=True)
    assert "gpuopt needs torch._C._are_functorch_transforms_active, which torch 2." in done.stdout, done.stderr


@pytest.mark.skipif(not compat.HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize(("release", "known"), [((3, 6), True), ((3, 9), True), ((3, 10), False), ((4, 0), False)])
def test_an_unknown_triton_is_named(monkeypatch, capsys, release, known):
    monkeypatch.setattr(compat, "triton_release", lambda: release)
    assert device.describe_gpu(90, 132).gluon == known
    assert compat.direct_gpu(torch.device("cuda", 1)) == (1 if known else None)

    monkeypatch.setitem(device._known, torch.device("meta"), device.Device(90, 132))
    monkeypatch.setattr("gpuopt.check.cases._cases", lambda *_: [])
    check(torch.device("meta"))
    reports = gpuopt.convert(torch.nn.Linear(4, 4)), gpuopt.freeze(torch.nn.Linear(4, 4), "mxfp8")
    for text in (capsys.readouterr().out, *map(str, reports)):
        assert ("Triton {}.{} is not one that gpuopt knows (3.6 to 3.9)".format(*release) in text) != known
