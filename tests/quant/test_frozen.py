"""The frozen formats and the weight-only matmul."""

import pytest
import torch
import torch.nn.functional as F

from gpuopt.quant.frozen import op
from gpuopt.quant.frozen.layout import PACKINGS
from tests.ops.cases import evaluate, incoming
from tests.oracle import DTYPES, assert_product, assert_same, problem, relative_error
from tests.quant.frozen import dequantized, linear, random_parts

every_format = pytest.mark.parametrize("format", PACKINGS)


def assert_frozen(format, device, tokens, in_features, out_features, dtype=torch.bfloat16):
    shape = out_features, in_features
    packed = random_parts(format, *shape, device)
    x, _, bias, dy = problem(device, tokens, in_features, out_features, dtype)
    y, dx, dbias = evaluate(linear(format, packed, shape), [x, bias], [dy])
    weight = dequantized(format, packed, shape)
    if PACKINGS[format].is_rotated:
        for found, true in (
            (y, F.linear(x.double(), weight.double(), bias.double())),
            (dx, dy.double() @ weight.double()),
        ):
            assert relative_error(found, true) < 2 * torch.finfo(dtype).eps + 2e-6
    else:
        assert_product(y, x, weight, bias)
        assert_product(dx, dy, weight.T)
    assert_product(dbias, torch.ones(1, tokens, device=device), dy.T)


@every_format
def test_decoding_is_exact(kernel_device, format):
    packed = random_parts(format, 130, 300, kernel_device)
    found, true = op.weight(list(packed), format, [130, 300], torch.float32), dequantized(format, packed, (130, 300))
    torch.testing.assert_close(found, true, rtol=0, atol=2e-6 * PACKINGS[format].is_rotated)


@every_format
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [3, 70])
def test_products(device, format, dtype, tokens):
    assert_frozen(format, device, tokens, 600, 40, dtype)
