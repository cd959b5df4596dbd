"""Tiles for kernels that reduce along rows."""

from triton import next_power_of_2

from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import Tile

PART_OF_A_ROW = Tile(1, 16384, warps=32)


def whole_rows(width: int, elements: int, per_thread: int) -> tuple[int, int, int]:
    """The height, width and warps of a tile of whole rows that holds at least `elements`."""
    padded = next_power_of_2(max(width, 1))
    height = max(elements // padded, 1)
    return height, padded, min(max(height * padded // (32 * per_thread), 1), 32)


def widest_row(device: Device) -> int:
    """The widest row that a forward holds whole. A strided one passes through shared memory, in float32."""
    return 32768 if device.shared_bytes > 4 * 32768 else 16384
