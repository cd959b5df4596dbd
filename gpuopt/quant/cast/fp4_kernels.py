"""The kernels that cast to FP4.

Hopper has no instruction for it, so these are bound by arithmetic as much as by memory. A tile is loaded once for
each copy, the second time from the cache, in the layout that keeps each block within one thread or a few.
"""

import triton
import triton.language as tl

from gpuopt.quant.cast.fp4 import draw_noise, encode_fp4, largest_finite, rotate
from gpuopt.quant.cast.layout import line_bytes, store_codes, store_scales
from gpuopt.quant.cast.rounding import NV_RANGE, block_scale
from gpuopt.runtime.tiles import inside, offsets, remaining, span, tile_at


@triton.jit
def _load_blocks(
    x: tl.tensor,
    strides: tl.tuple,
    i: tl.tensor,
    j: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    LINES: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    ADJACENT: tl.constexpr,
) -> tl.tensor:
    """Tile (i, j) as float32 [lines, blocks, elements].

    ADJACENT is given only if the lines' stride is 1. A thread then holds whole blocks of that many lines.
    """
    x += i.to(tl.int64) * LINES * strides[0] + j.to(tl.int64) * STEPS * strides[1]
    lines, count, length = tl.arange(0, LINES), remaining(i, count, LINES), remaining(j, length, STEPS)
    if ADJACENT is None:
        steps = tl.arange(0, STEPS)
        tile = tl.load(x + offsets(lines, steps, strides[0], strides[1]), inside(lines, steps, count, length), 0.0)
        blocks = tl.reshape(tile, (LINES, STEPS // BLOCK, BLOCK))
    else:
        # Triton deals the lines out to threads, then the blocks, which leaves a block's elements in registers.
        firsts, within = tl.arange(0, STEPS // BLOCK)[:, None, None] * BLOCK, tl.arange(0, BLOCK)[None, :, None]
        lines = lines[None, None, :]
        x += tl.max_contiguous(firsts.to(tl.int64) * strides[1] + lines, (1, 1, ADJACENT))
        tile = tl.load(x + within.to(tl.int64) * strides[1], within < tl.where(lines < count, length - firsts, 0), 0.0)
        blocks = tl.permute(tile, (2, 0, 1))
    return blocks.to(tl.float32)


@triton.jit(do_not_specialize=["height"])
def tensor_largest_kernel(
    x: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    ADJACENT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a tile of x; raise the largest magnitude in each copy's cleared header, after any Hadamard transform.

    Tiles go last to first, for the reason that `line_scales_kernel` gives.
    """
    i, j = tile_at(tl.num_programs(0) - 1 - tl.program_id(0), width, WIDTH)
    blocks = _load_blocks(x, (column_stride, row_stride), j, i, width, height, WIDTH, HEIGHT, BLOCK, ADJACENT[1])
    largest = largest_finite(blocks)
    if ROWS is not None:
        tl.atomic_max(row_scale.to(tl.pointer_type(tl.int32)) + 1, largest, sem="relaxed")
    if COLUMNS is not None:
        if COLUMNS.hadamard:
            largest = largest_finite(rotate(blocks, x.dtype.element_ty))
        tl.atomic_max(column_scale.to(tl.pointer_type(tl.int32)) + 1, largest, sem="relaxed")


@triton.jit
def store_fp4_copy(
    blocks: tl.tensor,
    copy: tl.tuple,
    seed: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    ENCODING: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    NATIVE: tl.constexpr,
) -> None:
    """Quantize and store the blocks of tile (i, j). The first program also writes the tensor scale."""
    data, scale, stored_length = copy
    stored, multiplier = block_scale(blocks, scale, ENCODING, NATIVE)
    store_scales(stored, scale, i, j, count, length, ENCODING, TRANSPOSED)
    if ENCODING.stochastic:
        codes = encode_fp4(blocks, multiplier, draw_noise(seed, i, j, blocks, TRANSPOSED))
    else:
        codes = encode_fp4(blocks, multiplier, None)
    codes = tl.reshape(codes, (codes.shape[0], codes.shape[1] * codes.shape[2]))
    store_codes(codes, data, i, j, count, stored_length, ENCODING, TRANSPOSED)
    if ENCODING.header > 0 and tl.program_id(0) == 0:
        header = scale.to(tl.pointer_type(tl.float32))
        tl.store(header, tl.div_rn(tl.load(header + 1), NV_RANGE))


@triton.jit(do_not_specialize=["height"])
def cast_fp4_kernel(
    x: tl.tensor,
    row_data: tl.tensor,
    row_scale: tl.tensor,
    column_data: tl.tensor,
    column_scale: tl.tensor,
    partial_sums: tl.tensor,
    seed: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    row_bytes: tl.int64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NATIVE: tl.constexpr,
    BLOCK: tl.constexpr,
    ADJACENT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a tile of x; write its part of the packed row copy, the column copy and the column sums, each if asked.

    `row_bytes` follows from the width. It is an argument so that Triton knows its alignment.
    """
    i, j = tile_at(tl.program_id(0), width, WIDTH)
    if ROWS is not None:
        rows = _load_blocks(x, (row_stride, column_stride), i, j, height, width, HEIGHT, WIDTH, BLOCK, ADJACENT[0])
        store_fp4_copy(rows, (row_data, row_scale, row_bytes), seed, i, j, height, width, ROWS, False, NATIVE)
    columns = _load_blocks(x, (column_stride, row_stride), j, i, width, height, WIDTH, HEIGHT, BLOCK, ADJACENT[1])
    if partial_sums is not None:
        places = span(j, WIDTH)
        tl.store(partial_sums + i.to(tl.int64) * width + places, tl.sum(tl.sum(columns, 2), 1), places < width)
    if COLUMNS is not None:
        if COLUMNS.hadamard:
            columns = rotate(columns, x.dtype.element_ty)
        copy = (column_data, column_scale, line_bytes(height, COLUMNS))
        store_fp4_copy(columns, copy, seed, j, i, width, height, COLUMNS, True, NATIVE)
