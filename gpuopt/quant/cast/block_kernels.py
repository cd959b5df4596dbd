"""The kernels that cast to FP4 and to block FP8.

Hopper has no instruction for FP4, and a 128 x 128 tile fills many registers, so these are bound by arithmetic as much
as by memory. A tile is loaded once for each copy, the second time from the cache, in the layout that keeps each block
within one thread or a few.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from gpuopt.quant.cast.fp4 import (
    butterflies,
    draw_noise,
    finite_amax,
    pack,
    pairs,
    rotate,
    round_by_noise,
    round_to_nearest,
    scale_to_halves,
    widen,
)
from gpuopt.quant.cast.layout import line_bytes, store_codes, store_scales
from gpuopt.quant.cast.rounding import NV_RANGE, abs_bits, block_scale, e4m3, encode
from gpuopt.runtime.tiles import remaining, span, tile_at


@dataclass(frozen=True)
class Share:
    """What a thread holds: a `run` of elements along a line, and that of several `lines` if their stride is 1."""

    run: int
    lines: int | None
    whole: bool  # no tile reaches past an edge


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
    SHARE: tl.constexpr,
) -> tl.tensor:
    """Tile (i, j) as [lines, blocks, elements], of which each thread holds a SHARE.

    Triton deals out the contiguous dimension first and the rest in order, which leaves the last in registers.
    """
    RUN: tl.constexpr = SHARE.run
    ADJACENT: tl.constexpr = SHARE.lines
    x += i.to(tl.int64) * LINES * strides[0] + j.to(tl.int64) * STEPS * strides[1]
    lines = tl.arange(0, LINES)
    if SHARE.whole:  # the masks then fold away
        count, length = LINES, STEPS
    else:
        count, length = remaining(i, count, LINES), remaining(j, length, STEPS)
    firsts = tl.arange(0, STEPS // RUN)[:, None, None] * RUN
    if ADJACENT is None:
        lines, within = lines[None, :, None, None], tl.arange(0, RUN // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
        steps = firsts[:, :, :, None] + within[None, None, :, :]
        places = lines.to(tl.int64) * strides[0] + steps.to(tl.int64) * strides[1]
        tile = tl.permute(tl.load(x + places, (lines < count) & (steps < length), 0.0), (1, 0, 2, 3))
    else:
        lines, within = lines[None, None, :], tl.arange(0, RUN)[None, :, None]
        x += tl.max_contiguous(firsts.to(tl.int64) * strides[1] + lines, (1, 1, ADJACENT))
        tile = tl.load(x + within.to(tl.int64) * strides[1], within < tl.where(lines < count, length - firsts, 0), 0.0)
        tile = tl.permute(tile, (2, 0, 1))
    return tl.reshape(tile, (LINES, STEPS // BLOCK, BLOCK))


@triton.jit(do_not_specialize=["height"])
def tensor_amax_kernel(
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
    COLUMN_SHARE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a tile of x; raise the amax in each copy's cleared header, after any Hadamard transform.

    Tiles go last to first, for the reason that `line_scales_kernel` gives.
    """
    i, j = tile_at(tl.num_programs(0) - 1 - tl.program_id(0), width, WIDTH)
    blocks = _load_blocks(x, (column_stride, row_stride), j, i, width, height, WIDTH, HEIGHT, BLOCK, COLUMN_SHARE)
    blocks = widen(blocks)
    amax = finite_amax(blocks)
    if ROWS is not None:
        tl.atomic_max(row_scale.to(tl.pointer_type(tl.int32)) + 1, abs_bits(amax), sem="relaxed")
    if COLUMNS is not None:
        if COLUMNS.hadamard:  # the rest of `rotate` keeps values finite and in order, so only the largest needs it
            amax = finite_amax(butterflies(blocks)) * BLOCK**-0.5
            if x.dtype.element_ty == tl.bfloat16:
                amax = widen(amax.to(tl.bfloat16))
        tl.atomic_max(column_scale.to(tl.pointer_type(tl.int32)) + 1, abs_bits(amax), sem="relaxed")


