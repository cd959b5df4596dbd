"""Scaled matmuls of quantized copies, by kernel or by reference as the device allows."""

import torch

from gpuopt.ops.matmul import multiply
from gpuopt.quant.matmul import reference
from gpuopt.quant.operand import Operand
from gpuopt.runtime.device import HAS_TRITON, Device
from gpuopt.runtime.memory import empty

if HAS_TRITON:
    from gpuopt.quant.matmul import launcher


def matmul(
    device: Device, a: Operand, b: Operand, shape: tuple[int, ...], dtype: torch.dtype, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """a b^T + bias, accumulated in float32. The operands are on the same path.

    The result is allocated in its final `shape`: autograd forbids in-place ops on a view that an op returns.
    """
    out = empty(a.data, shape, dtype)
    if a.encoding.decoded:
        factors = (a.scale, b.scale) if a.encoding.header else (None, None)
        multiply(device, a.data, b.data.t(), out, bias, factors=factors)
    elif device.has_kernels:
        launcher.matmul(device, a, b, bias, out)
    else:
        reference.matmul(a, b, bias, out)
    return out
