"""The scaled matmul in plain PyTorch: the oracle for the kernels, and the path on devices without them."""

import torch

from gpuopt.quant.cast.reference import element_values
from gpuopt.quant.operand import Operand


def _values(operand: Operand) -> torch.Tensor:
    encoding = operand.encoding
    return operand.data.float() if encoding.decoded else element_values(operand.data, encoding.format.element)


def matmul(a: Operand, b: Operand, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    total = out.new_empty((a.data.shape[0], b.data.shape[0]), dtype=torch.float32)
    torch.mm(_values(a), _values(b).T, out=total)  # autocast leaves a call with `out` in float32
    if not a.encoding.decoded:
        assert a.scale is not None and b.scale is not None
        total *= a.scale[:, None] * b.scale
    if bias is not None:
        total += bias
    out.copy_(total.view(out.shape))
