"""Casts: quantizing a matrix along its rows and its columns, by kernel or by reference as the device allows."""

import torch

from gpuopt.quant.cast import reference
from gpuopt.quant.operand import Copies, Encoding, Operand
from gpuopt.runtime.device import HAS_TRITON, Device

if HAS_TRITON:
    from gpuopt.quant.cast import launcher


def cast(
    device: Device,
    x: torch.Tensor,
    rows: Encoding | None,
    columns: Encoding | None,
    sum_dtype: torch.dtype | None = None,
) -> Copies:
    """The row copy, the column copy and the column sums of a matrix, each only if asked for.

    The two copies are both folded or both not.
    """
    if device.has_kernels and (rows is not None or columns is not None):
        return launcher.cast(device, x, rows, columns, sum_dtype)
    return reference.cast(x, rows, columns, sum_dtype)


def decode(device: Device, columns: Operand) -> torch.Tensor:
    """A column copy's values in bfloat16."""
    return launcher.decode(device, columns) if device.has_kernels else reference.decode(columns)
