"""The thin products, the sums that finish them, and dropout masks."""

from dataclasses import dataclass

import triton
import triton.language as tl

from gpuopt.ops.matmul.epilogue import apply_mask
from gpuopt.quant.cast.fp4 import philox
from gpuopt.quant.cast.layout import encoding_of
from gpuopt.quant.cast.mxfp8 import store_copy
from gpuopt.quant.cast.prologues import Prologue, read_tiles
from gpuopt.quant.lowrank import request
from gpuopt.quant.operand import Encoding
from gpuopt.runtime.tiles import inside, offsets, span, tile_at

_DROP_BITS = tl.constexpr(request.DROP_BITS)


@dataclass(frozen=True)
class Job:
    prologue: Prologue | None
    encodings: tuple[tuple[Encoding | None, Encoding | None], ...]  # of each target's rows, and of no columns
    products: tuple[tuple[int, bool], ...]  # each one's target, and whether that is transposed
    native: bool


@triton.constexpr_function
def _product(job: Job, n: int, field: int) -> int:
    return job.products[n][field]


@triton.jit
def _load_factor(
    factor: tl.tensor, layout: tl.tuple, lines: tl.tensor, count: tl.tensor, ranks: tl.tensor
) -> tl.tensor:
    present = inside(lines, ranks, count, layout[0])
    return tl.load(factor + offsets(lines, ranks, layout[1], layout[2]), present, 0.0).to(tl.bfloat16)


@triton.jit
def _store_part(
    values: tl.tensor, parts: tl.tensor, part: tl.tensor, where: tl.tuple, count: tl.tensor, pitch: tl.tensor
) -> None:
    lines, ranks = where
    places = offsets(part.to(tl.int64) * count + lines, ranks, pitch, 1)
    tl.store(parts + places, values, inside(lines, ranks, count, pitch))


