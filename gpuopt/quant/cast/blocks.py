"""The jobs that cast to FP4 and to block FP8, as device functions.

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
from gpuopt.quant.cast.layout import encoding_of, line_bytes, store_codes, store_scales, store_sums
from gpuopt.quant.cast.rounding import NV_RANGE, abs_bits, block_scale, e4m3, encode, larger
from gpuopt.runtime.compat import triton_release
from gpuopt.runtime.tiles import remaining, tile_at

_REVERSED = tl.constexpr(triton_release() >= (3, 7))


@dataclass(frozen=True)
class Share:
    """What a thread holds: a `run` of elements along a line, and that of several `lines` if their stride is 1."""

    run: int
    lines: int | None
    whole: bool  # no tile reaches past an edge


@triton.jit
def _load_blocks(
    x: tl.tensor, i: tl.tensor, j: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Tile (i, j) as [lines, blocks, elements], where lines are its columns if TRANSPOSED.

    Triton deals out the contiguous dimension first, and then the rest, which leaves the last of those in registers.
    It takes them in order up to 3.6, and from 3.7 on in reverse.
    """
    LINES: tl.constexpr = JOB.tile.width if TRANSPOSED else JOB.tile.height
    STEPS: tl.constexpr = JOB.tile.height if TRANSPOSED else JOB.tile.width
    SHARE: tl.constexpr = JOB.column_share if TRANSPOSED else JOB.row_share
    BLOCK: tl.constexpr = _block_of(JOB)
    RUN: tl.constexpr = SHARE.run
    ADJACENT: tl.constexpr = SHARE.lines
    count, length, strides = matrix[0], matrix[1], matrix[2:4]
    if TRANSPOSED:
        i, j, count, length, strides = j, i, length, count, (matrix[3], matrix[2])
    x += i.to(tl.int64) * LINES * strides[0] + j.to(tl.int64) * STEPS * strides[1]
    lines = tl.arange(0, LINES)
    if SHARE.whole:  # the masks then fold away
        count, length = LINES, STEPS
    else:
        count, length = remaining(i, count, LINES), remaining(j, length, STEPS)
    firsts = tl.arange(0, STEPS // RUN) * RUN
    if ADJACENT is None:
        lines, eights = lines[None, :, None, None], tl.arange(0, RUN // 8) * 8
        outer, inner = (eights, firsts) if _REVERSED else (firsts, eights)
        steps = outer[:, None, None, None] + inner[None, None, :, None] + tl.arange(0, 8)[None, None, None, :]
        places = lines.to(tl.int64) * strides[0] + steps.to(tl.int64) * strides[1]
        tile = tl.load(x + places, (lines < count) & (steps < length), 0.0)
        tile = tl.permute(tile, (1, 2, 0, 3) if _REVERSED else (1, 0, 2, 3))
    else:
        lines, within = lines[None, None, :], tl.arange(0, RUN)
        firsts = firsts[None, :, None] if _REVERSED else firsts[:, None, None]
        within = within[:, None, None] if _REVERSED else within[None, :, None]
        x += tl.max_contiguous(firsts.to(tl.int64) * strides[1] + lines, (1, 1, ADJACENT))
        tile = tl.load(x + within.to(tl.int64) * strides[1], within < tl.where(lines < count, length - firsts, 0), 0.0)
        tile = tl.permute(tile, (2, 1, 0) if _REVERSED else (2, 0, 1))
    return tl.reshape(tile, (LINES, STEPS // BLOCK, BLOCK))


@triton.constexpr_function
def _block_of(job: tl.constexpr) -> int:
    rows, columns = job.encodings[0]
    return (rows or columns).format.block


@triton.jit
def scan_tile(x: tl.tensor, target: tl.tuple, index: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr) -> None:
    """Read a tile of x; raise the amax of each copy, after any Hadamard transform."""
    i, j = tile_at(index, tl.maximum(matrix[1], 1), JOB.tile.width)
    blocks = widen(_load_blocks(x, i, j, matrix, JOB, True))
    amax = finite_amax(blocks)
    if target[2] is not None:
        tl.atomic_max(target[2].to(tl.pointer_type(tl.int32)), abs_bits(amax), sem="relaxed")
    if target[5] is not None:
        if encoding_of(JOB, 0, 1).hadamard:  # the rest of `rotate` keeps values finite and in order
            amax = finite_amax(butterflies(blocks)) * _block_of(JOB) ** -0.5
            if x.dtype.element_ty == tl.bfloat16:
                amax = widen(amax.to(tl.bfloat16))
        tl.atomic_max(target[5].to(tl.pointer_type(tl.int32)), abs_bits(amax), sem="relaxed")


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
            blocks = larger(tl.abs(even), tl.abs(odd))
    return tl.max(abs_bits(widen(blocks)), 2)


@triton.jit
def _store_blocks(blocks: tl.tensor, copy: tl.tuple, place: tl.tuple, JOB: tl.constexpr, AXIS: tl.constexpr) -> None:
    """Quantize and store a tile of the rows (AXIS 0) or the columns (1). The first tile also writes any header."""
    ENCODING: tl.constexpr = encoding_of(JOB, 0, AXIS)
    NATIVE: tl.constexpr = JOB.native
    data, scale, scanned, stored_length, seed = copy
    i, j = place[:2]
    stored, multiplier = block_scale(_amax(blocks, NATIVE), scanned, ENCODING, NATIVE)
    if ENCODING.format.is_fp4:
        halves = scale_to_halves(blocks, multiplier, ENCODING)
        if ENCODING.stochastic:
            codes = pack(round_by_noise(halves, draw_noise(seed, i, j, blocks, AXIS == 1)), halves)
        else:
            codes = pack(round_to_nearest(halves), halves)
    else:
        codes = encode(widen(blocks) * multiplier[:, :, None], e4m3(), NATIVE)
    # This store can wait at a barrier. Any earlier, it would keep the whole tile in registers.
    store_scales(stored, scale, place, ENCODING, AXIS == 1)
    codes = tl.reshape(codes, (codes.shape[0], codes.shape[1] * codes.shape[2]))
    store_codes(codes, data, place, (stored_length, stored_length), ENCODING, AXIS == 1)
    if ENCODING.header > 0 and i + j == 0:
        places, amax = tl.arange(0, ENCODING.header // 4), tl.load(scanned)
        header = tl.where(places == 0, tl.div_rn(amax, NV_RANGE), tl.where(places == 1, amax, 0.0))
        tl.store(scale.to(tl.pointer_type(tl.float32)) + places, header)


@triton.jit
def cast_tile(x: tl.tensor, target: tl.tuple, index: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr) -> None:
    """Read a tile of x; write its part of the row copy, the column copy and the column sums, each if asked."""
    COLUMNS: tl.constexpr = encoding_of(JOB, 0, 1)
    height, width, row_bytes = matrix[0], matrix[1], matrix[4]
    i, j = tile_at(index, tl.maximum(width, 1), JOB.tile.width)
    seed = 0 if target[7] is None else tl.load(target[7])  # before any store, so that both copies share the work on it
    if target[0] is not None:
        rows = _load_blocks(x, i, j, matrix, JOB, False)
        _store_blocks(rows, target[:3] + (row_bytes, seed), (i, j, height, width), JOB, 0)
    columns = _load_blocks(x, i, j, matrix, JOB, True)
    # The sums go last, which spills fewer registers, unless the transform would make the tile outlive its use.
    ROTATED: tl.constexpr = COLUMNS is not None and COLUMNS.hadamard
    if ROTATED:
        store_sums(tl.sum(tl.sum(widen(columns), 2), 1), target[6], i, j, width)
    if COLUMNS is not None:
        copy = target[3:6] + (line_bytes(height, COLUMNS), seed)
        _store_blocks(rotate(columns) if ROTATED else columns, copy, (j, i, width, height), JOB, 1)
    if not ROTATED:
        store_sums(tl.sum(tl.sum(widen(columns), 2), 1), target[6], i, j, width)
