"""The kernels that turn a copy of codes into what a device's tensor cores read.

That is bfloat16, or folded FP8, or the same codes with their scales in another order.
"""

import triton
import triton.language as tl

from gpuopt.quant import formats
from gpuopt.quant.cast.layout import scale_places, store_scales
from gpuopt.quant.cast.rounding import decode, e4m3, encode, scale_factor, scale_value
from gpuopt.runtime.tiles import inside, offsets, span, tile_at

_HEADROOM = tl.constexpr(formats.FOLD_HEADROOM)


@triton.jit(do_not_specialize=["blocks"])
def fold_scales_kernel(
    scale: tl.tensor,
    line_scale: tl.tensor,
    count: tl.int64,
    blocks: tl.int64,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read the MXFP4 scales of a few whole lines; write the line scales that put the largest at the top of E4M3."""
    lines = span(tl.program_id(0), HEIGHT)
    amax = tl.zeros((HEIGHT, WIDTH), tl.uint8)
    for start in range(0, blocks, WIDTH):
        which = start + tl.arange(0, WIDTH)
        byte = tl.load(scale + offsets(lines, which, 1, count), inside(lines, which, count, blocks), 0)
        amax = tl.maximum(amax, byte)
    top = tl.max(amax.to(tl.int32), 1)
    tl.store(line_scale + lines, scale_value(tl.where(top == 255, 255, tl.maximum(top - _HEADROOM, 0))), lines < count)


@triton.jit(do_not_specialize=["blocks"])
def expand_kernel(
    data: tl.tensor,
    scale: tl.tensor,
    result: tl.tensor,
    line_scale: tl.tensor,
    count: tl.int64,
    blocks: tl.int64,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    NATIVE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a copy of `count` lines of `blocks` blocks, and its scales; write its values, folded or in bfloat16.

    Codes run along the lines and scales across them, so a tile is several lines by several blocks.
    """
    BLOCK: tl.constexpr = SOURCE.format.block
    BLOCKS: tl.constexpr = WIDTH // BLOCK
    ELEMENT: tl.constexpr = SOURCE.format.element
    PACKED: tl.constexpr = ELEMENT.per_byte
    i, j = tile_at(tl.program_id(0), blocks, BLOCKS)
    lines, which = span(i, HEIGHT), span(j, BLOCKS)
    if TARGET.folded:
        whole = tl.load(line_scale + lines, lines < count, 0.0)[:, None]
        factor = whole
    if not SOURCE.folded:
        places = SOURCE.header + scale_places(lines, which, count, blocks, SOURCE)
        stored = tl.load(scale + places, inside(lines, which, count, blocks))
        if TARGET.folded:
            byte = whole.to(tl.int32, bitcast=True) >> 23
            stored = tl.where(byte == 255, 255, tl.maximum(stored.to(tl.int32) - byte + 127, 0))
        factor = scale_factor(stored, SOURCE, NATIVE)

    # The hint gives a thread as many codes as it can store at once, so that none passes through shared memory.
    steps, stored_length = span(j, WIDTH // PACKED), blocks * (BLOCK // PACKED)
    places = tl.max_contiguous(offsets(lines, steps, stored_length, 1), (1, (8 if TARGET.decoded else 16) // PACKED))
    codes = tl.load(data + places, inside(lines, steps, count, stored_length))
    if PACKED == 2:
        codes = tl.join(codes, codes >> 4)
    values = decode(tl.reshape(codes, (HEIGHT, BLOCKS, BLOCK)), ELEMENT, NATIVE) * factor[:, :, None]
    if TARGET.folded and not SOURCE.folded:
        values = encode(values, e4m3(), NATIVE)
        if TARGET.decoded:
            values = decode(values, e4m3(), NATIVE) * whole[:, :, None]
    steps, length = span(j, WIDTH), blocks * BLOCK
    present = inside(lines, steps, count, length)
    tl.store(result + offsets(lines, steps, length, 1), tl.reshape(values, (HEIGHT, WIDTH)), present)


@triton.jit(do_not_specialize=["count", "length"])
def place_scales_kernel(
    grid: tl.tensor,
    factor: tl.tensor,
    scale: tl.tensor,
    count: tl.int64,
    length: tl.int64,
    pitch: tl.int64,
    ENCODING: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a tile of a matrix of [lines, blocks] scales, and any tensor scale; write them as those of a copy."""
    blocks = tl.cdiv(length, ENCODING.block)
    i, j = tile_at(tl.program_id(0), tl.maximum(blocks, 1), WIDTH)
    lines, which = span(i, HEIGHT), span(j, WIDTH)
    stored = tl.load(grid + offsets(lines, which, pitch, 1), inside(lines, which, count, blocks), 0)
    store_scales(stored, scale, (i, j, count, length), ENCODING, False)
    if ENCODING.header > 0 and tl.program_id(0) == 0:
        places = tl.arange(0, ENCODING.header)
        tl.store(scale + places, tl.load(factor + places, places < 4, 0))
