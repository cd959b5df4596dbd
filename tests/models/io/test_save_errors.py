"""Each refusal says what is wrong, and leaves the model and the disk as they were."""

import copy
import errno
import json
import os
import sys

import pytest
import torch
from torch import nn

import gpuopt
from tests.models.io.checkpoints import contents, frozen, no_room
from tests.oracle import assert_same

safetensors = pytest.importorskip("safetensors")
safetensors_torch = pytest.importorskip("safetensors.torch")


def stack(**changes):
    layers = dict(a=nn.Linear(8, 8), b=nn.Linear(8, 8), norm=nn.LayerNorm(8), head=nn.Linear(8, 3)) | changes
    return nn.ModuleDict({name: layer for name, layer in layers.items() if layer is not None})


@pytest.fixture
def path(tmp_path):
    gpuopt.save(frozen(stack(), "nvfp4"), tmp_path / "frozen.safetensors")
    return tmp_path / "frozen.safetensors"


def assert_refused(path, message, model=None, error=ValueError):
    model = stack() if model is None else model
    before = copy.deepcopy(model)
    with pytest.raises(error, match=message):
        gpuopt.load(model, path)
    assert repr(model) == repr(before)
    assert_same(model.state_dict(), before.state_dict())


def test_a_file_cut_at_any_length(path):
    whole = path.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    for length in (0, 1, 8, 9, header - 1, header, header + 1, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert_refused(path, f"{path.name}, which is truncated.* has {length} bytes")


def test_a_file_with_other_bytes(path):
    whole = path.read_bytes()
    for changed in (whole[:-40] + bytes(40), whole + b"more", whole[:9] + b"?" + whole[10:]):
        path.write_bytes(changed)
        assert_refused(path, "which is damaged")


def test_foreign_files(path):
    safetensors_torch.save_file(stack().state_dict(), path)
    assert_refused(path, "a safetensors file from elsewhere")
    torch.save(stack().state_dict(), path)
    assert_refused(path, "is not a safetensors file")
    path.write_text('{"abc": {"is": "JSON, with a brace where a header starts"}}')
    assert_refused(path, "is not a safetensors file")
    assert_refused(path.with_name("absent"), "absent", error=FileNotFoundError)
    assert_refused(path.parent, path.parent.name, error=OSError)


@pytest.mark.parametrize(
    ("version", "change", "message"),
    [
        ("3", dict.clear, "format version 2 or less; got 3 .* Upgrade gpuopt"),
        ("one", len, "damaged: its format version is 'one'"),
        ("1", dict.clear, "damaged: its description"),
        ("1", lambda it: it["tied"].update(x="y"), "damaged: its description"),
        ("1", lambda it: it["layers"]["b"].update(format="mxfp6"), "only the formats .*; got 'mxfp6'"),
        ("1", lambda it: it["layers"]["b"].update(dtype="nn"), "damaged: it describes 'b'"),
        ("1", lambda it: it["layers"]["b"].update(in_features="8"), "damaged: it describes 'b'"),
        ("1", lambda it: it["layers"]["b"].update(format="mxfp4"), r"b.scales is .*\[8, 4\], and mxfp4 has .*\[8, 2\]"),
        ("1", lambda it: it["layers"].update(head=it["layers"]["b"]), "damaged: head.codes is missing"),
    ],
)
def test_other_descriptions(path, version, change, message):
    with safetensors.safe_open(path, "pt") as file:
        described = json.loads(file.metadata()["gpuopt.contents"])
    change(described)
    metadata = {"gpuopt.version": version, "gpuopt.contents": json.dumps(described)}
    path.write_bytes(safetensors_torch.save(safetensors_torch.load(path.read_bytes()), metadata))
    assert_refused(path, message)


def tied():
    model = stack()
    model.norm.bias = model.b.bias
    return model


def integer_bias():
    model = stack()
    model.head.bias = nn.Parameter(torch.zeros(3, dtype=torch.long), requires_grad=False)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: stack(b=nn.Identity()), "it has no Linear at b"),
        (lambda: stack(b=nn.Linear(7, 8)), r"b has shape \[8, 7\] in the model, and \[8, 8\] in the file"),
        (lambda: stack(b=nn.Linear(8, 8, bias=False)), "only the file has b.bias"),
        (lambda: stack(norm=None, more=nn.PReLU()), "only the model has more.weight; only the file has norm.bias"),
        (lambda: stack(head=nn.Linear(8, 4)), r"head.weight is torch.float32 \[4, 8\] in the model"),
        (lambda: stack(b=gpuopt.BitLinear(8, 8)), "b cannot be frozen to nvfp4: a BitLinear"),
        (lambda: frozen(stack(), "nvfp4", include_head=True), "head is frozen in the model, and not in the file"),
        (lambda: stack(**dict.fromkeys("ab", nn.Linear(8, 8))), "are tied in the model, and differ in the file"),
        (tied, "b.bias, norm.bias are tied in the model"),
        (integer_bias, "head.bias is torch.int64"),
    ],
)
def test_another_architecture(path, build, message):
    assert_refused(path, f"model must have the architecture that was saved in .*{message}", build())


