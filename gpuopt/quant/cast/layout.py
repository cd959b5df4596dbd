"""Device functions for where a copy's codes and scales lie, as `operand.allocate` lays them out.

A `place` is i, j, count and length: tile (i, j) of `count` lines of `length` elements. Those are the source's columns,
if TRANSPOSED.
"""

import triton
import triton.language as tl

from gpuopt.quant.formats import LOCAL_BLOCK
from gpuopt.runtime.tiles import inside, offsets, span

SLICE = tl.constexpr(LOCAL_BLOCK)


@triton.constexpr_function
def encoding_of(job: tl.constexpr, target: int, axis: int) -> tl.constexpr:
    """Of a job's row copy (axis 0) or column copy (1)."""
    return job.encodings[target][axis]


@triton.jit
def scale_pitch(count: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """How many scales are stored across the lines."""
    return tl.cdiv(count, ENCODING.scale_step * ENCODING.scale_padding) * ENCODING.scale_padding


@triton.jit
def store_scales(
    stored: tl.tensor,
    scale: tl.tensor,
    place: tl.tuple,
    ENCODING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    pitch: tl.tensor = None,
) -> None:
    """A sliced copy needs the `pitch` of its codes, since it may be some of the lines of another."""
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
    tl.store(scale + ENCODING.header + places, stored.to(scale.dtype.element_ty), inside(lines, which, across, along))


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
