"""Device functions that place a unit of work, for the `Schedule` in `config.py`."""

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
