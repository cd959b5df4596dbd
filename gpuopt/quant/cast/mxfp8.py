"""The jobs that cast to MXFP8, as device functions. They are bound by memory, so one read serves every use."""

import triton
import triton.language as tl

from gpuopt.quant.cast.layout import encoding_of, line_bytes, store_codes, store_scales, store_sums
from gpuopt.quant.cast.prologues import read_tiles
from gpuopt.quant.cast.rounding import (
    abs_bits,
    block_scale,
    decode,
    encode,
    scale_bits,
    scale_byte,
    scale_factor,
    scale_inverse,
    scale_value,
)
from gpuopt.runtime.tiles import inside, load_tile, span, tile_at


@triton.jit
def _raise_scales(
    scale: tl.tensor, sizes: tl.tensor, AXIS: tl.constexpr, lines: tl.tensor, count: tl.tensor, ENCODING: tl.constexpr
) -> None:
    """A scale never falls as the amax grows, so the scales themselves are what a scan gathers."""
    if scale is not None:
        bits = scale_bits(scale_byte(tl.max(sizes, AXIS), ENCODING))
        tl.atomic_max(scale.to(tl.pointer_type(tl.int32)) + lines, bits, lines < count, sem="relaxed")


@triton.jit
def scan_tiles(sources: tl.tuple, targets: tl.tuple, index: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr) -> None:
    """Read tiles one below the other; raise the scales of their rows, and at the end those of their columns."""
    HEIGHT: tl.constexpr = JOB.tile.height
    WIDTH: tl.constexpr = JOB.tile.width
    TURNS: tl.constexpr = JOB.tile.turns
    STAGES: tl.constexpr = JOB.tile.stages
    height, width = matrix[:2]
    band, j = tile_at(index, tl.maximum(width, 1), WIDTH)
    columns, zero = span(j, WIDTH), tl.zeros((HEIGHT, WIDTH), tl.int32)
    amaxes = (zero, zero, zero)
    for turn in tl.range(TURNS, num_stages=STAGES):
        rows = span(band.to(tl.int64) * TURNS + turn, HEIGHT)
        tiles = read_tiles(sources, rows, columns, matrix, JOB, None)
        sizes = (abs_bits(tiles[0]), abs_bits(tiles[1]), abs_bits(tiles[2]))
        amaxes = (tl.maximum(amaxes[0], sizes[0]), tl.maximum(amaxes[1], sizes[1]), tl.maximum(amaxes[2], sizes[2]))
        for n in tl.static_range(len(JOB.encodings)):
            _raise_scales(targets[n][2], sizes[n], 1, rows, height, encoding_of(JOB, n, 0))
    for n in tl.static_range(len(JOB.encodings)):
        _raise_scales(targets[n][5], amaxes[n], 0, columns, width, encoding_of(JOB, n, 1))


