"""Tensors of more than 2^31 elements, with only their last rows not zero."""

import pytest
import torch

from tests.ops.cases import CASES, evaluate
from tests.oracle import require_memory

pytestmark = pytest.mark.large


@pytest.mark.parametrize(
    "name, width",
    [(name, 256) for name in CASES if name != "softmax-first"] + [("rms_norm", 2**17), ("softmax", 2**17)],
)
def test_the_last_rows_are_reached(cuda, name, width):
    require_memory(32)
    case, rows = CASES[name], 2**31 // width + 16

    def padded(tensor):
        large = tensor.new_zeros(rows, tensor.shape[1])
        large[-16:] = tensor
        return large

    inputs = case.inputs(cuda, (16, width))
    inputs = [x.repeat(1, 11)[:, :256] if kind == "w" else x for x, kind in zip(inputs, case.kinds, strict=True)]
    inputs = [x.repeat(11)[:256] if kind == "b" else x for x, kind in zip(inputs, case.kinds, strict=True)]
    grad, outputs = torch.randn_like(inputs[0]), 2 if name == "add_rms_norm" else 1
    expected = evaluate(case.ours, inputs, [grad] * outputs)
    large = [padded(x) if kind == "x" else x for x, kind in zip(inputs, case.kinds, strict=True)]
    found = [x[-16:].clone() if len(x) == rows else x for x in evaluate(case.ours, large, [padded(grad)] * outputs)]
    del large
    torch.cuda.empty_cache()
    torch.testing.assert_close(found, expected)
