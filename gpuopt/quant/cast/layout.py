"""Device functions for where a copy's codes and scales lie, as `operand.allocate` lays them out.

A `place` is i, j, count and length: tile (i, j) of `count` lines of `length` elements. Those are the source's columns,
if TRANSPOSED.
"""

import triton
import triton.language as tl

from gpuopt.quant.formats import LOCAL_BLOCK
from gpuopt.quant.operand import SWIZZLE_BLOCKS, SWIZZLE_LINES
from gpuopt.runtime.tiles import inside, offsets, span

SLICE = tl.constexpr(LOCAL_BLOCK)
_TALL, _WIDE = tl.constexpr(SWIZZLE_LINES), tl.constexpr(SWIZZLE_BLOCKS)


@triton.constexpr_function
def encoding_of(job: tl.constexpr, target: int, axis: int) -> tl.constexpr:
    """Of a job's row copy (axis 0) or column copy (1)."""
    return job.encodings[target][axis]


@triton.jit
def scale_pitch(count: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """How many scales are stored across the lines."""
    return tl.cdiv(count, ENCODING.scale_step * ENCODING.scale_padding) * ENCODING.scale_padding


@triton.jit
def _swizzled(line: tl.tensor, block: tl.tensor, along: tl.tensor) -> tl.tensor:
    """The scales of 128 lines and 4 blocks are 512 bytes, as [line % 32, line // 32, block], in reading order."""
    tile = (line >> 7) * ((along + 3) >> 2) + block // 4  # a shift would hide from Triton that four are adjacent
    return tile * 512 + (line & 31) * 16 + (line >> 5 & 3) * 4 + block % 4


@triton.jit
def scale_places(
    lines: tl.tensor, blocks: tl.tensor, count: tl.tensor, along: tl.tensor, ENCODING: tl.constexpr
) -> tl.tensor:
    """Where these scales lie after any header, in a copy for a matmul that has `along` blocks in each line."""
    if ENCODING.swizzled:
        places = _swizzled(lines.to(tl.int64), 0, along)[:, None] + _swizzled(0, blocks.to(tl.int64), 0)[None, :]
    else:
        places = offsets(lines, blocks, 1, scale_pitch(count, ENCODING))
    return places


@triton.jit
def _pad_scales(
    scale: tl.tensor, shape: tl.constexpr, place: tl.tuple, pitch: tl.tensor, ENCODING: tl.constexpr
) -> None:
    """Zero the padding that follows a tile's swizzled scales, if it is the last down or along. `place` is in blocks."""
    i, j, count, along = place
    top, left = tl.cast(i, tl.int64) * shape[0], tl.cast(j, tl.int64) * shape[1]
    bottom = tl.where(top + shape[0] < count, top + shape[0], tl.cdiv(count, _TALL) * _TALL)
    right = tl.where(left + shape[1] < along, left + shape[1], tl.cdiv(along, _WIDE) * _WIDE)
    if (top < count) & (left < along) & ((bottom > count) | (right > along)):
        for line in range(top, bottom, 32):
            for block in range(left, right, _WIDE):
                lines, blocks = line + tl.arange(0, 32), block + tl.arange(0, _WIDE)
                is_padding = inside(lines, blocks, bottom, right) & ~inside(lines, blocks, count, along)
                tl.store(scale + scale_places(lines, blocks, count, pitch, ENCODING), 0, is_padding)


@triton.jit
def store_scales(
    stored: tl.tensor,
    scale: tl.tensor,
    place: tl.tuple,
    ENCODING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    pitch: tl.tensor = None,
) -> None:
    """A copy may be a part of another: a sliced one, or swizzled rows. The `pitch` of its codes tells the whole."""
    i, j, count, length = place
    lines, which, across = span(i, stored.shape[0]), span(j, stored.shape[1]), scale_pitch(count, ENCODING)
    along = tl.cdiv(length, ENCODING.block)
    if ENCODING.for_matmul and not ENCODING.local:
        along = tl.cdiv(length, ENCODING.padding) * (ENCODING.padding // ENCODING.format.block)
    if ENCODING.scale_step > 1:  # the first line of a square stores its scale
        lines = tl.where(lines % ENCODING.scale_step == 0, lines // ENCODING.scale_step, across)
    places = offsets(lines, which, 1, across) if TRANSPOSED or ENCODING.for_matmul else offsets(lines, which, along, 1)
    if ENCODING.sliced:
        places = offsets(lines, which, 1, pitch // SLICE)
    if ENCODING.swizzled:
        across, blocks = count, along if pitch is None or TRANSPOSED else pitch // ENCODING.block
        # A tile's corner and the places within it have no bit in common, and the latter are the same in every tile.
        tl.static_assert(stored.shape[0] <= _TALL)
        places = _swizzled(tl.arange(0, stored.shape[0])[:, None], tl.arange(0, stored.shape[1])[None, :], 0)
        corner = _swizzled(tl.cast(i, tl.int64) * stored.shape[0], tl.cast(j, tl.int64) * stored.shape[1], blocks)
        places = tl.max_contiguous(corner + places, (1, 1))  # or scales would pass between threads to be stored
    tl.store(scale + ENCODING.header + places, stored.to(scale.dtype.element_ty), inside(lines, which, across, along))
    if ENCODING.swizzled and ((count & (_TALL - 1)) | (along & (_WIDE - 1))) != 0:
        _pad_scales(scale + ENCODING.header, stored.shape, (i, j, count, along), blocks, ENCODING)


@triton.jit
def line_bytes(length: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """How many bytes of codes, or decoded values, are stored for each line."""
    if ENCODING.padding > 1:
        length = tl.cdiv(length, ENCODING.padding) * (ENCODING.padding // ENCODING.format.element.per_byte)
    return length


@triton.jit
def store_codes(
    codes: tl.tensor,
    data: tl.tensor,
    place: tl.tuple,
    line: tl.tuple,
    ENCODING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """`line` is what `line_bytes` gives, and the step from one line to the next, or from one slice to the next."""
    i, j, count, _ = place
    stored, pitch = line
    lines, steps = span(i, codes.shape[0]), span(j, codes.shape[1])
    if ENCODING.sliced:
        EACH: tl.constexpr = SLICE * 8 // codes.dtype.primitive_bitwidth
        first, within = tl.cast(j, tl.int64) * codes.shape[1], tl.arange(0, codes.shape[1])
        data += first // EACH * pitch + tl.multiple_of(first % EACH, min(EACH, codes.shape[1]))
        targets = lines[:, None] * EACH + ((within // EACH).to(tl.int64) * pitch + within % EACH)[None, :]
    elif TRANSPOSED and not ENCODING.for_matmul:
        targets = offsets(lines, steps, 1, count)
    else:
        targets = offsets(lines, steps, pitch, 1)
    tl.store(data + targets, codes, inside(lines, steps, count, stored))


@triton.jit
def store_sums(sums: tl.tensor, partial_sums: tl.tensor, i: tl.tensor, j: tl.tensor, width: tl.tensor) -> None:
    """Those of the columns of tile (i, j), if they are wanted."""
    if partial_sums is not None:
        columns = span(j, sums.shape[0])
        tl.store(partial_sums + i.to(tl.int64) * width + columns, sums, columns < width)
