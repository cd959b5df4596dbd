"""The warp-specialized FP8 matmul for Hopper, in Gluon: out = a b^T, times the line scales, plus the bias.

It is persistent. One warp loads operands with TMA, which also pads and clips every edge. Two warpgroups
each multiply 64 rows of a 128 x 256 tile, the largest whose float32 totals fit in their registers.
"""

from typing import TypeAlias

from gpuopt.ops.matmul.schedule import corner
from gpuopt.runtime.gluon import (
    Descriptor,
    Shared,
    fence_async_shared,
    gl,
    jit,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from gpuopt.runtime.ring import Ring, await_slot, claim, make_buffers, make_ring, release, slot
from gpuopt.runtime.warpgroup import mma_layout, split_columns

Sizes: TypeAlias = gl.tuple  # M, N, K
Epilogue: TypeAlias = gl.tuple  # out, any line scales of a and b, bias

TILE_M = gl.constexpr(128)
TILE_N = gl.constexpr(256)
HALF_M = gl.constexpr(64)
HALF_N = gl.constexpr(128)


@jit
def tile_count(sizes: Sizes) -> gl.tensor:
    return gl.cdiv(sizes[0], TILE_M) * gl.cdiv(sizes[1], TILE_N)


@jit
def tile_corner(tile: gl.tensor, sizes: Sizes) -> gl.tuple:
    i, j = corner(tile, sizes[0], sizes[1], TILE_M, TILE_N)[1:]
    return i * TILE_M, j * TILE_N


@jit
def emit(
    total: gl.tensor, row: gl.tensor, column: gl.tensor, staging: Shared, epilogue: Epilogue, sizes: Sizes
) -> None:
    """Scale, add the bias and store, in pieces as wide as the staging buffer."""
    WIDTH: gl.constexpr = staging.shape[1]
    LAYOUT: gl.constexpr = mma_layout(WIDTH)
    out, a_scale, b_scale, bias = epilogue
    M, N = sizes[:2]
    pieces = split_columns(total, WIDTH)
    for index in gl.static_range(total.shape[1] // WIDTH):
        rows = row + gl.arange(0, HALF_M, gl.SliceLayout(1, LAYOUT))
        columns = column + index * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
        piece = pieces[index]
        if a_scale is not None:
            # The scales are multiplied first: one alone could overflow a total that the other brings back.
            row_scales = gl.load(a_scale + rows, rows < M)
            piece *= row_scales[:, None] * gl.load(b_scale + columns, columns < N)[None, :]
        if bias is not None:
            piece += gl.load(bias + columns, columns < N).to(gl.float32)[None, :]
        result = piece.to(staging.dtype)
        tma_store_wait(0)
        staging.store(result)
        fence_async_shared()
        tma_store(out, [row, column + index * WIDTH], staging)


@jit
def _load_halves(a: Descriptor, b: Descriptor, buffers: gl.tuple, rings: gl.tuple, sizes: Sizes) -> None:
    top, bottom, left, right = buffers
    a_ring, left_ring, right_ring = rings
    count = 0
    for tile in range(gl.program_id(0), tile_count(sizes), gl.num_programs(0)):
        row, column = tile_corner(tile, sizes)
        for k in range(0, sizes[2], top.shape[2]):
            # In the order that the slots come free.
            tma_load(b, [column, k], claim(left_ring, count, b.block_type.nbytes), slot(left, count))
            loaded = claim(a_ring, count, 2 * a.block_type.nbytes)
            tma_load(a, [row, k], loaded, slot(top, count))
            tma_load(a, [row + HALF_M, k], loaded, slot(bottom, count))
            tma_load(b, [column + HALF_N, k], claim(right_ring, count, b.block_type.nbytes), slot(right, count))
            count += 1


@jit
def _start_product(a: Shared, b: Shared, b_ring: Ring, count: gl.tensor, unused: gl.tensor) -> gl.tensor:
    await_slot(b_ring, count)
    return warpgroup_mma(slot(a, count), slot(b, count).permute((1, 0)), unused, use_acc=False, is_async=True)


@jit
def _finish_product(product: gl.tensor, b_ring: Ring, count: gl.tensor) -> gl.tensor:
    partial = warpgroup_mma_wait(0, deps=(product,))
    release(b_ring, count)
    return partial


@jit
def _multiply_halves(
    buffers: gl.tuple, rings: gl.tuple, epilogue: Epilogue, sizes: Sizes, FIRST_ROW: gl.constexpr
) -> None:
    a, b_left, b_right, staging = buffers
    a_ring, left_ring, right_ring = rings
    zero = gl.zeros((HALF_M, HALF_N), gl.float32, mma_layout(HALF_N, 32))
    right, right_row, right_column, count = zero, 0, 0, 0
    for tile in range(gl.program_id(0), tile_count(sizes), gl.num_programs(0)):
        row, column = tile_corner(tile, sizes)
        await_slot(a_ring, count)
        product = _start_product(a, b_left, left_ring, count, zero)
        if tile != gl.program_id(0):  # the last tile's right half is stored while the tensor cores start this one
            emit(right, right_row, right_column, staging, epilogue, sizes)
        left, right = _finish_product(product, left_ring, count), zero
        for _ in range(a.shape[2], sizes[2], a.shape[2]):
            partial = _finish_product(_start_product(a, b_right, right_ring, count, zero), right_ring, count)
            release(a_ring, count)
            right += partial
            count += 1
            await_slot(a_ring, count)
            left += _finish_product(_start_product(a, b_left, left_ring, count, zero), left_ring, count)
        right += _finish_product(_start_product(a, b_right, right_ring, count, zero), right_ring, count)
        release(a_ring, count)
        count += 1
        emit(left, row + FIRST_ROW, column, staging, epilogue, sizes)
        right_row, right_column = row + FIRST_ROW, column + HALF_N
    emit(right, right_row, right_column, staging, epilogue, sizes)
    tma_store_wait(0)


@jit(do_not_specialize=["M", "K"])
def fp8_kernel(
    a: Descriptor,
    b: Descriptor,
    out: Descriptor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    bias: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    STAGES: gl.constexpr,
) -> None:
    """Read folded FP8 operands and their line scales; write their product. Launch no more programs than tiles.

    The FP8 accumulator keeps only about 14 bits, so each step of K starts from zero and is added to float32 totals.
    There is room for the partial sums of half a tile, hence the left and right halves: one warpgroup adds while the
    other multiplies. Each half of b has its own ring, so that it is reloaded as soon as it has been used.
    """
    top, bottom = make_buffers(a, STAGES), make_buffers(a, STAGES)
    left, right = make_buffers(b, STAGES), make_buffers(b, STAGES)
    top_out, bottom_out = make_buffers(out, 1).index(0), make_buffers(out, 1).index(0)
    rings = (make_ring(STAGES), make_ring(STAGES), make_ring(STAGES))
    gl.warp_specialize(
        [
            (_multiply_halves, ((top, left, right, top_out), rings, (out, a_scale, b_scale, bias), (M, N, K), 0)),
            (
                _multiply_halves,
                ((bottom, left, right, bottom_out), rings, (out, a_scale, b_scale, bias), (M, N, K), HALF_M),
            ),
            (_load_halves, (a, b, (top, bottom, left, right), rings, (M, N, K))),
        ],
        [4, 1],
        [240, 24],
    )
