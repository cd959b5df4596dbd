"""The jobs that cast to MXFP8, as device functions. They are bound by memory, so one read serves every use."""

import triton
import triton.language as tl

from gpuopt.quant.cast.grouped import columns_of_group, group_at, read_rows, rows_of_group, store_gain_sums, tile_of
from gpuopt.quant.cast.layout import SLICE, encoding_of, line_bytes, store_codes, store_scales, store_sums
from gpuopt.quant.cast.rounding import (
    abs_bits,
    block_scale,
    decode,
    encode,
    encode_words,
    larger,
    largest,
    scale_byte,
    scale_factor,
    scale_inverse,
    scale_value,
)
from gpuopt.runtime.tiles import inside, load_tile, span


@triton.jit
def _raise_amax(amax: tl.tensor, tile: tl.tensor, AXIS: tl.constexpr, lines: tl.tensor, count: tl.tensor) -> None:
    """The hint gives adjacent lines to adjacent threads, so that a warp's atomics touch few sectors."""
    if amax is not None:
        places = tl.max_contiguous(amax.to(tl.pointer_type(tl.int32)) + lines, 1)
        tl.atomic_max(places, abs_bits(largest(tile, AXIS)), lines < count, sem="relaxed")


@triton.jit
def store_copy(
    tile: tl.tensor,
    copy: tl.tuple,
    place: tl.tuple,
    pitch: tl.tensor,
    ENCODING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    JOB: tl.constexpr,
    first: tl.tensor = 0,
) -> None:
    """Quantize and store a float32 tile.

    Folded scales come from the amax or its address, unless lines are whole. That of line 0 lies `first` past it.
    """
    LINES: tl.constexpr = tile.shape[0]
    STEPS: tl.constexpr = tile.shape[1]
    BLOCK: tl.constexpr = min(ENCODING.block, STEPS)
    ELEMENT: tl.constexpr = ENCODING.format.element
    NATIVE: tl.constexpr = JOB.native
    data, scale, amax = copy
    if ENCODING.folded:
        lines, count = span(place[0], LINES), place[2]
        if amax is None:
            sizes = abs_bits(largest(tile, 1))
        else:
            sizes = abs_bits(tl.load(amax + first + lines, lines < count, 0.0)) if amax.dtype.is_ptr() else amax
        stored = scale_byte(sizes, ENCODING)[:, None]
        multiplier = scale_inverse(stored)
        if amax is None:
            tl.store(scale + lines[:, None], scale_value(stored), lines[:, None] < count)
    else:
        tile = tl.reshape(tile, (LINES, STEPS // BLOCK, BLOCK))
        stored, multiplier = block_scale(abs_bits(largest(tile, 2)), None, ENCODING, NATIVE)
        if not ENCODING.decoded:
            store_scales(scale_value(stored) if ENCODING.local else stored, scale, place, ENCODING, TRANSPOSED, pitch)
        stored, multiplier = stored[:, :, None], multiplier[:, :, None]

    length = line_bytes(place[3], ENCODING)
    if TRANSPOSED and NATIVE and STEPS == 256 and not ENCODING.decoded:  # each thread has words of its own
        result = encode_words(tl.reshape(tile * multiplier, (LINES, STEPS)), ELEMENT)
        store_codes(result, data.to(tl.pointer_type(tl.int32)), place, (length // 4, pitch // 4), ENCODING, TRANSPOSED)
    else:
        result = encode(tile * multiplier, ELEMENT, NATIVE)
        if ENCODING.decoded:
            result = (decode(result, ELEMENT, NATIVE) * scale_factor(stored, ENCODING, NATIVE)).to(tl.bfloat16)
        store_codes(tl.reshape(result, (LINES, STEPS)), data, place, (length, pitch), ENCODING, TRANSPOSED)


@triton.jit
def _store_rows(
    tile: tl.tensor,
    target: tl.tuple,
    place: tl.tuple,
    pitch: tl.tensor,
    group: tl.tuple,
    ENCODING: tl.constexpr,
    JOB: tl.constexpr,
) -> None:
    data, scale = target[:2]
    if JOB.parts and ENCODING.swizzled:
        codes, scales, place = rows_of_group(place, pitch, group, tile.shape[0])
        data, scale = data + codes, scale + scales
    store_copy(tile, (data, scale, target[2]), place, pitch, ENCODING, False, JOB)


@triton.jit
def cast_rows(sources: tl.tuple, targets: tl.tuple, place: tl.tuple, matrix: tl.tuple, JOB: tl.constexpr) -> None:
    """Read tiles one below the other; write their row copies, or else raise their rows' amax. Then raise the columns'.

    A row copy needs a tile of whole rows, or of whole blocks.
    """
    TILE: tl.constexpr = JOB.tile.rows if JOB.kind == "squares" else JOB.tile
    HEIGHT: tl.constexpr = TILE.height
    WIDTH: tl.constexpr = TILE.width
    STAGES: tl.constexpr = TILE.stages
    # A thread has 16 adjacent codes, or 8 values. So it has the rows this far apart, and keeps few maxima.
    APART: tl.constexpr = min(max(TILE.warps * (256 if targets[0][0] is None else 512) // WIDTH, 1), HEIGHT)
    i, j = place
    height, width, turns = matrix[0], matrix[1], 1 if TILE.turns == 1 else matrix[6]
    columns, amaxes = span(j, WIDTH), (tl.zeros((APART, WIDTH), tl.float32),) * len(JOB.encodings)
    top = tl.cast(i, tl.int64) * turns
    group = group_at(sources, top * HEIGHT, matrix, JOB)
    if JOB.parts:  # no product reads the rows that pad a group
        turns = tl.minimum(tl.cdiv(group[2] - group[1] - top * HEIGHT, HEIGHT), turns).to(tl.int32)
        width = tl.where(turns > 0, width, 0)
    for turn in tl.range(turns, num_stages=STAGES):
        band = top + turn
        rows = span(band, HEIGHT)
        raised = ()  # type: tl.tuple
        tiles = read_rows(sources, rows, columns, matrix, group, JOB, targets[0][0] is not None)
        if JOB.parts:
            store_gain_sums(tiles[3], sources, rows, j, matrix, group)
        for n in tl.static_range(len(JOB.encodings)):
            tile, target = tiles[n], targets[n]
            raised += (larger(amaxes[n], largest(tl.reshape(tile, (HEIGHT // APART, APART, WIDTH)), 0)),)
            _raise_amax(target[2], tile, 1, rows, height)
            if target[0] is not None:
                where = (band, j, height, matrix[1])
                _store_rows(tile, target, where, matrix[4], group, encoding_of(JOB, n, 0), JOB)
        amaxes = raised
    if JOB.kind == "rows":
        for n in tl.static_range(len(JOB.encodings)):
            _raise_amax(targets[n][5], amaxes[n], 0, group[0] + columns, group[0] + width)


@triton.jit
def _store_line_scales(
    copy: tl.tuple, place: tl.tuple, first: tl.tensor, LINES: tl.constexpr, ENCODING: tl.constexpr
) -> None:
    """The first tile of each line writes the scale that its amax gives."""
    i, j, count = place
    if copy[2] is not None and j == 0:
        lines = span(i, LINES)
        amax = abs_bits(tl.load(copy[2] + first + lines, lines < count))
        tl.store(copy[1] + first + lines, scale_value(scale_byte(amax, ENCODING)), lines < count)


@triton.constexpr_function
def _half(job: tl.constexpr, target: int) -> int | None:
    return target - 1 if target and len(job.encodings) == 3 else None


@triton.jit
def cast_tile(
    sources: tl.tuple, targets: tl.tuple, i: tl.tensor, j: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr
) -> None:
    """Read a tile; write its part of each target's row copy, column copy and column sums.

    The tile is whole blocks both ways, and small, so that many are in flight on each SM while others are computing.
    """
    group = group_at(sources, i.to(tl.int64) * JOB.tile.height, matrix, JOB)
    if not JOB.parts or group[0] >= 0:
        _cast_tile(sources, targets, i, j, matrix, group, JOB)


@triton.jit
def _cast_tile(
    sources: tl.tuple,
    targets: tl.tuple,
    i: tl.tensor,
    j: tl.tensor,
    matrix: tl.tuple,
    group: tl.tuple,
    JOB: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = JOB.tile.height
    WIDTH: tl.constexpr = JOB.tile.width
    RUN: tl.constexpr = JOB.tile.run
    ADJACENT: tl.constexpr = JOB.tile.adjacent
    height, width = matrix[:2]
    for n in tl.static_range(len(JOB.encodings)):
        _store_line_scales(targets[n][:3], (i, j, height), 0, HEIGHT, encoding_of(JOB, n, 0))
        down = i % (SLICE // HEIGHT) if JOB.parts else i  # any block may be its group's first
        _store_line_scales(targets[n][3:6], (j, down, width), group[0], WIDTH, encoding_of(JOB, n, 1))
    # Triton deals rows out to threads in turn. Loading them shuffled, and undoing that with reshapes that move
    # nothing, leaves each thread RUN adjacent rows, so that much of a column block is in its own registers.
    order, columns = tl.arange(0, HEIGHT), tl.max_contiguous(j.to(tl.int64) * WIDTH + tl.arange(0, WIDTH), ADJACENT)
    rows = i.to(tl.int64) * HEIGHT + order % (HEIGHT // RUN) * RUN + order // (HEIGHT // RUN)
    tiles = read_rows(sources, rows, columns, matrix, group, JOB, False)
    for n in tl.static_range(len(JOB.encodings)):
        tile, target = tiles[n], targets[n]
        if RUN > 1:
            tile = tl.reshape(tl.permute(tl.reshape(tile, (RUN, HEIGHT // RUN, WIDTH)), (1, 0, 2)), (HEIGHT, WIDTH))
        if target[0] is not None and JOB.kind == "tiles":
            _store_rows(tile, target, (i, j, height, width), matrix[4], group, encoding_of(JOB, n, 0), JOB)
        if target[3] is not None:
            # In groups, the gradients may be halves of one copy.
            place, pitch = (j, i, width, height), matrix[5]
            copy = target[3:6]
            if JOB.parts and encoding_of(JOB, n, 1).swizzled:
                codes, scales, place = columns_of_group(place, group, HEIGHT, sources[5] is None, _half(JOB, n))
                copy = (target[3] + codes, target[4] + scales, target[5])
            elif JOB.parts and n == 0:
                pitch = width * SLICE
            store_copy(tl.trans(tile), copy, place, pitch, encoding_of(JOB, n, 1), True, JOB, group[0])
        store_sums(tl.sum(tile, 0), target[6], i, j, width)


@triton.jit
def cast_square(sources: tl.tuple, targets: tl.tuple, index: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr) -> None:
    """Read a few rows or a few columns of a square of local blocks; write their copies.

    No program can hold a square. So it comes from memory for its rows, and soon after from the cache for its columns.
    """
    SIDE: tl.constexpr = JOB.tile.height
    DOWN: tl.constexpr = SIDE // JOB.tile.rows.height
    ACROSS: tl.constexpr = SIDE // JOB.tile.width
    part = index % (DOWN + ACROSS)
    square = index // (DOWN + ACROSS) - tl.where(part < DOWN, 0, JOB.tile.lag)
    i, j = tile_of(square, matrix, SIDE, SIDE, JOB)
    if part < DOWN:
        if j < tl.cdiv(matrix[1], SIDE) if JOB.gathers else i < tl.cdiv(matrix[0], SIDE):
            cast_rows(sources, targets, (i * DOWN + part, j), matrix, JOB)
    elif square >= 0:
        cast_tile(sources, targets, i, j * ACROSS + part - DOWN, matrix, JOB)


@triton.jit
def _fold_strip(
    x: tl.tensor, target: tl.tuple, i: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr, AXIS: tl.constexpr
) -> None:
    """Write the folded copy of the i-th strip of rows (AXIS 0) or columns (1), and its amax and sums, each if asked."""
    ENCODING: tl.constexpr = encoding_of(JOB, 0, AXIS)
    LINES: tl.constexpr = JOB.tile.column_width if AXIS else JOB.tile.height
    STEPS: tl.constexpr = JOB.tile.column_height if AXIS else JOB.tile.width
    count, length, strides = matrix[AXIS], matrix[1 - AXIS], (matrix[2 + AXIS], matrix[3 - AXIS])
    data, scale, lines = target[3 * AXIS], target[3 * AXIS + 1], span(i, LINES)
    amax, total = tl.zeros((LINES, STEPS), tl.int32), tl.zeros((LINES, STEPS), tl.float32)
    for start in range(0, length, STEPS):
        steps = start + tl.arange(0, STEPS)
        tile = load_tile(x, strides, lines, steps, inside(lines, steps, count, length))
        amax, total = tl.maximum(amax, abs_bits(tile)), total + tile
    if AXIS == 1 and target[6] is not None:
        tl.store(target[6] + lines, tl.sum(total, 1), lines < count)
    sizes = tl.max(amax, 1)
    if ENCODING is None and target[3 * AXIS + 2] is not None:
        tl.store(target[3 * AXIS + 2] + lines, sizes.to(tl.float32, bitcast=True), lines < count)
    if ENCODING is not None:
        tl.store(scale + lines, scale_value(scale_byte(sizes, ENCODING)), lines < count)
        for start in range(0, length, STEPS):
            steps = start + tl.arange(0, STEPS)
            tile = load_tile(x, strides, lines, steps, inside(lines, steps, count, length))
            place = (i, start // STEPS, count, length)
            store_copy(tile, (data, None, sizes), place, matrix[4 + AXIS], ENCODING, False, JOB)


@triton.jit
def cast_strip(x: tl.tensor, target: tl.tuple, index: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr) -> None:
    """Read a strip of whole columns or whole rows of x, twice; write its scales, its folded copy and its sums.

    This is the whole cast with no scan, for a matrix small enough to be read again from the cache. Columns go first,
    because their strips take longer.
    """
    BY_COLUMNS: tl.constexpr = target[3] is not None or target[5] is not None or target[6] is not None
    column_strips = tl.cdiv(matrix[1], JOB.tile.column_width).to(tl.int32) if BY_COLUMNS else 0
    if index < column_strips:
        _fold_strip(x, target, index, matrix, JOB, 1)
    else:
        _fold_strip(x, target, index - column_strips, matrix, JOB, 0)
