"""The main loop of the warp-specialized FP8 matmul, as Gluon device functions.

One warp loads operands with TMA, which also pads every edge. Two warpgroups each multiply 64 rows of a 128 x 256 tile,
the largest whose float32 totals fit in their registers.

The FP8 accumulator keeps only about 14 bits, so each step of K starts from zero and is added to float32 totals. There
is room for the partial sums of half a tile, hence the left and right halves: one warpgroup adds while the other
multiplies.

Folded operands have a scale for each line, and steps of 256. Each half of b has its own ring, so that it is reloaded as
soon as it has been used. A LOCAL a has a scale for each step instead, which the addition applies. In block FP8 a step
is a block, which is half as long, so one ring serves all that it loads.
"""

from typing import TypeAlias

from gpuopt.ops.matmul.epilogue import apply_factors, load_term
from gpuopt.runtime.gluon import Descriptor, gl, jit, tma_load, warpgroup_mma, warpgroup_mma_wait
from gpuopt.runtime.ring import await_slot, claim, make_buffers, make_ring, release, slot
from gpuopt.runtime.warpgroup import mma_layout

Feed: TypeAlias = gl.tuple  # the buffers of a's halves, b's halves and any block scales; the rings
Local: TypeAlias = gl.tuple  # a's local scales, its rows, and the first of this warpgroup's

TILE_M = gl.constexpr(128)
TILE_N = gl.constexpr(256)
HALF_M = gl.constexpr(64)
HALF_N = gl.constexpr(128)


@jit
def make_feed(a: Descriptor, b: Descriptor, blocks: gl.tuple, STAGES: gl.constexpr) -> Feed:
    """Block scales have twice as many slots as operands, so none is overwritten until long after it was handed back."""
    buffers = (make_buffers(a, STAGES), make_buffers(a, STAGES), make_buffers(b, STAGES), make_buffers(b, STAGES))
    if blocks[0] is None:
        feed = (buffers, (make_ring(STAGES), make_ring(STAGES), make_ring(STAGES)))  # type: Feed
    else:
        scale_buffers = (make_buffers(blocks[0], 2 * STAGES), make_buffers(blocks[1], 2 * STAGES))
        feed = (buffers + scale_buffers, (make_ring(STAGES),))
    return feed


@jit
def load_steps(
    a: Descriptor,
    b: Descriptor,
    blocks: gl.tuple,
    feed: Feed,
    place: gl.tuple,
    count: gl.tensor,
    lines: gl.tuple = None,
) -> gl.tensor:
    """`place` is a tile's first row and column, and where along K it starts and ends. `count` goes up by its steps.

    If the operands are sliced, each is described with its slices one below the other, and has these `lines` in each.
    """
    buffers, rings = feed
    top, bottom, left, right = buffers[:4]
    STEP: gl.constexpr = top.shape[2]
    for along in range(place[2], place[3], STEP):
        row, column, k = place[0], place[1], along
        if lines is not None:
            gl.static_assert(STEP == 256)
            row, column, k = row + (along >> 8) * lines[0], column + (along >> 8) * lines[1], 0
        if blocks[0] is None:  # in the order that the slots come free
            tma_load(b, [column, k], claim(rings[1], count, HALF_N * STEP), slot(left, count))
            loaded = claim(rings[0], count, TILE_M * STEP)
        else:
            loaded = claim(rings[0], count, (TILE_M + TILE_N) * (STEP + 4))
            tma_load(b, [column, k], loaded, slot(left, count))
            tma_load(blocks[0], [k // STEP, row], loaded, slot(buffers[4], count))
            tma_load(blocks[1], [k // STEP, column], loaded, slot(buffers[5], count))
        tma_load(a, [row, k], loaded, slot(top, count))
        tma_load(a, [row + HALF_M, k], loaded, slot(bottom, count))
        if blocks[0] is None:
            loaded = claim(rings[2], count, HALF_N * STEP)
        tma_load(b, [column + HALF_N, k], loaded, slot(right, count))
        count += 1
    return count


@jit
def start_half(
    feed: Feed, count: gl.tensor, spent: gl.tuple, ROW: gl.constexpr, SIDE: gl.constexpr, SHARED: gl.constexpr
) -> gl.tuple:
    """Queue the product of the left or the right half at ROW, and fetch any block scales while it runs.

    `spent` is a product to overwrite, and whether to add to it. ptxas cannot tell that this is never so, and does not
    look for other registers.
    """
    buffers, rings = feed
    if SHARED is None:
        await_slot(rings[1 + SIDE], count)
    a, b = slot(buffers[ROW // HALF_M], count), slot(buffers[2 + SIDE], count).permute((1, 0))
    started = (warpgroup_mma(a, b, spent[0], use_acc=spent[1], is_async=True),)  # type: gl.tuple
    if SHARED is not None:
        rows = slot(buffers[4], count).slice(ROW, HALF_M, 1).permute((1, 0))
        columns = slot(buffers[5], count).slice(SIDE * HALF_N, HALF_N // SHARED, 1)
        started += (rows.load(spent[0].type.layout), columns.load(spent[0].type.layout))
    return started


@jit
def finish_half(
    started: gl.tuple, rings: gl.tuple, count: gl.tensor, total: gl.tensor, local: gl.tensor, SIDE: gl.constexpr
) -> gl.tuple:
    """Hand back what the product has read. Returns the total with the product added, and the product."""
    partial = warpgroup_mma_wait(0, deps=started[:1])
    if len(rings) > 1:
        release(rings[1 + SIDE], count)
    if SIDE == 1:
        release(rings[0], count)
    scaled = partial * local if len(started) == 1 else apply_factors(partial, started[1], started[2])
    return scaled if total is None else total + scaled, partial


@jit
def local_scales(local: Local, k: gl.tensor) -> gl.tensor:
    """Those of a warpgroup's rows in the step at k. With none, 1."""
    if local is None:
        scales = 1.0
    else:
        rows = local[2] + gl.arange(0, HALF_M, gl.SliceLayout(1, mma_layout(HALF_N, 32)))
        scales = load_term(local[0] + (k >> 8).to(gl.int64) * local[1], rows, local[1], 0)
    return scales


@jit
def multiply_steps(
    feed: Feed,
    first: gl.tuple,
    local: Local,
    extent: gl.tuple,
    count: gl.tensor,
    never: gl.tensor,
    ROW: gl.constexpr,
    SHARED: gl.constexpr,
) -> gl.tuple:
    """Go on from the `first` product of a tile, which has been started, and its local scales. Start the last product.

    Returns the left total, and then what `finish_half` takes for the right one.
    """
    rings = feed[1]
    STEP: gl.constexpr = feed[0][0].shape[2]
    EARLY: gl.constexpr = SHARED is not None and SHARED > 1  # otherwise waiting early makes ptxas run out of registers
    started, scales = first
    left, spent = finish_half(started, rings, count, None, scales, 0)
    right = gl.zeros((HALF_M, HALF_N), gl.float32, mma_layout(HALF_N, 32))
    for k in range(extent[0] + STEP, extent[1], STEP):
        upcoming = local_scales(local, k)
        started = start_half(feed, count, (spent, never), ROW, 1, SHARED)
        if EARLY:
            await_slot(rings[0], count + 1)
        right, spent = finish_half(started, rings, count, right, scales, 1)
        count, scales = count + 1, upcoming
        if not EARLY:
            await_slot(rings[0], count)
        started = start_half(feed, count, (spent, never), ROW, 0, SHARED)
        left, spent = finish_half(started, rings, count, left, scales, 0)
    return left, start_half(feed, count, (spent, never), ROW, 1, SHARED), count, right, scales
