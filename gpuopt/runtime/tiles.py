"""Device functions for addressing tiles, shared by every kernel."""

import triton
import triton.language as tl


@triton.jit
def span(tile: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The indices that a tile covers along one axis."""
    return tl.cast(tile, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def offsets(rows: tl.tensor, columns: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor) -> tl.tensor:
    """Element offsets of a tile, widened before multiplying so that they hold past 2^31."""
    return rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride


@triton.jit
def inside(rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Which elements of a tile lie in a height x width matrix."""
    return (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def remaining(tile: tl.tensor, size: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """How much of a tile lies inside along one axis. It is int32, for kernels that cannot afford wider masks."""
    return tl.minimum(size - tl.cast(tile, tl.int64) * SIZE, SIZE).to(tl.int32)


@triton.jit
def load_tile(
    source: tl.tensor, strides: tl.tuple, rows: tl.tensor, columns: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """A tile in float32, with zeros where it is not `present`."""
    return tl.load(source + offsets(rows, columns, strides[0], strides[1]), present, 0.0).to(tl.float32)


@triton.jit
def tile_at(index: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """The row and column of the index-th tile, in reading order."""
    across = tl.cast(tl.cdiv(width, WIDTH), tl.int32)  # a width of 1 is a constant, which has no `to`
    return index // across, index % across


@triton.jit
def locate(index: tl.tensor, down: tl.tensor, across: tl.tensor, GROUP: tl.constexpr) -> tl.tuple:
    """The row and column of the index-th tile in a down x across grid.

    Tiles are visited in bands GROUP tiles tall, so that those in flight together share cache lines.
    """
    first = index // (GROUP * across) * GROUP
    band = tl.minimum(down - first, GROUP)
    within = index % (GROUP * across)
    return first + within % band, within // band
