"""The block FP8 matmul for Hopper, in Gluon. It has the tile, the warps and the epilogue of `hopper.py`.

A step of K is a block, which is half as long as a step there. So one ring serves all that a step loads, and scales
are fetched while the tensor cores run.
"""

from gpuopt.quant.matmul.hopper import HALF_M, HALF_N, TILE_M, TILE_N, Epilogue, Sizes, emit, tile_corner, tile_count
from gpuopt.runtime.gluon import (
    Descriptor,
    Shared,
    gl,
    jit,
    tma_load,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from gpuopt.runtime.ring import Ring, await_slot, claim, make_buffers, make_ring, release, slot
from gpuopt.runtime.warpgroup import mma_layout

BLOCK = gl.constexpr(128)


@jit
def _load(sources: gl.tuple, buffers: gl.tuple, ring: Ring, sizes: Sizes) -> None:
    a, b, a_scale, b_scale = sources
    count = 0
    for tile in range(gl.program_id(0), tile_count(sizes), gl.num_programs(0)):
        row, column = tile_corner(tile, sizes)
        for block in range(sizes[2] // BLOCK):
            loaded = claim(ring, count, (TILE_M + TILE_N) * (BLOCK + 4))
            tma_load(a, [row, block * BLOCK], loaded, slot(buffers[0], count))
            tma_load(b, [column, block * BLOCK], loaded, slot(buffers[1], count))
            tma_load(a_scale, [block, row], loaded, slot(buffers[2], count))
            tma_load(b_scale, [block, column], loaded, slot(buffers[3], count))
            count += 1


@jit
def _start(
    buffers: gl.tuple,
    count: gl.tensor,
    spent: gl.tensor,
    never: gl.tensor,
    ROW: gl.constexpr,
    COLUMN: gl.constexpr,
    SHARED: gl.constexpr,
) -> gl.tuple:
    """Queue the product of the quarter tile at ROW and COLUMN, and fetch its scales.

    It overwrites `spent`. ptxas cannot tell that it `never` adds to it, and so does not look for other registers.
    """
    a, b = slot(buffers[0], count).slice(ROW, HALF_M), slot(buffers[1], count).slice(COLUMN, HALF_N)
    product = warpgroup_mma(a, b.permute((1, 0)), spent, use_acc=never, is_async=True)
    rows = slot(buffers[2], count).slice(ROW, HALF_M, 1).permute((1, 0))
    columns = slot(buffers[3], count).slice(COLUMN, HALF_N // SHARED, 1)
    return product, rows.load(spent.type.layout), columns.load(spent.type.layout)


@jit
def _finish(started: gl.tuple, total: gl.tensor) -> gl.tuple:
    """The total with the scaled product added, and the product."""
    product, rows, columns = started
    partial = warpgroup_mma_wait(0, deps=(product,))
    scaled = partial * (rows * columns)
    return scaled if total is None else total + scaled, partial


@jit
def _multiply(
    buffers: gl.tuple,
    staging: Shared,
    ring: Ring,
    epilogue: Epilogue,
    sizes: Sizes,
    ROW: gl.constexpr,
    SHARED: gl.constexpr,
) -> None:
    zero = gl.zeros((HALF_M, HALF_N), gl.float32, mma_layout(HALF_N, 32))
    right, right_row, right_column, count, never = zero, 0, 0, 0, sizes[2] == 1
    for tile in range(gl.program_id(0), tile_count(sizes), gl.num_programs(0)):
        row, column = tile_corner(tile, sizes)
        await_slot(ring, count)
        started = _start(buffers, count, zero, False, ROW, 0, SHARED)
        if tile != gl.program_id(0):  # the last tile's right half is stored while the tensor cores start this one
            emit(right, right_row, right_column, staging, epilogue, sizes)
        left, spent = _finish(started, None)
        right = zero
        for _ in range(BLOCK, sizes[2], BLOCK):
            started = _start(buffers, count, spent, never, ROW, HALF_N, SHARED)
            if SHARED > 1:  # with a scale for each column, waiting this early makes ptxas run out of registers
                await_slot(ring, count + 1)
            right, spent = _finish(started, right)
            release(ring, count)
            count += 1
            if SHARED == 1:
                await_slot(ring, count)
            left, spent = _finish(_start(buffers, count, spent, never, ROW, 0, SHARED), left)
        right = _finish(_start(buffers, count, spent, never, ROW, HALF_N, SHARED), right)[0]
        release(ring, count)
        count += 1
        emit(left, row + ROW, column, staging, epilogue, sizes)
        right_row, right_column = row + ROW, column + HALF_N
    emit(right, right_row, right_column, staging, epilogue, sizes)
    tma_store_wait(0)


@jit(do_not_specialize=["M", "K"])
def block_fp8_kernel(
    a: Descriptor,
    b: Descriptor,
    out: Descriptor,
    a_scale: Descriptor,
    b_scale: Descriptor,
    bias: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    STAGES: gl.constexpr,
    SHARED: gl.constexpr,
) -> None:
    """Read FP8 operands and their [blocks, lines] scales; write their product. SHARED lines of b have one scale.

    Scales have twice as many slots as operands, so none is overwritten until long after its step was handed back.
    """
    a_scales, b_scales = make_buffers(a_scale, 2 * STAGES), make_buffers(b_scale, 2 * STAGES)
    buffers = (make_buffers(a, STAGES), make_buffers(b, STAGES), a_scales, b_scales)
    top_out, bottom_out, ring = make_buffers(out, 1).index(0), make_buffers(out, 1).index(0), make_ring(STAGES)
    gl.warp_specialize(
        [
            (_multiply, (buffers, top_out, ring, (out, None, None, bias), (M, N, K), 0, SHARED)),
            (_multiply, (buffers, bottom_out, ring, (out, None, None, bias), (M, N, K), HALF_M, SHARED)),
            (_load, ((a, b, a_scale, b_scale), buffers, ring, (M, N, K))),
        ],
        [4, 1],
        [240, 24],
    )
