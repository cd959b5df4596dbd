"""Stored forms that are written out by hand: those older than `tests/release`, and a saved file's bytes."""

import json
import math
import pickle
import struct
import zlib

import pytest
import torch

import gpuopt
from tests.oracle import assert_same, problem, run


def unpickled(kind, **state):
    """Pickle restores an object's attributes as they were saved, without calling its constructor."""
    old = object.__new__(kind)
    vars(old).update(state)
    return pickle.loads(pickle.dumps(old))


def test_a_pickled_recipe():
    pair = ("mxfp8", "mxfp8")
    old = unpickled(gpuopt.Recipe, forward=pair, input_grad=pair, weight_grad=pair, folded=True, requantize_weight=None)
    assert old == gpuopt.Recipe.named("mxfp8-folded")
    tensors = problem("cpu")
    assert_same(run(*tensors, old), run(*tensors, "mxfp8-folded"))


def test_a_pickled_quantized_tensor():
    codes, scales = torch.tensor([[0x38, 0xC0]], dtype=torch.uint8), torch.tensor([129], dtype=torch.uint8)
    old = unpickled(gpuopt.QuantizedTensor, _codes=codes, _scale_bytes=scales, format="mxfp8", dim=1)
    assert old.dequantize().tolist() == [[4.0, -8.0]] and old.scale.shape == (1, 1) and old.tensor_scale is None


def test_the_calls_in_an_exported_program():
    def exported(x, weight, bias, recipe):
        text = "mxfp8*mxfp8,mxfp8*mxfp8,mxfp8*mxfp8,None"
        return torch.ops.gpuopt.mx_linear.v1(x, weight, bias, text, torch.bfloat16, True, True)[0]

    tensors = problem("cpu")
    assert_same(run(*tensors, None, exported), run(*tensors, "mxfp8"))
    codes, scales = torch.ops.gpuopt.quantize.v1(tensors[0], "mxfp8", "up", True, False)
    found = torch.ops.gpuopt.dequantize.v1(codes, scales, "mxfp8", 1)
    assert_same(found, gpuopt.quantize(tensors[0], "mxfp8").dequantize())


def test_a_pickled_report():
    state = dict(converted={"0": "exact"}, skipped={}, heads=(), converted_parameters=4, total_parameters=4)
    assert str(unpickled(gpuopt.Report, **state)).startswith("Converted 1 of 1")


def saved_layer(folder, format, shape, **parts):
    """The weight in a file of version 1, written without gpuopt. A part is its shape and the bytes at some offsets."""
    pytest.importorskip("safetensors")
    header, data = {}, b""
    for name, (size, pieces) in sorted(parts.items()):
        part = bytearray(math.prod(size))
        for offset, piece in pieces.items():
            part[offset : offset + len(piece)] = piece
        dtype = "I8" if name.endswith(("signs", "mixer")) else "U8"
        header[f"0.{name}"] = {"dtype": dtype, "shape": size, "data_offsets": [len(data), len(data) + len(part)]}
        data += part
    layer = dict(format=format, out_features=shape[0], in_features=shape[1], rounds_tokens=False, dtype="float32")
    tied = {f"1.{name}": f"0.{name}" for name in parts}
    contents = {"layers": {"0": layer, "1": layer}, "tied": tied, "transient": [], "crc32": zlib.crc32(data)}
    text = json.dumps(header | {"__metadata__": {"gpuopt.version": "1", "gpuopt.contents": json.dumps(contents)}})
    (folder / "saved").write_bytes(struct.pack("<Q", len(text)) + text.encode() + data)
    model = torch.nn.Sequential(*[torch.nn.Linear(*shape[::-1], bias=False, device="meta")] * 2)
    gpuopt.load(model, folder / "saved")
    return model[1](torch.eye(shape[1])).T


QUARTER = ([4], {0: struct.pack("<f", 0.25)})


@pytest.mark.parametrize(
    ("format", "shape", "parts", "expected"),
    [
        (
            "mxfp8",
            (2, 40),
            dict(codes=([2, 64], {0: b"\x38\xc0", 97: b"\x7e"}), scales=([2, 2], {0: b"\x81", 3: b"\x7e"})),
            {(0, 0): 4, (0, 1): -8, (1, 33): 224},
        ),
        (
            "mxfp4",
            (2, 40),
            dict(codes=([2, 32], {0: b"\xb2", 48: b"\x70"}), scales=([2, 2], {0: b"\x80", 3: b"\x7d"})),
            {(0, 0): 2, (0, 1): -3, (1, 33): 1.5},
        ),
        (
            "nvfp4",
            (2, 40),
            dict(codes=([2, 32], {0: b"\xb2", 48: b"\x70"}), scales=([2, 4], {0: b"\x40", 6: b"\x3c"}), factor=QUARTER),
            {(0, 0): 0.5, (0, 1): -0.75, (1, 33): 2.25},
        ),
        (
            "fp8-128x128",
            (129, 130),
            dict(
                codes=([129, 192], {127: b"\x38\x38", 127 * 192: b"\xc0", 128 * 192: b"\xc0"}),
                scales=([2, 2], {0: b"\x7f\x80\x81\x82"}),
            ),
            {(0, 127): 1, (0, 128): 2, (127, 0): -2, (128, 0): -8},
        ),
        (
            "ternary",
            (2, 40),
            dict(codes=([2, 16], {20: struct.pack("<I", 0xC0017000)}), factor=QUARTER),
            {(1, 16): 0.25, (1, 17): -0.25, (1, 18): -0.25, (1, 31): 0.25},
        ),
    ],
)
def test_a_saved_model(tmp_path, format, shape, parts, expected):
    weight = saved_layer(tmp_path, format, shape, **parts)
    assert {tuple(place): weight[tuple(place)].item() for place in weight.nonzero().tolist()} == expected


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_saved_quip_model(tmp_path, bits):
    mixer = torch.tensor([[1, 1], [-1, 1]])
    signs = [1 - 2 * (torch.arange(256) % period == 0) for period in (3, 5)]
    # The second point of the second row: the table's row 1, with coordinate 2 negated, shifted down.
    codes = ([256, 64], {64: struct.pack("<II", 1 << 8, 1 << 5 | 1 << 29)})
    table = {0: struct.pack("<II", 0x44444444, 0x34464445)}
    parts = dict(codes=codes, factor=QUARTER, table=([1024], table))
    for side, sign, matrix in (("in", signs[0], mixer), ("out", signs[1], mixer.T)):
        parts[f"{side}_signs"] = [256], {0: struct.pack("256b", *sign.tolist())}
        parts[f"{side}_mixer"] = [2, 2], {0: struct.pack("4b", *matrix.flatten().tolist())}
    values = torch.full((256, 256), 0.75)
    values[1, 8:16] = torch.tensor([1.25, 2.25, -0.75, 0.25, 0.25, 0.25, 0.25, 0.25])
    if bits == 3:
        second = {1024: struct.pack("<II", 0x44444444, 0x44444464)}
        parts |= dict(residual=([256, 32], {33: b"\x01"}), table=([2048], table | second))
        values[1, 10] += 0.490234375
    if bits == 4:
        parts["residual"] = codes
        values *= 1.2890625
    sylvester = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)])
    inputs, outputs = torch.kron(mixer, sylvester) * signs[0], torch.kron(mixer.T.contiguous(), sylvester) * signs[1]
    expected = (outputs.T / 16) @ (values.bfloat16().float() / 4) @ (inputs / 16)
    assert_same(saved_layer(tmp_path, f"quip-{bits}", (256, 256), **parts), expected)
