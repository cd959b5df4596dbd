"""The FP8 matmul that stores its result: out = a b^T, scaled, plus the bias, for up to three products.

Each may have a low-rank term, and a lone product may be added to a residual or be in groups.

It is persistent, and the products' tiles make one list, so that together they fill their waves.
"""

from typing import TypeAlias

from gpuopt.ops.matmul.epilogue import add_bias, apply_factors, load_term
from gpuopt.ops.matmul.schedule import corner, extent, grouped_rows, grouped_tile, grouped_units
from gpuopt.quant.matmul.hopper import low_rank
from gpuopt.quant.matmul.hopper.loop import (
    HALF_M,
    HALF_N,
    TILE_M,
    TILE_N,
    Feed,
    finish_half,
    load_steps,
    local_scales,
    make_feed,
    multiply_steps,
    start_half,
)
from gpuopt.runtime.gluon import Descriptor, Shared, barrier, gl, jit, mbarrier, tma_load, tma_store_wait
from gpuopt.runtime.ring import await_slot, make_buffers
from gpuopt.runtime.warpgroup import clipped_at, mma_layout, send, split_columns, store_part

# Each product's a, b and out; the schedule's whole, tail, share and units; the partial sums; any groups' table, sizes
# and ALONG_K.
Work: TypeAlias = gl.tuple
# Each product's scales; each one's bias; each one's low-rank term; the residual and its barrier; the staging; RANK
# and ADAPTED.
Epilogue: TypeAlias = gl.tuple


@jit
def _pick(items: gl.tuple, which: gl.tensor) -> gl.tuple:
    picked = items[0]
    for index in gl.static_range(1, len(items)):
        if which == index:
            picked = items[index]
    return picked


@jit
def _locate(unit: gl.tensor, work: Work, SPLIT: gl.constexpr) -> gl.tuple:
    """Which product a unit is of, the first row and column of its tile, and where along K it starts and ends.

    In groups, its entry in their table takes the place of the product.
    """
    if work[6] is None:
        found = _locate_in_products(unit, work, SPLIT)
    else:
        found = grouped_tile(unit, work[6], work[7], TILE_M, TILE_N, work[8])
    return found


@jit
def _locate_in_products(unit: gl.tensor, work: Work, SPLIT: gl.constexpr) -> gl.tuple:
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
def _load(work: Work, blocks: gl.tuple, feed: Feed) -> None:
    count = 0
    for unit in range(gl.program_id(0), work[4], gl.num_programs(0)):
        found = _locate(unit, work, work[5] is not None)
        a, b = _pick(work[0], found[0])[:2]
        if work[6] is None:
            count = load_steps(a, b, blocks, feed, found[1:], count)
        else:
            sizes = work[7]
            line = found[2] + grouped_rows(found[0], work[6], sizes, work[8])[0] * sizes[4]
            count = load_steps(a, b, blocks, feed, (found[1], line) + found[3:], count, (sizes[0], sizes[3]))


@jit
def _make_barrier() -> Shared:
    loaded = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(loaded, count=1)
    return loaded


@jit
def _fetch(source: Descriptor, where: gl.tuple, loaded: Shared, staging: Shared) -> None:
    """Start loading a piece into the staging, once the last store has left it. Loads into registers are slower."""
    tma_store_wait(0)
    barrier()
    mbarrier.expect(loaded, source.block_type.nbytes)
    tma_load(source, where, loaded, staging.index(0))