@triton.jit
def _store_copy(
    tile: tl.tensor,
    copy: tl.tuple,
    place: tl.tuple,
    ENCODING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Quantize and store a float32 tile. Folded scales come from the copy's scan, or else the tile has whole lines."""
    LINES: tl.constexpr = tile.shape[0]
    STEPS: tl.constexpr = tile.shape[1]
    BLOCK: tl.constexpr = ENCODING.format.block
    ELEMENT: tl.constexpr = ENCODING.format.element
    data, scale, scanned = copy
    if ENCODING.folded:
        lines, count = span(place[0], LINES), place[2]
        if scanned is None:
            byte = scale_byte(tl.max(abs_bits(tile), 1), ENCODING)
            tl.store(scale + lines, scale_value(byte), lines < count)
        else:
            byte = tl.load(scanned + lines, lines < count, 0.0).to(tl.int32, bitcast=True) >> 23
        stored = byte[:, None]
        multiplier = scale_inverse(stored)
    else:
        tile = tl.reshape(tile, (LINES, STEPS // BLOCK, BLOCK))
        stored, multiplier = block_scale(tl.max(abs_bits(tile), 2), None, ENCODING, NATIVE)
        if not ENCODING.decoded:
            store_scales(stored, scale, place, ENCODING, TRANSPOSED)
        stored, multiplier = stored[:, :, None], multiplier[:, :, None]

    result = encode(tile * multiplier, ELEMENT, NATIVE)
    if ENCODING.decoded:
        values = decode(result, ELEMENT, NATIVE)
        result = (values * scale_factor(stored, ENCODING, NATIVE)).to(tl.bfloat16)
    store_codes(tl.reshape(result, (LINES, STEPS)), data, place, line_bytes(place[3], ENCODING), ENCODING, TRANSPOSED)


@triton.jit
def _keep_scales(copy: tl.tuple, i: tl.tensor, j: tl.tensor, count: tl.tensor, LINES: tl.constexpr) -> None:
    """The first tile of each line moves its scanned scale into the copy."""
    if copy[2] is not None and j == 0:
        lines = span(i, LINES)
        tl.store(copy[1] + lines, tl.load(copy[2] + lines, lines < count), lines < count)


@triton.jit
def cast_tile(sources: tl.tuple, targets: tl.tuple, index: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr) -> None:
    """Read a tile; write its part of each target's row copy, column copy and column sums.

    The tile is whole blocks both ways, and small, so that many are in flight on each SM while others are computing.
    """
    HEIGHT: tl.constexpr = JOB.tile.height
    WIDTH: tl.constexpr = JOB.tile.width
    RUN: tl.constexpr = JOB.tile.run
    height, width = matrix[:2]
    i, j = tile_at(index, tl.maximum(width, 1), WIDTH)
    for n in tl.static_range(len(JOB.encodings)):
        _keep_scales(targets[n][:3], i, j, height, HEIGHT)
        _keep_scales(targets[n][3:6], j, i, width, WIDTH)
    # Triton deals rows out to threads in turn. Loading them shuffled, and undoing that with reshapes that move
    # nothing, leaves each thread RUN adjacent rows, so that much of a column block is in its own registers.
    order, columns = tl.arange(0, HEIGHT), span(j, WIDTH)
    rows = i.to(tl.int64) * HEIGHT + order % (HEIGHT // RUN) * RUN + order // (HEIGHT // RUN)
    tiles = read_tiles(sources, rows, columns, matrix, JOB, None)
    for n in tl.static_range(len(JOB.encodings)):
        tile, target = tiles[n], targets[n]
        if RUN > 1:
            tile = tl.reshape(tl.permute(tl.reshape(tile, (RUN, HEIGHT // RUN, WIDTH)), (1, 0, 2)), (HEIGHT, WIDTH))
        if target[0] is not None:
            _store_copy(tile, target[:3], (i, j, height, width), encoding_of(JOB, n, 0), False, JOB.native)
        if target[3] is not None:
            _store_copy(tl.trans(tile), target[3:6], (j, i, width, height), encoding_of(JOB, n, 1), True, JOB.native)
        store_sums(tl.sum(tile, 0), target[6], i, j, width)


@triton.jit
def cast_rows(
    sources: tl.tuple, target: tl.tuple, i: tl.tensor, matrix: tl.tuple, eps: tl.tensor, JOB: tl.constexpr
) -> None:
    """Read whole rows; write their row copy. So even a folded one takes no scan."""
    WIDTH: tl.constexpr = JOB.tile.width
    tile = read_tiles(sources, span(i, JOB.tile.height), tl.arange(0, WIDTH), matrix, JOB, eps)[0]
    _store_copy(tile, target[:3], (i, 0, matrix[0], matrix[1]), encoding_of(JOB, 0, 0), False, JOB.native)


@triton.jit
def _fold_strip(
    x: tl.tensor, target: tl.tuple, i: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr, AXIS: tl.constexpr
) -> None:
    """Write the folded copy of the i-th strip of rows (AXIS 0) or columns (1), and the columns' sums, each if asked."""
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
    if ENCODING is not None:
        tl.store(scale + lines, scale_value(scale_byte(tl.max(amax, 1), ENCODING)), lines < count)
        tl.debug_barrier()  # other threads read the scales back
        for start in range(0, length, STEPS):
            steps = start + tl.arange(0, STEPS)
            tile = load_tile(x, strides, lines, steps, inside(lines, steps, count, length))
            _store_copy(tile, (data, scale, scale), (i, start // STEPS, count, length), ENCODING, False, JOB.native)


@triton.jit
def cast_strip(x: tl.tensor, target: tl.tuple, index: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr) -> None:
    """Read a strip of whole columns or whole rows of x, twice; write its scales, its folded copy and its sums.

    This is the whole cast with no scan, for a matrix small enough to be read again from the cache. Columns go first,
    because their strips take longer.
    """
    BY_COLUMNS: tl.constexpr = target[3] is not None or target[6] is not None
    column_strips = tl.cdiv(matrix[1], JOB.tile.column_width).to(tl.int32) if BY_COLUMNS else 0
    if index < column_strips:
        _fold_strip(x, target, index, matrix, JOB, 1)
    else:
        _fold_strip(x, target, index - column_strips, matrix, JOB, 0)
