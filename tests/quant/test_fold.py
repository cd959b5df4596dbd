"""A frozen weight in the node: folded to E4M3, or quantized again as a recipe says."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import gpuopt
from gpuopt.quant.dispatch import choose_encodings
from gpuopt.quant.frozen.fold import fold
from gpuopt.quant.frozen.layout import PACKINGS
from gpuopt.quant.frozen.pack import pack
from gpuopt.quant.operand import allocate_lines
from gpuopt.runtime.device import Device, describe
from tests.oracle import assert_product, assert_same, problem, relative_error, run, seeded, uses_fp8_cores
from tests.quant.frozen import dequantized
from tests.rounding import rounded

FORMATS = ["mxfp8", "fp8-128x128", "mxfp4", "nvfp4"]
FOLDED = choose_encodings(Device(), gpuopt.Recipe(folded=True)).w_rows.stored


def folded(format, packed, shape, columns, device=None):
    copy = allocate_lines(packed.codes, *shape[:: -1 if columns else 1], FOLDED)
    fold(device or describe(packed.codes.device), PACKINGS[format], packed, copy, columns)
    return copy


def values(copy, length):
    return copy.data.view(torch.float8_e4m3fn).double()[:, :length] * copy.scale[:, None]


def weight_of(shape, device):
    """With a square of zeros, whose scale in block FP8 is far above its neighbours'."""
    weight = problem(device, 1, shape[1], shape[0], torch.float32)[1] * 1e-4
    weight[:128, :128] = 0
    return weight


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("columns", [False, True])
def test_is_the_weight_rounded_to_e4m3_by_line(format, columns):
    shape = (150, 200)
    packed = pack(weight_of(shape, "cpu"), PACKINGS[format])
    copy, true = folded(format, packed, shape, columns), dequantized(format, packed, shape).double()
    true, factor = true.T if columns else true, 1.0 if packed.factor is None else packed.factor_value.item()
    powers = (copy.scale / factor).double().log2()
    assert torch.equal(powers, powers.round())
    steps = (true / copy.scale[:, None]).float().bfloat16().double()  # which undoes the factor's rounding
    assert 448 / 64 < steps.abs().amax(1).min() and steps.abs().max() <= 448
    expected = torch.from_numpy(steps.numpy().astype(ml_dtypes.float8_e4m3fn).astype(np.float64))
    assert torch.equal(copy.data.view(torch.float8_e4m3fn).double()[:, : true.shape[1]], expected)
    assert not copy.data[:, true.shape[1] :].any()
    assert relative_error(values(copy, true.shape[1]), true) < (0.03 if format == "nvfp4" else 1e-4)


def assert_kernel(format, shape, device):
    packed = pack(weight_of(shape, device), PACKINGS[format])
    for columns in (False, True):
        found, expected = (folded(format, packed, shape, columns, by) for by in (None, Device()))
        assert_same((values(found, None), found.scale), (values(expected, None), expected.scale))


@pytest.mark.parametrize("format", FORMATS)
def test_kernel(kernel_device, format):
    assert_kernel(format, (131, 150), kernel_device)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(1, 1), (4096, 4096), (17001, 1100), (300, 20000)])
def test_kernel_on_other_shapes(cuda, format, shape):
    assert_kernel(format, shape, cuda)


def converted(weight, bias, format, recipe):
    layer = nn.Linear(*weight.shape[::-1], device=weight.device, dtype=weight.dtype)
    layer.load_state_dict({"weight": weight, "bias": bias})
    gpuopt.freeze(layer, format, include_head=True)
    gpuopt.convert(layer, recipe, include_head=True)
    return layer


def results(layer, x, dy):
    x = x.detach().requires_grad_()
    with seeded(x.device):
        y = layer(x)
    return y, *torch.autograd.grad(y, (x, layer.bias), dy)


@pytest.mark.parametrize("format", ["fp8-128x128", "nvfp4"])
@pytest.mark.parametrize("folds", ["local", True])
def test_products_are_those_of_the_folded_weight(any_device, format, folds):
    x, weight, bias, dy = problem(any_device, in_features=70)
    layer = converted(weight, bias, format, gpuopt.Recipe(folded=folds))
    (y, dx, dbias), packed = results(layer, x, dy), pack(weight, PACKINGS[format])
    for actual, a, columns in ((y, x, False), (dx, dy, True)):
        b = values(folded(format, packed, weight.shape, columns, Device()), a.shape[1])
        b = b.bfloat16() if describe(any_device).capability == 80 else b
        assert_product(actual, rounded(a, "mxfp8", folds), b, None if columns else bias, uses_fp8_cores(any_device))
    assert_product(dbias, torch.ones(1, len(dy), device=dy.device), dy.T)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@pytest.mark.parametrize("recipe", ["mxfp8-exact", "nvfp4", "fp8-block", gpuopt.Recipe(folded=False, input_grad=None)])
def test_other_recipes_quantize_the_decoded_weight(device, format, recipe):
    x, weight, bias, dy = problem(device, in_features=70, dtype=torch.float32)
    layer = converted(weight, bias, format, recipe)
    (y, dx, _, dbias), found = run(x, layer.dequantize(), bias, dy, recipe), results(layer, x, dy)
    torch.testing.assert_close(found[1:], (dx, dbias), rtol=1e-6, atol=1e-5)
    if format == recipe:  # forward reads the stored codes, and does not round them again to squares
        assert_product(found[0], rounded(x, format, False), layer.dequantize(), bias)
    else:
        torch.testing.assert_close(found[0], y, rtol=1e-6, atol=1e-5)
