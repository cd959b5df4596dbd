"""Sizes at which 32-bit offsets and grid limits give way."""

import pytest
import torch

import gpuopt
from gpuopt import Recipe
from tests.oracle import assert_results, assert_same, problem, require_memory, run


@pytest.mark.large
def test_more_than_2_to_the_31_elements(cuda):
    require_memory(48)
    tokens = 2**23 + 32
    cases = [
        (name, 256) for name in ("mxfp8-local", "mxfp8-folded", "mxfp8-exact", "mxfp4-folded", "nvfp4", "fp8-block")
    ]
    for name, out_features in (*cases, ("mxfp8-local", 257)):
        recipe = Recipe.named(name, stochastic_rounding=False)
        tail_x, weight, bias, tail_dy = problem(cuda, 32, 256, out_features)
        x, dy = tail_x.new_zeros(tokens, 256), tail_x.new_zeros(tokens, out_features)
        x[-32:], dy[-32:] = tail_x, tail_dy
        y, dx, dw, db = run(x, weight, bias, dy, recipe)
        assert_results((y[-32:], dx[-32:], dw, db), tail_x, weight, bias, tail_dy, recipe)
        assert (y[:-32] == bias).all() and not dx[:-32].any()
        del y, dx, dy
    for copy, expected in zip(gpuopt.quantize_both(x, "mxfp8"), gpuopt.quantize_both(tail_x, "mxfp8"), strict=True):
        assert_same(copy.data[-32:].float(), expected.data.float())
        assert_same(copy.scale.view(torch.uint8)[-1], expected.scale.view(torch.uint8)[-1])
    for copy, expected in zip(gpuopt.quantize_both(x, "nvfp4"), gpuopt.quantize_both(tail_x, "nvfp4"), strict=True):
        assert_same(copy.data[-len(expected.data) :], expected.data)
    flat = gpuopt.quantize(x.view(-1), "mxfp8").data[-256:]
    assert_same(flat.float(), gpuopt.quantize(tail_x[-1], "mxfp8").data.float())
    del x, copy, flat
    torch.cuda.empty_cache()


def test_more_than_65535_tiles_along_either_axis(cuda, recipe):
    recipe = Recipe.named(recipe, stochastic_rounding=False)  # whose noise depends on the place
    x, weight, bias, dy = problem(cuda, 128, 16, 8)
    repeats = 2**17 + 1
    y, dx, _, _ = run(x.repeat(repeats, 1), weight, bias, dy.repeat(repeats, 1), recipe)
    torch.testing.assert_close((y[-128:], dx[-128:]), run(x, weight, bias, dy, recipe)[:2])
    wide = gpuopt.mx_linear(weight, x.repeat(repeats, 1), recipe=recipe)
    torch.testing.assert_close(wide[:, -128:], gpuopt.mx_linear(weight, x, recipe=recipe))
