"""The kernels that cast to MXFP8. All are bound by memory, so each reads a tile once and does everything that needs it.

Sizes are declared int64, which also keeps Triton from making a size of 1 a constant. It must not: the masked
elements would then be known to be equal, and ptxas 12.8 packs garbage beside an FP8 conversion that is used twice.
"""

import triton
import triton.language as tl

from gpuopt.quant.cast.layout import line_bytes, store_codes, store_scales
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
from gpuopt.runtime.tiles import inside, load_tile, offsets, span, tile_at


@triton.jit(do_not_specialize=["height", "width"])
def clear_scales_kernel(
    row_scale: tl.tensor, column_scale: tl.tensor, height: tl.int64, width: tl.int64, LINES: tl.constexpr
) -> None:
    """Write zero to the folded scales or the headers of both copies, which costs the host less than two fills."""
    lines = span(tl.program_id(0), LINES)
    if row_scale is not None:
        tl.store(row_scale.to(tl.pointer_type(tl.float32)) + lines, 0.0, lines < height)
    if column_scale is not None:
        tl.store(column_scale.to(tl.pointer_type(tl.float32)) + lines, 0.0, lines < width)


@triton.jit
def raise_scales(scale: tl.tensor, amax: tl.tensor, lines: tl.tensor, count: tl.tensor, ENCODING: tl.constexpr) -> None:
    bits = scale_bits(scale_byte(amax, ENCODING))
    tl.atomic_max(scale.to(tl.pointer_type(tl.int32)) + lines, bits, lines < count, sem="relaxed")


