"""What every fused op promises, held against a square frozen Linear."""

import functools

import pytest
import torch
import torch.nn.functional as F

from tests.ops.cases import Case, evaluate
from tests.ops.test_compile import (  # noqa: F401
    test_cuda_graph_replay,
    test_opcheck_on_both_ops,
    test_the_op_and_the_direct_way_give_the_same_bits,
)
from tests.ops.test_contract import *  # noqa: F403
from tests.quant.frozen import dequantized, linear, random_parts


@pytest.fixture
def device(real_device):
    """The interpreter would add minutes, and nothing to `test_frozen.py`."""
    return real_device


@pytest.fixture
def case(request):
    where = "cuda:0" if request.node.get_closest_marker("gpu") else "cpu"

    @functools.cache
    def frozen(width, device):
        with torch.inference_mode(False):
            packed = random_parts("mxfp4", width, width, "cpu")
            parts = [None if part is None else part.to(device) for part in packed]
            return linear("mxfp4", parts, (width, width)), dequantized("mxfp4", packed, (width, width)).to(device)

    frozen(33, torch.device(where)), frozen(48, torch.device(where))  # before a test records ops
    return Case(
        lambda x, bias: frozen(len(bias), bias.device)[0](x, bias),
        lambda x, bias: F.linear(x, frozen(len(bias), bias.device)[1].to(x.dtype), bias),
        "xv",
    )


def test_empty_inputs_give_zero_parameter_gradients(device, case):
    """No width is zero, since `freeze` leaves such a layer alone."""
    for shape in [(3, 0, 48), (0, 48)]:
        inputs = case.inputs(device, shape)
        torch.testing.assert_close(evaluate(case.ours, inputs), evaluate(case.theirs, inputs))