@triton.jit
def _amax(blocks: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """The bits of each block's amax. A float maximum takes |x| for free, so it does most of the work."""
    for _ in tl.static_range(3):
        if NATIVE and blocks.dtype == tl.bfloat16:  # this one takes two neighbours at a time; sm_80 lacks it
            fours = tl.reshape(blocks, (blocks.shape[0], blocks.shape[1], blocks.shape[2] // 4, 2, 2))
            first, second = tl.split(tl.permute(fours, (0, 1, 2, 4, 3)))
            twos = tl.inline_asm_elementwise(
                "max.NaN.xorsign.abs.bf16x2 $0, $1, $2;", "=r,r,r", [first, second], tl.bfloat16, is_pure=True, pack=2
            )
            blocks = tl.reshape(twos, (blocks.shape[0], blocks.shape[1], blocks.shape[2] // 2))
        else:
            even, odd = pairs(widen(blocks))
            blocks = tl.maximum(tl.abs(even), tl.abs(odd), propagate_nan=tl.PropagateNan.ALL)
    return tl.max(abs_bits(widen(blocks)), 2)


@triton.jit
def store_blocks(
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
    stored, multiplier = block_scale(_amax(blocks, NATIVE), scale, ENCODING, NATIVE)
    if ENCODING.format.is_fp4:
        halves = scale_to_halves(blocks, multiplier, ENCODING)
        if ENCODING.stochastic:
            codes = pack(round_by_noise(halves, draw_noise(seed, i, j, blocks, TRANSPOSED)), halves)
        else:
            codes = pack(round_to_nearest(halves), halves)
    else:
        codes = encode(widen(blocks) * multiplier[:, :, None], e4m3(), NATIVE)
    # This store can wait at a barrier. Any earlier, it would keep the whole tile in registers.
    store_scales(stored, scale, i, j, count, length, ENCODING, TRANSPOSED)
    codes = tl.reshape(codes, (codes.shape[0], codes.shape[1] * codes.shape[2]))
    store_codes(codes, data, i, j, count, stored_length, ENCODING, TRANSPOSED)
    if ENCODING.header > 0 and tl.program_id(0) == 0:
        header = scale.to(tl.pointer_type(tl.float32))
        tl.store(header, tl.div_rn(tl.load(header + 1), NV_RANGE))


@triton.jit(do_not_specialize=["height"])
def cast_blocks_kernel(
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
    ROW_SHARE: tl.constexpr,
    COLUMN_SHARE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a tile of x; write its part of the row copy, the column copy and the column sums, each if asked.

    `row_bytes` follows from the width. It is an argument so that Triton knows its alignment.
    """
    i, j = tile_at(tl.program_id(0), width, WIDTH)
    if seed is not None:  # before any store, so that both copies share the work on it
        seed = tl.load(seed)
    if ROWS is not None:
        rows = _load_blocks(x, (row_stride, column_stride), i, j, height, width, HEIGHT, WIDTH, BLOCK, ROW_SHARE)
        store_blocks(rows, (row_data, row_scale, row_bytes), seed, i, j, height, width, ROWS, False, NATIVE)
    columns = _load_blocks(x, (column_stride, row_stride), j, i, width, height, WIDTH, HEIGHT, BLOCK, COLUMN_SHARE)
    if partial_sums is not None:
        places = span(j, WIDTH)
        tl.store(partial_sums + i.to(tl.int64) * width + places, tl.sum(tl.sum(widen(columns), 2), 1), places < width)
    if COLUMNS is not None:
        if COLUMNS.hadamard:
            columns = rotate(columns)
        copy = (column_data, column_scale, line_bytes(height, COLUMNS))
        store_blocks(columns, copy, seed, j, i, width, height, COLUMNS, True, NATIVE)
