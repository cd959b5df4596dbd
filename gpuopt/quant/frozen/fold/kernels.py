"""The kernel that folds a frozen weight, and those that first reduce its block scales to a few `tops`."""

import triton
import triton.language as tl

from gpuopt.quant.cast.rounding import (
    abs_bits,
    decode,
    e4m3,
    encode,
    encode_words,
    scale_byte,
    scale_inverse,
    scale_value,
)
from gpuopt.quant.frozen import decoders
from gpuopt.runtime.tiles import inside, offsets, span, tile_at


@triton.jit
def band_tops_kernel(
    scales: tl.tensor, tops: tl.tensor, down: tl.tensor, across: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Read block scales; write the largest of each column in each band of HEIGHT rows."""
    i, j = tile_at(tl.program_id(0), across, WIDTH)
    rows, blocks = span(i, HEIGHT), span(j, WIDTH)
    stored = tl.load(scales + offsets(rows, blocks, across, 1), inside(rows, blocks, down, across), 0)
    tl.store(tops + i.to(tl.int64) * across + blocks, tl.max(stored.to(tl.int32), 0), blocks < across)


@triton.jit
def square_tops_kernel(
    scales: tl.tensor,
    tops: tl.tensor,
    codes: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Copy COUNT squares' scales, with the least for a square of zeros. That has a scale of 1, which is rare."""
    first, squares = tl.program_id(0) * COUNT, tl.cdiv(N, HEIGHT) * tl.cdiv(K, WIDTH)
    places = first + tl.arange(0, COUNT)
    stored = tl.load(scales + places, places < squares, 0).to(tl.int32)
    if tl.max((stored == 127).to(tl.int32)) > 0:
        for square in range(first, tl.minimum(first + COUNT, squares)):
            i, j = tile_at(square, K, WIDTH)
            rows, columns = span(i, HEIGHT), span(j, WIDTH)
            bits = tl.load(codes + offsets(rows, columns, K, 1), inside(rows, columns, N, K), 0) & 0x7F
            stored = tl.where((places == square) & (stored == 127) & (tl.max(bits) == 0), 0, stored)
    tl.store(tops + places, stored, places < squares)


@triton.jit
def line_byte(top: tl.tensor, PACKING: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    """The E8M0 scale of a line whose largest block scale is this."""
    value = scale_value(top) if PACKING.scale == "e8m0" else decode(top, e4m3(), False)
    return scale_byte(abs_bits(value * (448.0 if PACKING.bits == 8 else 6.0)), ENCODING)


@triton.jit
def _line_bytes(
    tops: tl.tensor,
    which: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    STEPS: tl.constexpr,
    PACKING: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tl.tensor:
    """The E8M0 scales of the lines that have these lines of `tops`."""
    largest = tl.zeros((which.shape[0], STEPS), tl.int32)
    for start in range(0, sizes[1], STEPS):
        steps = start + tl.arange(0, STEPS)
        stored = tl.load(
            tops + offsets(which, steps, strides[0], strides[1]), inside(which, steps, sizes[0], sizes[1]), 0
        )
        largest = tl.maximum(largest, stored.to(tl.int32))
    return line_byte(tl.max(largest, 1), PACKING, ENCODING)


@triton.jit
def fold_kernel(
    data: tl.tensor,
    line_scale: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    factor: tl.tensor,
    tops: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    PACKING: tl.constexpr,
    ENCODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    NATIVE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Read a tile of a packed weight [N, K] and its lines' [down, across] tops; write a copy of `count` by `length`.

    For a column copy a thread takes four adjacent rows, so that whole words of codes pass through shared memory.
    """
    RUN: tl.constexpr = 4 if COLUMNS else 1
    SPANS: tl.constexpr = WIDTH // SPAN
    i, j = tile_at(tl.program_id(0), K, WIDTH)
    place = tl.arange(0, HEIGHT * SPANS)
    order = place // SPANS
    rows = i * HEIGHT + order % (HEIGHT // RUN) * RUN + order // (HEIGHT // RUN)
    spans = tl.minimum(j * SPANS + place % SPANS, K // SPAN - 1)
    fetched = decoders.fetch((codes, scales, None), tl.minimum(rows, N - 1), spans, K // SPAN, PACKING, SPAN)

    if COLUMNS:
        BLOCK: tl.constexpr = min(PACKING.block, WIDTH)
        which = span(j, WIDTH // BLOCK) // (PACKING.block // BLOCK)
        byte = _line_bytes(tops, which, (across, down), (1, across), STEPS, PACKING, ENCODING)
        byte = tl.ravel(tl.broadcast_to(byte[:, None], (WIDTH // BLOCK, BLOCK)))
        lines, part = span(j, WIDTH), i
    else:
        lines, part = span(i, HEIGHT), j
        byte = _line_bytes(tops, lines // PACKING.lines, (down, across), (across, 1), STEPS, PACKING, ENCODING)
    if part == 0:
        gain = 1.0 if factor is None else tl.load(factor.to(tl.pointer_type(tl.float32)))
        tl.store(line_scale + lines, scale_value(byte) * gain, lines < count)

    values = decoders.decode(fetched, None, PACKING).to(tl.float32) * PACKING.gain
    if COLUMNS:
        values = tl.reshape(tl.permute(tl.reshape(values, (RUN, HEIGHT // RUN, WIDTH)), (2, 1, 0)), (WIDTH, HEIGHT))
        values = tl.where(span(i, HEIGHT)[None, :] < N, values, 0.0)
    else:
        values = tl.reshape(values, (HEIGHT, WIDTH))
    values *= scale_inverse(byte)[:, None]
    if NATIVE:
        result, data, length = encode_words(values, e4m3()), data.to(tl.pointer_type(tl.int32)), length >> 5 << 3
    else:
        result = encode(values, e4m3(), False)
    steps = span(part, result.shape[1])
    tl.store(data + offsets(lines, steps, length, 1), result, inside(lines, steps, count, length))
