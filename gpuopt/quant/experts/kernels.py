"""The kernels around the experts' casts and products: laying out the groups, and adding up rows."""

import triton
import triton.language as tl

from gpuopt.quant.cast.layout import SLICE
from gpuopt.runtime.tiles import inside, offsets, span, tile_at


@triton.jit
def _store_entry(entry: tl.tensor, numbers: tl.tuple, is_wanted: tl.tensor) -> None:
    for n in tl.static_range(len(numbers)):
        tl.store(entry + n, numbers[n], is_wanted)


@triton.jit(do_not_specialize=["experts", "rows", "choices"])
def lay_out_kernel(
    ends: tl.tensor,
    order: tl.tensor,
    blocks: tl.tensor,
    tiles: tl.tensor,
    starts: tl.tensor,
    sources: tl.tensor,
    places: tl.tensor,
    experts: tl.int32,
    rows: tl.int32,
    choices: tl.int32,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Read where every expert's rows end; write one block's entries in the tables of `Groups`.

    Given the order, also write the token of as many rows, and for the router's choice of each, the row or else -1.
    """
    block, each = tl.program_id(0), tl.arange(0, EXPERTS)
    last = tl.load(ends + each, each < experts, 0).to(tl.int32)
    sizes = last - tl.load(ends + each - 1, (each > 0) & (each < experts), 0).to(tl.int32)
    own_blocks, own_tiles = tl.where(each < experts, tl.maximum(tl.cdiv(sizes, SLICE), 1), 0), tl.cdiv(sizes, TILE)
    first_blocks = tl.cumsum(own_blocks, 0) - own_blocks
    if block == 0:
        tl.store(starts + each, first_blocks * SLICE, each <= experts)
        tl.store(tiles, tl.sum(own_tiles, 0))

    is_owner = (first_blocks <= block) & (block < first_blocks + own_blocks)
    group, end = tl.max(tl.where(is_owner, each, -1), 0), tl.sum(tl.where(is_owner, last, 0), 0)
    shift = tl.sum(tl.where(is_owner, last - sizes - first_blocks * SLICE, 0), 0)
    first_block, before = (
        tl.sum(tl.where(is_owner, first_blocks, 0), 0),
        tl.sum(tl.where(each < group, own_tiles, 0), 0),
    )
    _store_entry(blocks + 5 * block, (group, shift, end, first_block * SLICE, before * TILE), True)
    first_tile = before + (block - first_block) * (SLICE // TILE)
    for n in tl.static_range(SLICE // TILE):
        row = block * SLICE + n * TILE
        _store_entry(tiles + 4 * (1 + first_tile + n), (group, shift, end, row), row + shift < end)

    if order is not None:
        some = span(block, SLICE)
        chosen = tl.load(order + some, some < rows, 0).to(tl.int32)
        tl.store(sources + some, chosen // choices, some < rows)
        tl.store(places + chosen, tl.where(some < tl.max(last, 0), some, -1), some < rows)


@triton.jit(do_not_specialize=["choices"])
def sum_choices_kernel(
    rows: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    choices: tl.int32,
    AT_ONCE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a part of each of a token's rows; write their sum, in the order of its choices. Many loads are in flight."""
    token, j = tile_at(tl.program_id(0), width, WIDTH)
    columns, total = span(j, WIDTH), tl.zeros((WIDTH,), tl.float32)
    places += token.to(tl.int64) * choices
    for first in range(0, choices, AT_ONCE):
        for n in tl.static_range(AT_ONCE):
            row = tl.load(places + first + n, first + n < choices, -1).to(tl.int64)
            total += tl.load(rows + row * width + columns, (row >= 0) & (columns < width), 0.0).to(tl.float32)
    tl.store(out + token.to(tl.int64) * width + columns, total, columns < width)


@triton.jit(do_not_specialize=["experts", "height"])
def clear_rest_kernel(
    out: tl.tensor,
    ends: tl.tensor,
    experts: tl.int32,
    height: tl.int64,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write zeros to a band of the rows that follow the last expert's. There is seldom one."""
    first = tl.load(ends + experts - 1) + tl.program_id(0).to(tl.int64) * HEIGHT
    if first < height:
        rows = first + tl.arange(0, HEIGHT)
        for start in range(0, width, WIDTH):
            columns = start + tl.arange(0, WIDTH)
            tl.store(out + offsets(rows, columns, width, 1), 0.0, inside(rows, columns, height, width))
