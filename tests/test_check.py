"""`python -m gpuopt check`."""

import re
import runpy
import sys
from functools import partial

import pytest

from gpuopt.check import cases
from gpuopt.check.cases import GPU_SIZES
from gpuopt.check.rounds import interleaved
from gpuopt.quant.linear import passes, products
from gpuopt.quant.recipe import RECIPES
from gpuopt.runtime import compat
from gpuopt.runtime.device import Device, _known, describe


def command(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["gpuopt", *arguments])
    with pytest.raises(SystemExit) as exit:
        runpy.run_module("gpuopt", run_name="__main__")
    return exit.value.code, "".join(capsys.readouterr())


def test_passes_and_names_each_recipes_path(device, monkeypatch, capsys):
    code, output = command(monkeypatch, capsys, "check", "--device", str(device))
    assert code == 0 and f"All {46 if describe(device).gluon else 44} checks passed" in output, output
    assert all(f"\n{name}: " in output for name in RECIPES) and "torch 2." in output


def test_a_wrong_row_and_a_kernel_that_raises_each_fail_it(monkeypatch, capsys):
    def spoiled(device, products, matmul=passes.matmul):
        for product in products:
            if product.a.encoding.format.name == "nvfp4":
                raise RuntimeError("no such instruction")
            matmul(device, [product])
            if product.a.encoding.format.block == 128 and product.out.itemsize == 2:  # the reference's are float32
                product.out[-1] *= 1.03

    monkeypatch.setattr(passes, "matmul", spoiled)
    code, output = command(monkeypatch, capsys, "check", "--device", "cpu")
    assert code == 1 and "3 of 44 checks FAILED" in output
    assert "RuntimeError: no such instruction" in output and "Y has a relative error of 0.03" in output


def test_the_speed_of_each_recipe_on_a_chosen_path(real_device, monkeypatch, capsys):
    """In processes of their own, which find the cases by name."""
    monkeypatch.setattr("gpuopt.check.cases._cases", lambda *_: [("nvfp4", None)])
    options = "--device", str(real_device), "--speed", "--path", "reference", "--jobs", "2"
    code, output = command(monkeypatch, capsys, "check", *options)
    assert code == 0 and re.search(r"\nnvfp4: +ok, error \S+, exact \(PyTorch reference\)", output), output
    rows = re.findall(r"\n(\S+) +reference +([\d.]+) +([\d.]+)  \w+ \(PyTorch reference\)", output)
    assert [row[0] for row in rows] == list(RECIPES) and all(float(ms) > 0 for _, ms, _ in rows)


def test_contenders_are_timed_in_turn_and_one_slow_round_does_not_count():
    order, times = [], {"a": [1.0, 90.0, 2.0], "b": [5.0, 4.0, 3.0]}

    def measure(work):
        order.append(work)
        return times[work].pop(0)

    assert interleaved({None: "a", 1: "b"}, measure, 3) == {None: 2.0, 1: 4.0}
    assert "".join(order) == "abbaab"


def test_a_path_that_steps_down_fails_it(blackwell, monkeypatch, capsys):
    def refuse(*_, out):
        raise RuntimeError("no kernel image")

    case = partial(cases._check_recipe, blackwell, (8, 32, 16), RECIPES["mxfp8"])
    monkeypatch.setattr(cases, "_cases", lambda *_: [("mxfp8", case)])
    monkeypatch.setattr(products, "SIZES", (8, 32, 16))
    monkeypatch.setattr(compat, "scaled_mm", refuse)
    monkeypatch.setitem(_known, blackwell, Device(100, 2, scaled_mm=True, is_proven=False))
    code, output = command(monkeypatch, capsys, "check", "--device", str(blackwell), "--jobs", "1")
    assert code == 1 and "by scaled_mm) failed: RuntimeError: no kernel image" in output


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        ("check", "--jobs", "0"),
        ("check", "--path", "cublas"),
        ("check", "--device", "cuda:99"),
        ("check", "--device", "gpu"),
        ("check", "--device", "meta"),
    ],
)
def test_bad_arguments(monkeypatch, capsys, arguments):
    code, output = command(monkeypatch, capsys, *arguments)
    assert code == 2 and "error:" in output


@pytest.mark.parametrize("sms", [114, 132])
@pytest.mark.parametrize("folded", [False, True])
def test_its_sizes_reach_hoppers_own_kernels(sms, folded):
    launcher, (M, K, N) = pytest.importorskip("gpuopt.quant.matmul.launcher"), GPU_SIZES
    configs = launcher.FOLDED if folded else launcher.BLOCK_FP8
    for sizes in ((1, M, N, K), (1, N, K, M)):
        assert launcher.choose_matmul(Device(90, sms, gluon=True), [sizes], configs, True, True)[0].gluon