@triton.jit
def _as_operand(tile: tl.tensor) -> tl.tensor:
    """Triton would otherwise compute a prologue again in each product's layout, and in each of its warps."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile.to(tl.bfloat16)], tl.bfloat16, False, 2)


@triton.jit(do_not_specialize=["height", "turns", "chunks"])
def thin_kernel(
    sources: tl.tuple,
    copies: tl.tuple,
    products: tl.tuple,
    height: tl.int64,
    turns: tl.int32,
    chunks: tl.int32,
    sizes: tl.tuple,
    layouts: tl.tuple,
    JOB: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    RANKS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Read tiles of a cast's matrices, one below the other; write any local row copies, and parts of thin products.

    It is bound by memory, so one read serves the copies and every product. A product that sums along the rows leaves a
    part for each strip of WIDTH columns. A transposed one is summed in registers, and leaves a part for each program.
    Neighbouring programs take RANKS each of the same tiles, which they share through the cache.

    `sizes` are the width and the bytes in a row of codes, each plus 16 so that neither is 1, and the strides. A product
    is its factor, its mask and its parts. Its layout is the rank, the factor's strides and the width of the parts.
    """
    width, chunk = tl.cast(sizes[0], tl.int64) - 16, tl.program_id(0) % chunks
    matrix = (height, width, sizes[2], sizes[3])
    i, j = tile_at(tl.program_id(0) // chunks, width, WIDTH)
    columns, ranks = span(j, WIDTH), chunk * RANKS + tl.arange(0, RANKS)
    factors, totals = (), ()  # type: tuple[tl.tuple, tl.tuple]
    for n in tl.static_range(len(layouts)):
        factors += (0.0 if _product(JOB, n, 1) else _load_factor(products[n][0], layouts[n], columns, width, ranks),)
        totals += (tl.zeros((RANKS, WIDTH), tl.float32),)

    for turn in tl.range(turns, num_stages=STAGES):
        band = i.to(tl.int64) * turns + turn
        rows, summed = span(band, HEIGHT), ()  # type: tuple[tl.tensor, tl.tuple]
        tiles = read_tiles(sources, rows, columns, matrix, JOB, False)
        operands = ()  # type: tl.tuple
        for n in tl.static_range(len(JOB.encodings)):
            operands += (_as_operand(tiles[n]),)
            if copies[n][0] is not None:  # a count of no lines keeps the other programs from writing
                where = (band, j, tl.where(chunk == 0, height, 0), width)
                store_copy(
                    tiles[n], copies[n], where, tl.cast(sizes[1], tl.int64) - 16, encoding_of(JOB, n, 0), False, JOB
                )
        for n in tl.static_range(len(layouts)):
            factor, mask, parts = products[n]
            tile = operands[_product(JOB, n, 0)]
            if mask is not None:
                tile = _as_operand(apply_mask(tile, mask, rows, j * WIDTH, height, width))
            if _product(JOB, n, 1):
                other = _load_factor(factor, layouts[n], rows, height, ranks)
                summed += (tl.dot(tl.trans(other), tile, totals[n]),)
            else:
                _store_part(tl.dot(tile, factors[n]), parts, j, (rows, ranks), height, layouts[n][3])
                summed += (totals[n],)
        totals = summed

    for n in tl.static_range(len(layouts)):
        if _product(JOB, n, 1):
            _store_part(tl.trans(totals[n]), products[n][2], i, (columns, ranks), width, layouts[n][3])


@triton.jit
def _add_up(tensors: tl.tuple, sizes: tl.tuple, DEPTH: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Do this program's part of a sum, if it has one."""
    parts, out = tensors
    index, count, lines = (
        tl.program_id(0) - tl.cast(sizes[0] >> 4, tl.int32),
        sizes[2] >> 4,
        tl.cast(sizes[3] >> 4, tl.int64),
    )
    if (index >= 0) & (index < sizes[1] >> 4):
        i, j = tile_at(index, sizes[5], WIDTH)
        rows, columns = span(i, HEIGHT), j * WIDTH + tl.arange(0, WIDTH)
        top = parts + offsets(rows, columns, sizes[6], sizes[7])[None]
        present, total = inside(rows, columns, lines, sizes[4])[None], tl.zeros((DEPTH, HEIGHT, WIDTH), tl.float32)
        for first in range(0, count, DEPTH):
            which = (first + tl.arange(0, DEPTH))[:, None, None]
            total += tl.load(top + which * lines * sizes[6], present & (which < count), 0.0).to(tl.float32)
        places = offsets(rows, columns, sizes[8], sizes[9])
        tl.store(out + places, tl.sum(total, 0) * sizes[10], inside(rows, columns, lines, sizes[5]))


@triton.constexpr_function
def _size(tiles: tuple[tuple[int, ...], ...], n: int, axis: int) -> int:
    return tiles[n][axis]


@triton.jit
def add_parts_kernel(tensors: tl.tuple, sizes: tl.tuple, TILES: tl.constexpr) -> None:
    """Read the parts of several sums; add them in a fixed order, and write each sum in its own layout.

    The sizes of each are 16 times its first program, its programs, its parts and its lines, so that Triton compiles
    for none of them; then the widths of a part and of the sum, the strides of those two, and the gain.
    """
    for n in tl.static_range(len(sizes)):
        _add_up(tensors[n], sizes[n], _size(TILES, n, 0), _size(TILES, n, 1), _size(TILES, n, 2))


@triton.jit(do_not_specialize=["size", "across", "stream", "threshold"])
def draw_mask_kernel(
    seed: tl.tensor,
    mask: tl.tensor,
    size: tl.int64,
    across: tl.int64,
    stream: tl.int32,
    threshold: tl.int32,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write words of a mask. Each random word is one bit of 32 numbers, which all meet the threshold at once."""
    key, places = tl.load(seed), span(tl.program_id(0), HEIGHT * WIDTH)
    row, word = (places // across).to(tl.uint32), (places % across).to(tl.uint32)
    dropped, zero = tl.zeros_like(row), tl.zeros_like(row)
    for draw in tl.static_range(_DROP_BITS // 4):
        bits = philox((word, row, zero + stream.to(tl.uint32), zero + draw), key)
        for n in tl.static_range(4):
            is_set = (-(threshold >> (4 * draw + n) & 1)).to(tl.uint32)
            dropped = (dropped & bits[n]) | ((dropped | bits[n]) & is_set)
    tl.store(mask + places, ~dropped.to(tl.int32), places < size)
