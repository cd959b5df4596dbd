"""A warpgroup's matmul result in registers, as Gluon device functions."""

import triton

from gpuopt.runtime.gluon import Descriptor, Shared, fence_async_shared, gl, jit, tma_store, tma_store_wait
from gpuopt.runtime.tma import WINDOW

_WINDOW = gl.constexpr(WINDOW)


@triton.constexpr_function
def mma_layout(width: int, depth: int = 16) -> gl.NVMMADistributedLayout:
    """`depth` is how much of K one instruction takes: 32 bytes."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, depth])


@jit
def split_columns(values: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """The pieces that are WIDTH columns wide, from left to right. No value leaves its register."""
    if values.shape[1] > WIDTH:
        left, right = values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()
        pieces = split_columns(left, WIDTH) + split_columns(right, WIDTH)
    else:
        pieces = (gl.convert_layout(values, mma_layout(WIDTH), assert_trivial=True),)
    return pieces


@jit
def join_columns(pieces: gl.tuple) -> gl.tensor:
    """What `split_columns` was given."""
    if len(pieces) > 1:
        both = gl.join(join_columns(pieces[: len(pieces) // 2]), join_columns(pieces[len(pieces) // 2 :]))
        values = both.permute(0, 2, 1).reshape(both.shape[0], 2 * both.shape[1])
        values = gl.convert_layout(values, mma_layout(values.shape[1]), assert_trivial=True)
    else:
        values = pieces[0]
    return values


@jit
def send(values: gl.tensor, target: Descriptor, where: gl.tuple, staging: Shared, turn: gl.tensor) -> None:
    """Store by TMA. The slots of `staging` must take turns."""
    tma_store_wait(staging.shape[0] - 1)
    staging.index(turn).reshape(values.shape).store(values)
    fence_async_shared()
    tma_store(target, where, staging.index(turn))


@jit
def clipped_at(row: gl.tensor, column: gl.tensor, end: gl.tensor) -> gl.tuple:
    """Where to send a tile in a matrix that is `tma.clipped`, so that no row from `end` on is written."""
    return gl.to_tensor(_WINDOW), end, _WINDOW - (end - row), column


@jit
def store_part(
    values: gl.tensor, parts: gl.tensor, part: gl.tensor, row: gl.tensor, column: gl.tensor, TILE_N: gl.constexpr
) -> None:
    """Store float32 values at a row and column of one of the `parts`, which are contiguous tiles of 128 rows."""
    rows = gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))
    columns = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    first = parts + gl.multiple_of((part.to(gl.int64) * 128 + row) * TILE_N + column, 16)
    gl.store(first + rows[:, None] * TILE_N + columns[None, :], values)