@triton.jit(do_not_specialize=["height"])
def line_scales_kernel(
    x: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a tile of x; raise the cleared scale of each of its rows and columns to what the tile needs.

    A scale never falls as the magnitude grows, and a maximum ignores order, so the atomics are repeatable.
    Tiles go last to first: the end of x is what its producer left in the cache, and the start is what the
    cast that follows reads first.
    """
    i, j = tile_at(tl.num_programs(0) - 1 - tl.program_id(0), width, WIDTH)
    rows, columns = span(i, HEIGHT), span(j, WIDTH)
    places = offsets(rows, columns, row_stride, column_stride)
    sizes = abs_bits(tl.load(x + places, inside(rows, columns, height, width), 0.0).to(tl.float32))
    if ROWS is not None:
        raise_scales(row_scale, tl.max(sizes, 1), rows, height, ROWS)
    if COLUMNS is not None:
        raise_scales(column_scale, tl.max(sizes, 0), columns, width, COLUMNS)


@triton.jit
def store_copy(
    tile: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    ENCODING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    NATIVE: tl.constexpr,
    WHOLE: tl.constexpr = False,
) -> None:
    """Quantize and store float32 tile (i, j) of `count` lines of `length`: the source's columns, if TRANSPOSED.

    Folded scales are read, unless the tile holds its lines WHOLE. Then they are written.
    """
    LINES: tl.constexpr = tile.shape[0]
    STEPS: tl.constexpr = tile.shape[1]
    BLOCK: tl.constexpr = ENCODING.format.block
    ELEMENT: tl.constexpr = ENCODING.format.element
    if ENCODING.folded:
        lines = span(i, LINES)
        if WHOLE:
            byte = scale_byte(tl.max(abs_bits(tile), 1), ENCODING)
            tl.store(scale + lines, scale_value(byte), lines < count)
        else:
            byte = tl.load(scale + lines, lines < count, 0.0).to(tl.int32, bitcast=True) >> 23
        stored = byte[:, None]
        multiplier = scale_inverse(stored)
    else:
        tile = tl.reshape(tile, (LINES, STEPS // BLOCK, BLOCK))
        stored, multiplier = block_scale(tl.max(abs_bits(tile), 2), None, ENCODING, NATIVE)
        if not ENCODING.decoded:
            store_scales(stored, scale, i, j, count, length, ENCODING, TRANSPOSED)
        stored, multiplier = stored[:, :, None], multiplier[:, :, None]

    result = encode(tile * multiplier, ELEMENT, NATIVE)
    if ENCODING.decoded:
        values = decode(result, ELEMENT, NATIVE)
        result = (values * scale_factor(stored, ENCODING, NATIVE)).to(tl.bfloat16)
    store_codes(
        tl.reshape(result, (LINES, STEPS)), data, i, j, count, line_bytes(length, ENCODING), ENCODING, TRANSPOSED
    )


@triton.jit
def store_copies(
    tile: tl.tensor,
    row_data: tl.tensor,
    row_scale: tl.tensor,
    column_data: tl.tensor,
    column_scale: tl.tensor,
    partial_sums: tl.tensor,
    place: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Store tile (i, j) of a height x width matrix in each copy that is given, and its column sums."""
    i, j, height, width = place
    if row_data is not None:
        store_copy(tile, row_data, row_scale, i, j, height, width, ROWS, False, NATIVE)
    if column_data is not None:
        store_copy(tl.trans(tile), column_data, column_scale, j, i, width, height, COLUMNS, True, NATIVE)
    if partial_sums is not None:
        columns = span(j, tile.shape[1])
        tl.store(partial_sums + i.to(tl.int64) * width + columns, tl.sum(tile, 0), columns < width)


@triton.jit(do_not_specialize=["height"])
def cast_kernel(
    x: tl.tensor,
    row_data: tl.tensor,
    row_scale: tl.tensor,
    column_data: tl.tensor,
    column_scale: tl.tensor,
    partial_sums: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NATIVE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """Read a tile of x; write its part of the row copy, the column copy and the column sums, each if asked.

    Block scales are found and written here; folded ones are read. The tile is whole blocks both ways, and small,
    so that many are in flight on each SM while others are computing.
    """
    i, j = tile_at(tl.program_id(0), width, WIDTH)
    # Triton deals rows out to threads in turn. Loading them shuffled, and undoing that with reshapes that move
    # nothing, leaves each thread RUN adjacent rows, so that much of a column block is in its own registers.
    order = tl.arange(0, HEIGHT)
    rows = i.to(tl.int64) * HEIGHT + order % (HEIGHT // RUN) * RUN + order // (HEIGHT // RUN)
    columns = span(j, WIDTH)
    places = offsets(rows, columns, row_stride, column_stride)
    tile = tl.load(x + places, inside(rows, columns, height, width), 0.0).to(tl.float32)
    tile = tl.reshape(tl.permute(tl.reshape(tile, (RUN, HEIGHT // RUN, WIDTH)), (1, 0, 2)), (HEIGHT, WIDTH))

    place = (i, j, height, width)
    store_copies(tile, row_data, row_scale, column_data, column_scale, partial_sums, place, ROWS, COLUMNS, NATIVE)


@triton.jit
def _fold_strip(
    x: tl.tensor,
    strides: tl.tuple,
    data: tl.tensor,
    scale: tl.tensor,
    sums: tl.tensor,
    i: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    ENCODING: tl.constexpr,
    NATIVE: tl.constexpr,
    LINES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Write the folded copy and the sums of the i-th strip of whole lines, each if asked."""
    lines = span(i, LINES)
    amax, total = tl.zeros((LINES, STEPS), tl.int32), tl.zeros((LINES, STEPS), tl.float32)
    for start in range(0, length, STEPS):
        steps = start + tl.arange(0, STEPS)
        tile = load_tile(x, strides, lines, steps, inside(lines, steps, count, length))
        amax, total = tl.maximum(amax, abs_bits(tile)), total + tile
    if sums is not None:
        tl.store(sums + lines, tl.sum(total, 1), lines < count)
    if ENCODING is not None:
        tl.store(scale + lines, scale_value(scale_byte(tl.max(amax, 1), ENCODING)), lines < count)
        tl.debug_barrier()  # other threads read the scales back
        for start in range(0, length, STEPS):
            steps = start + tl.arange(0, STEPS)
            tile = load_tile(x, strides, lines, steps, inside(lines, steps, count, length))
            store_copy(tile, data, scale, i, start // STEPS, count, length, ENCODING, False, NATIVE)


@triton.jit(do_not_specialize=["height", "column_strips"])
def fold_strips_kernel(
    x: tl.tensor,
    row_data: tl.tensor,
    row_scale: tl.tensor,
    column_data: tl.tensor,
    column_scale: tl.tensor,
    sums: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    column_strips: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NATIVE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
) -> None:
    """Read a strip of whole columns or whole rows of x, twice; write its scales, its folded copy and its sums.

    This is the whole cast in one launch, for a matrix small enough to be read again from the cache. Columns go first,
    because their strips take longer.
    """
    i = tl.program_id(0)
    if i < column_strips:
        _fold_strip(
            x, (column_stride, row_stride), column_data, column_scale, sums, i, width, height,
            COLUMNS, NATIVE, COLUMN_TILE.width, COLUMN_TILE.height,
        )  # fmt: skip
    else:
        _fold_strip(
            x, (row_stride, column_stride), row_data, row_scale, None, i - column_strips, height, width,
            ROWS, NATIVE, ROW_TILE.height, ROW_TILE.width,
        )  # fmt: skip
