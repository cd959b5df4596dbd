"""The ops of earlier releases in the calls that `tests/release` has no exported program for."""

import pytest
import torch

import gpuopt
from gpuopt.quant.cast import draw_seed
from gpuopt.quant.recipe import get_recipe, to_text
from gpuopt.quant.weight import quantize_weight
from gpuopt.runtime.device import describe
from tests.oracle import assert_same, problem, run, seeded
from tests.quant.nodes import KINDS, Node

OPS = torch.ops.gpuopt


@pytest.mark.parametrize("copied", [True, False])
def test_the_linears_backward(real_device, recipe, copied):
    x, weight, bias, dy = problem(real_device)
    with seeded(real_device):
        seed = [draw_seed(real_device)] * get_recipe(recipe).stochastic_rounding
    text = to_text(get_recipe(recipe))
    y, *copies = OPS.mx_linear.v1(x, weight, bias, text, x.dtype, copied, copied, *seed)
    saved = copies if copied else (x, None, weight, None)
    grads = OPS.mx_linear_backward.v1(dy, *saved, text, x.shape[1], *[x.dtype] * 3, *seed)
    assert_same((y, *grads), run(x, weight, bias, dy, recipe))


@pytest.mark.parametrize("reused", [True, False])
def test_an_mlps_reused_weights_and_backward(real_device, reused):
    node = Node("mxfp8", **KINDS["norm, gated"]).to(real_device)
    x, weights = torch.randn(9, 80, device=real_device, requires_grad=True), [layer.weight for layer in node.layers]
    (expected,) = node(x)
    dy, biases = torch.randn_like(expected), [node.layers[0].bias, node.layers[2].bias]
    expected = expected, *torch.autograd.grad(expected, (x, node.norm.weight, *weights, *biases), dy)

    options = (to_text(gpuopt.Recipe()), x.dtype, "silu", x.dtype, torch.finfo(x.dtype).eps, 1.0, False)
    parts = [
        part
        for weight in weights
        for part in quantize_weight(describe(weight.device), weight, gpuopt.Recipe()).parts.values()
    ]
    given = [biases[0], x.new_empty(0, dtype=torch.uint8), biases[1]], [], parts * reused, [False] + [not reused] * 3
    with torch.no_grad():
        y, rstd, gate, up, _, _, *copies = OPS.mx_fused.v1(x, node.norm.weight, weights, *given, *options)
        saved = [x, None, node.norm.weight, rstd, gate, up]
        for index in range(3):
            saved += [*(parts[4 * index + 2 : 4 * index + 4] if reused else copies[2 * index : 2 * index + 2]), None]
        features, dtypes = (
            [size for weight in weights for size in weight.shape],
            "torch.float32 " * 6 + "None torch.float32",
        )
        assert_same((y, *OPS.mx_fused_backward.v1([dy], saved, features, dtypes, *options)), expected)
