"""The FP8 matmul in plain PyTorch: the oracle for the kernels, and the path on devices without them."""

import torch

from gpuopt.quant.cast.reference import values_of
from gpuopt.quant.cast.rules import element_values
from gpuopt.quant.operand import Operand


def matmul(a: Operand, b: Operand, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    total = out.new_empty((a.data.shape[0], b.data.shape[0]), dtype=torch.float32)
    if a.encoding.folded:
        assert a.scale is not None and b.scale is not None
        left, right = (element_values(operand.data, operand.encoding.format.element) for operand in (a, b))
        torch.mm(left, right.T, out=total)  # autocast leaves a call with `out` in float32
        total *= a.scale[:, None] * b.scale
    else:
        torch.mm(values_of(a), values_of(b).T, out=total)
    if bias is not None:
        total += bias
    out.copy_(total.view(out.shape))
