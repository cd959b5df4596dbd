"""Casts: quantizing a matrix along its rows and its columns, by kernel or by reference as the device allows."""

import torch

from gpuopt.quant.cast import reference
from gpuopt.quant.operand import Copies, Encoding, Operand
from gpuopt.runtime.device import HAS_TRITON, Device

if HAS_TRITON:
    from gpuopt.quant.cast import launcher


def draw_seed(device: torch.device) -> torch.Tensor:
    """A seed for stochastic rounding. As a tensor from PyTorch's generator, it is new in each replay of a graph."""
    return torch.randint(2**62, (1,), device=device)


def cast(
    device: Device,
    x: torch.Tensor,
    rows: Encoding | None,
    columns: Encoding | None,
    sum_dtype: torch.dtype | None = None,
    seed: torch.Tensor | None = None,
) -> Copies:
    """The row copy, the column copy and the column sums of a matrix, each only if asked for."""
    if device.has_kernels and (rows is not None or columns is not None):
        return launcher.cast(device, x, rows, columns, sum_dtype, seed)
    return reference.cast(x, rows, columns, sum_dtype, seed)


def expand(device: Device, copy: Operand, wanted: Encoding) -> Operand:
    """A copy of codes as tensor cores that cannot take it read it: decoded, or from MXFP4 folded into FP8."""
    if copy.encoding is wanted:
        return copy
    return launcher.expand(device, copy, wanted) if device.has_kernels else reference.expand(copy, wanted)
