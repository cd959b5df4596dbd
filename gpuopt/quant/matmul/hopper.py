"""The warp-specialized FP8 matmul for Hopper, in Gluon: out = a b^T, scaled, plus the bias, for up to three products.

It is persistent, and the products' tiles make one list, so that together they fill their waves. One warp loads operands
with TMA, which also pads and clips every edge. Two warpgroups each multiply 64 rows of a 128 x 256 tile, the largest
whose float32 totals fit in their registers.

The FP8 accumulator keeps only about 14 bits, so each step of K starts from zero and is added to float32 totals. There
is room for the partial sums of half a tile, hence the left and right halves: one warpgroup adds while the other
multiplies.

Folded operands have a scale for each line, and steps of 256. Each half of b has its own ring, so that it is reloaded as
soon as it has been used. A LOCAL a has a scale for each step instead, which the addition applies. In block FP8 a step
is a block, which is half as long, so one ring serves all that it loads.
"""

from typing import TypeAlias

from gpuopt.ops.matmul.epilogue import add_bias, apply_factors, load_term
from gpuopt.ops.matmul.schedule import corner, extent
from gpuopt.runtime.gluon import (
    Descriptor,
    gl,
    jit,
    tma_load,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from gpuopt.runtime.ring import await_slot, claim, make_buffers, make_ring, release, slot
from gpuopt.runtime.warpgroup import mma_layout, send, split_columns, store_part

Work: TypeAlias = gl.tuple  # each product's a, b and out; the schedule's whole, tail, share and units; the partial sums
Feed: TypeAlias = gl.tuple  # the buffers of a's halves, b's halves and any block scales; the rings
Epilogue: TypeAlias = gl.tuple  # each product's scales of a and b, or None; each one's bias, or None; staging

TILE_M = gl.constexpr(128)
TILE_N = gl.constexpr(256)
HALF_M = gl.constexpr(64)
HALF_N = gl.constexpr(128)


@jit
def _pick(items: gl.tuple, which: gl.tensor) -> gl.tuple:
    picked = items[0]
    for index in gl.static_range(1, len(items)):
        if which == index:
            picked = items[index]
    return picked


@jit
def _locate(unit: gl.tensor, work: Work, SPLIT: gl.constexpr) -> gl.tuple:
    """Which product a unit is of, the first row and column of its tile, and where along K it starts and ends."""
    products, whole, tail, share = work[:4]
    tile, which, start = unit, 0, 0
    if SPLIT:  # the products then have one K
        tile, start, end = extent(unit, whole, tail, share, products[0][0].shape[1])
    for index in gl.static_range(len(products) - 1):
        tiles = gl.cdiv(products[index][0].shape[0], TILE_M) * gl.cdiv(products[index][1].shape[0], TILE_N)
        if (which == index) & (tile >= tiles):
            which, tile = which + 1, tile - tiles
    a, b = _pick(work[0], which)[:2]
    i, j = corner(tile, a.shape[0], b.shape[0], TILE_M, TILE_N)[1:]
    return which, i * TILE_M, j * TILE_N, start, end if SPLIT else a.shape[1]


@jit
def _load(work: Work, blocks: gl.tuple, buffers: gl.tuple, rings: gl.tuple) -> None:
    top, bottom, left, right = buffers[:4]
    STEP: gl.constexpr = top.shape[2]
    count = 0
    for unit in range(gl.program_id(0), work[4], gl.num_programs(0)):
        which, row, column, start, end = _locate(unit, work, work[5] is not None)
        a, b = _pick(work[0], which)[:2]
        for k in range(start, end, STEP):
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


@jit
def _start(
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
def _finish(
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
def _local_scales(epilogue: Epilogue, work: Work, where: gl.tuple, k: gl.tensor, LOCAL: gl.constexpr) -> gl.tensor:
    """Those of a warpgroup's rows in the step at k, or 1. `where` is the product and the first row."""
    if LOCAL:
        M = _pick(work[0], where[0])[0].shape[0]
        rows = where[1] + gl.arange(0, HALF_M, gl.SliceLayout(1, mma_layout(HALF_N, 32)))
        scales = load_term(_pick(epilogue[0], where[0])[0] + (k >> 8).to(gl.int64) * M, rows, M, 0)
    else:
        scales = 1.0
    return scales


@jit
def _store(
    total: gl.tensor, where: gl.tuple, work: Work, epilogue: Epilogue, SPLIT: gl.constexpr, LOCAL: gl.constexpr
) -> None:
    """Scale a quarter of a tile and store it: with the bias, in pieces as wide as the staging, or as partial sums."""
    scales, biases, staging = epilogue
    WIDTH: gl.constexpr = staging.shape[2]
    LAYOUT: gl.constexpr = mma_layout(WIDTH)
    unit, which, row, column = where
    out = _pick(work[0], which)[2]
    M, N, column = out.shape[0], out.shape[1] >> 2 << 2, column >> 2 << 2  # as they were, but known to come in pairs
    pieces = split_columns(total, WIDTH)
    for index in gl.static_range(HALF_N // WIDTH):
        piece, first = pieces[index], column + index * WIDTH
        rows = row + gl.arange(0, HALF_M, gl.SliceLayout(1, LAYOUT))
        columns = first + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
        if scales is not None:
            a_scale, b_scale = _pick(scales, which)
            a_factor = 1.0 if LOCAL else load_term(a_scale, rows, M, 0)
            piece = apply_factors(piece, a_factor, load_term(b_scale, columns, N, 1))
        if SPLIT:
            store_part(piece, work[5], unit - work[1], row & (TILE_M - 1), first & (TILE_N - 1), TILE_N)
        else:
            result = add_bias(piece, None if biases is None else _pick(biases, which), columns, N)
            send(result.to(staging.dtype), out, [row, first], staging, 0)


@jit
def _multiply_units(
    work: Work,
    feed: Feed,
    epilogue: Epilogue,
    ROW: gl.constexpr,
    SHARED: gl.constexpr,
    LOCAL: gl.constexpr,
    SPLIT: gl.constexpr,
    count: gl.tensor,
) -> gl.tensor:
    """This program's whole tiles, or its parts of the tail. `count` goes up by their steps."""
    rings = feed[1]
    STEP: gl.constexpr = feed[0][0].shape[2]
    EARLY: gl.constexpr = SHARED is not None and SHARED > 1  # otherwise waiting early makes ptxas run out of registers
    first, stop = gl.program_id(0) + (work[1] if SPLIT else 0), work[4] if SPLIT else work[1]
    zero = gl.zeros((HALF_M, HALF_N), gl.float32, mma_layout(HALF_N, 32))
    right, last, never = zero, (0, 0, 0, 0), False if SHARED is None else stop == 0
    for unit in range(first, stop, gl.num_programs(0)):
        which, row, column, start, end = _locate(unit, work, SPLIT)
        local = _local_scales(epilogue, work, (which, row + ROW), gl.to_tensor(start), LOCAL)
        await_slot(rings[0], count)
        started = _start(feed, count, (zero, False), ROW, 0, SHARED)
        if unit != first:  # the last tile's right half is stored while the tensor cores start this one
            _store(right, last, work, epilogue, SPLIT, LOCAL)
        left, spent = _finish(started, rings, count, None, local, 0)
        right = zero
        for k in range(start + STEP, end, STEP):
            upcoming = _local_scales(epilogue, work, (which, row + ROW), k, LOCAL)
            started = _start(feed, count, (spent, never), ROW, 1, SHARED)
            if EARLY:
                await_slot(rings[0], count + 1)
            right, spent = _finish(started, rings, count, right, local, 1)
            count, local = count + 1, upcoming
            if not EARLY:
                await_slot(rings[0], count)
            left, spent = _finish(_start(feed, count, (spent, never), ROW, 0, SHARED), rings, count, left, local, 0)
        right = _finish(_start(feed, count, (spent, never), ROW, 1, SHARED), rings, count, right, local, 1)[0]
        count += 1
        _store(left, (unit, which, row + ROW, column), work, epilogue, SPLIT, LOCAL)
        last = (unit, which, row + ROW, column + HALF_N)
    if first < stop:
        _store(right, last, work, epilogue, SPLIT, LOCAL)
    return count


@jit
def _multiply(
    work: Work, feed: Feed, epilogue: Epilogue, ROW: gl.constexpr, SHARED: gl.constexpr, LOCAL: gl.constexpr
) -> None:
    count = _multiply_units(work, feed, epilogue, ROW, SHARED, LOCAL, False, gl.to_tensor(0))
    if work[5] is not None:
        _multiply_units(work, feed, epilogue, ROW, SHARED, LOCAL, True, count)
    tma_store_wait(0)


@jit(do_not_specialize=["whole", "tail", "share", "units"])
def hopper_fp8_kernel(
    a0: Descriptor,
    b0: Descriptor,
    out0: Descriptor,
    a1: Descriptor,
    b1: Descriptor,
    out1: Descriptor,
    a2: Descriptor,
    b2: Descriptor,
    out2: Descriptor,
    a_blocks: Descriptor,
    b_blocks: Descriptor,
    scales: gl.tuple,
    biases: gl.tuple,
    partial_sums: gl.tensor,
    whole: gl.tensor,
    tail: gl.tensor,
    share: gl.tensor,
    units: gl.tensor,
    STAGES: gl.constexpr,
    PRODUCTS: gl.constexpr,
    SHARED: gl.constexpr,
    LOCAL: gl.constexpr,
) -> None:
    """Read FP8 operands and their scales; write whole tiles, and the tail's partial sums.

    If there is a tail, `whole` is full waves.
    Block FP8 is one product, with [blocks, lines] scales, of which SHARED lines of b have one. Those have twice as many
    slots as operands, so none is overwritten until long after its step was handed back.
    """
    products = ((a0, b0, out0), (a1, b1, out1), (a2, b2, out2))[:PRODUCTS]
    buffers = (make_buffers(a0, STAGES), make_buffers(a0, STAGES), make_buffers(b0, STAGES), make_buffers(b0, STAGES))
    if SHARED is None:
        feed = (buffers, (make_ring(STAGES), make_ring(STAGES), make_ring(STAGES)))  # type: Feed
    else:
        scale_buffers = (make_buffers(a_blocks, 2 * STAGES), make_buffers(b_blocks, 2 * STAGES))
        feed = (buffers + scale_buffers, (make_ring(STAGES),))
    top_out, bottom_out = make_buffers(out0, 1), make_buffers(out0, 1)
    work = (products, whole, tail, share, units, partial_sums)
    gl.warp_specialize(
        [
            (_multiply, (work, feed, (scales, biases, top_out), 0, SHARED, LOCAL)),
            (_multiply, (work, feed, (scales, biases, bottom_out), HALF_M, SHARED, LOCAL)),
            (_load, (work, (a_blocks, b_blocks), feed[0], feed[1])),
        ],
        [4, 1],
        [240, 24],
    )