def test_running_out_of_memory_part_way(path, monkeypatch):
    calls, move = [], torch.Tensor.to

    def fail_late(*args):
        calls.append(None)
        if len(calls) == 5:  # in the second layer
            raise torch.OutOfMemoryError("no room")
        return move(*args)

    monkeypatch.setattr(torch.Tensor, "to", fail_late)
    assert_refused(path, "no room", error=torch.OutOfMemoryError)


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("step", ["write", "fsync", "replace"])
def test_a_failed_save_keeps_the_earlier_file(path, monkeypatch, step, error):
    def fail(*args):
        if step == "write":
            args[1].write_bytes(b"half")
        raise error("disk full")

    before = contents(path.parent)
    monkeypatch.setattr(*((safetensors_torch, "save_file") if step == "write" else (os, step)), fail)
    for target in (path, path.with_name("new")):
        with pytest.raises(error, match="disk full"):
            gpuopt.save(frozen(stack(), "mxfp8"), target)
    assert contents(path.parent) == before


def test_a_write_that_the_system_refuses_is_an_os_error(path):
    before, model = contents(path.parent), frozen(nn.Linear(2048, 2048), "mxfp8")
    with pytest.raises(OSError) as caught, no_room(2**22):
        gpuopt.save(model, path)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path)) and contents(path.parent) == before


class Counter(nn.Module):
    def get_extra_state(self):
        return {"steps": 3}


def test_what_cannot_be_saved(path):
    before, model = contents(path.parent), frozen(stack(), "mxfp8")
    for subject, target, error, message in [
        (stack(), path, ValueError, "model must be frozen"),
        (model.state_dict(), path, TypeError, "model must be an nn.Module; got OrderedDict"),
        (model, None, TypeError, "path must be a str or an os.PathLike; got NoneType"),
        (model, "", ValueError, "path must not be empty"),
        (model, path.parent, IsADirectoryError, "path must be a regular file"),
        (model, path.parent / "absent" / "file", FileNotFoundError, "path must be in a folder that exists"),
        (nn.Sequential(model, nn.PReLU(device="meta")), path, ValueError, "on the meta device; got 1.weight"),
        (nn.Sequential(model, nn.LazyLinear(3)), path, ValueError, "got UninitializedParameter for 1.weight"),
        (nn.Sequential(model, Counter()), path, ValueError, "only parameters and buffers .*; got 1._extra_state"),
    ]:
        with pytest.raises(error, match=message):
            gpuopt.save(subject, target)
    assert contents(path.parent) == before


def test_without_safetensors(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    assert_refused(path, "pip install .safetensors", error=ImportError)
    with pytest.raises(ImportError, match=r"pip install .safetensors"):
        gpuopt.save(frozen(stack(), "mxfp8"), path)