@jit
def _store(
    total: gl.tensor,
    where: gl.tuple,
    work: Work,
    epilogue: Epilogue,
    SPLIT: gl.constexpr,
    LOCAL: gl.constexpr,
    SIDE: gl.constexpr,
) -> None:
    """Scale a quarter of a tile and store it: with the bias, in pieces as wide as the staging, or as partial sums.

    The left SIDE and the right take turns, which gives the phase of the residual's barrier.
    """
    scales, biases, terms, residual, loaded, staging = epilogue[:6]
    RANK: gl.constexpr = epilogue[6]
    WIDTH: gl.constexpr = staging.shape[-1]
    LAYOUT: gl.constexpr = mma_layout(WIDTH)
    unit, which, row, column = where
    out = _pick(work[0], which)[2]
    M, N, column = out.shape[0], out.shape[-1] >> 2 << 2, column >> 2 << 2  # as they were, but known to come in pairs
    bias, first_scale = None if biases is None else _pick(biases, which), 0
    if work[6] is not None:
        group, shift, end = grouped_rows(which, work[6], work[7], work[8])
        first_scale = group * (work[7][5] >> 2 << 2)
        if biases is not None:
            bias += group * N
    pieces = split_columns(total, WIDTH)
    for index in gl.static_range(HALF_N // WIDTH):
        piece, first = pieces[index], column + index * WIDTH
        if not SPLIT and residual is not None:
            _fetch(residual, [row, first], loaded, staging)
        rows = row + gl.arange(0, HALF_M, gl.SliceLayout(1, LAYOUT))
        columns = first + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
        if terms is not None:
            is_added = (epilogue[7] >> which) & 1 != 0
            if SPLIT:
                is_added &= unit - work[1] < work[2]
            term = _pick(terms, which)
            place = (row, first, gl.where(is_added, M, 0), gl.where(is_added, N, 0))
            early = low_rank.fetch(term, place, 0, RANK, WIDTH) if RANK == 16 else None  # more would spill
        if scales is not None:
            a_scale, b_scale = _pick(scales, which)
            a_factor = 1.0 if LOCAL else load_term(a_scale, rows, M, 0)
            piece = apply_factors(piece, a_factor, load_term(b_scale + first_scale, columns, N, 1))
        if terms is not None:
            piece = low_rank.add(piece, early, term, place, RANK)
        if SPLIT:
            store_part(piece, work[5], unit - work[1], row & (TILE_M - 1), first & (TILE_N - 1), TILE_N)
        else:
            result = add_bias(piece, bias, columns, N).to(staging.dtype)
            if residual is not None:
                mbarrier.wait(loaded, (SIDE * len(pieces) + index) % 2)
                result += staging.index(0).load(LAYOUT)
            send(result, out, (row, first) if work[6] is None else clipped_at(row + shift, first, end), staging, 0)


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
    first, stop = gl.program_id(0) + (work[1] if SPLIT else 0), work[4] if SPLIT else work[1]
    zero = gl.zeros((HALF_M, HALF_N), gl.float32, mma_layout(HALF_N, 32))
    right, last, never = zero, (0, 0, 0, 0), False if SHARED is None else stop == 0
    for unit in range(first, stop, gl.num_programs(0)):
        which, row, column, start, end = _locate(unit, work, SPLIT)
        lines = _pick(work[0], which)[0].shape[0] if work[6] is None else work[7][0]
        local = (_pick(epilogue[0], which)[0], lines, row + ROW) if LOCAL else None
        scales = local_scales(local, gl.to_tensor(start))
        await_slot(rings[0], count)
        started = start_half(feed, count, (zero, False), ROW, 0, SHARED)
        if unit != first:  # the last tile's right half is stored while the tensor cores start this one
            _store(right, last, work, epilogue, SPLIT, LOCAL, 1)
        left, started, count, right, scales = multiply_steps(
            feed, (started, scales), local, (start, end), count, never, ROW, SHARED
        )
        right = finish_half(started, rings, count, right, scales, 1)[0]
        count += 1
        _store(left, (unit, which, row + ROW, column), work, epilogue, SPLIT, LOCAL, 0)
        last = (unit, which, row + ROW, column + HALF_N)
    if first < stop:
        _store(right, last, work, epilogue, SPLIT, LOCAL, 1)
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
    residual: Descriptor,
    scales: gl.tuple,
    biases: gl.tuple,
    terms: gl.tuple,
    partial_sums: gl.tensor,
    table: gl.tensor,
    whole: gl.tensor,
    tail: gl.tensor,
    share: gl.tensor,
    units: gl.tensor,
    group_sizes: gl.tuple,
    STAGES: gl.constexpr,
    PRODUCTS: gl.constexpr,
    SHARED: gl.constexpr,
    LOCAL: gl.constexpr,
    RANK: gl.constexpr = 0,
    ADAPTED: gl.constexpr = 0,
    ALONG_K: gl.constexpr = False,
) -> None:
    """Read FP8 operands and their scales; write whole tiles, and the tail's partial sums.

    If there is a tail, `whole` is full waves.
    Block FP8 is one product, with [blocks, lines] scales, of which SHARED lines of b have one.
    ADAPTED has a bit for each product to which its low-rank term is added.
    With a `table` the product is in groups: its operands are sliced, and `out` is clipped.
    """
    products = ((a0, b0, out0), (a1, b1, out1), (a2, b2, out2))[:PRODUCTS]
    feed = make_feed(a0, b0, (a_blocks, b_blocks), STAGES)
    top_out, bottom_out = make_buffers(out0, 1), make_buffers(out0, 1)
    top_loaded, bottom_loaded = _make_barrier(), _make_barrier()
    if table is not None and not ALONG_K:
        whole = grouped_units(table, group_sizes, TILE_N)
        units = whole
    work = (products, whole, tail, share, units, partial_sums, table, group_sizes, ALONG_K)
    gl.warp_specialize(
        [
            (
                _multiply,
                (work, feed, (scales, biases, terms, residual, top_loaded, top_out, RANK, ADAPTED), 0, SHARED, LOCAL),
            ),
            (
                _multiply,
                (
                    work,
                    feed,
                    (scales, biases, terms, residual, bottom_loaded, bottom_out, RANK, ADAPTED),
                    HALF_M,
                    SHARED,
                    LOCAL,
                ),
            ),
            (_load, (work, (a_blocks, b_blocks), feed)),
        ],
        [4, 1],
        [240, 24],
    )
