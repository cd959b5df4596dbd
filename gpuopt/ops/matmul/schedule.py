"""Device functions that place a unit of work, for the `Schedule` in `config.py` or for a product in groups.

That has a `table`, which is the `starts` of its `Groups` if they lie ALONG_K, and else their `tiles`. Its `sizes` are
M, N, K, the lines in a slice of b, and the two steps of its `Grouping`.
"""

import triton
import triton.language as tl

from gpuopt.runtime.tiles import locate

_BAND = tl.constexpr(16)  # the tiles in flight then cover about a square, which reads the least


@triton.jit
def corner(tile: tl.tensor, M: tl.tensor, N: tl.tensor, TILE_M: tl.constexpr, TILE_N: tl.constexpr) -> tl.tuple:
    """A tile's matrix in the batch, and its row and column among that matrix's tiles."""
    down, across = (M - 1) // TILE_M + 1, (N - 1) // TILE_N + 1
    i, j = locate(tile % (down * across), down, across, _BAND)
    return tile // (down * across), i, j


@triton.jit
def extent(unit: tl.tensor, whole: tl.tensor, tail: tl.tensor, share: tl.tensor, K: tl.tensor) -> tl.tuple:
    """A unit's tile, and where along K it starts and ends. Neighbours share a range, and so their reads."""
    tile, start, end = unit, K * 0, K
    if unit >= whole:
        tile = whole + (unit - whole) % tail
        start += (unit - whole) // tail * share.to(K.dtype)
        end = start + tl.minimum(share, K - start)
    return tile, start, end


@triton.jit
def grouped_units(table: tl.tensor, sizes: tl.tuple, TILE_N: tl.constexpr) -> tl.tensor:
    """How many there are, where the groups are of a's lines. The host knows only how many there could be."""
    return tl.load(table) * tl.cdiv(sizes[1], TILE_N)


@triton.jit
def grouped_tile(
    unit: tl.tensor,
    table: tl.tensor,
    sizes: tl.tuple,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    ALONG_K: tl.constexpr,
) -> tl.tuple:
    """A unit's entry in the table, its first line of a and its first column, and where along K it starts and ends."""
    if ALONG_K:
        entry, i, j = corner(unit, sizes[0], sizes[1], TILE_M, TILE_N)
        found = (entry, i * TILE_M, j * TILE_N, tl.load(table + entry), tl.load(table + entry + 1))
    else:
        i, j = locate(unit, tl.load(table), tl.cdiv(sizes[1], TILE_N), _BAND)
        found = (4 * i + 4, tl.load(table + 4 * i + 7), j * TILE_N, 0, sizes[2])
    return found


@triton.jit
def grouped_rows(entry: tl.tensor, table: tl.tensor, sizes: tl.tuple, ALONG_K: tl.constexpr) -> tl.tuple:
    """An entry's group, what to add to a line of a to get the result's row, and where the group's rows end there."""
    if ALONG_K:
        found = (entry, entry * sizes[0], (entry + 1) * sizes[0])
    else:
        found = (tl.load(table + entry), tl.load(table + entry + 1), tl.load(table + entry + 2))
    return found
