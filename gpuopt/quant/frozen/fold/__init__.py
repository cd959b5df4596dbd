"""Folding a frozen weight: rounding it to E4M3 with one scale for each row, or each column, as FP8 matmuls read it.

A line's scale is the least power of two that brings the largest value that its block scales allow into E4M3's range.
It comes from the scales alone, so the codes are read once. FP8 and MXFP4 codes keep their values, unless those are
about 2^14 below the largest in a block that the line crosses. NVFP4's times their block scales have more bits than
E4M3, and are rounded. Its tensor scale multiplies the line scales, so a device with no FP8 type rounds those values
once more, to bfloat16.
"""

from gpuopt.quant.frozen.layout import Packed, Packing
from gpuopt.quant.operand import Operand
from gpuopt.runtime.device import Device, backend_of

backend = backend_of(__package__)


def fold(device: Device, packing: Packing, packed: Packed, copy: Operand, columns: bool) -> None:
    """Write the row copy or the column copy of a weight that has block scales. On a GPU this is a part of a plan."""
    backend(device).fold(device, packing, packed, copy, columns)
