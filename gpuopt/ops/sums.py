"""Column sums in a fixed order. A kernel leaves a float32 row of partial sums for each band of rows; this adds them."""

import triton
import triton.language as tl

from gpuopt.runtime.launch import Launch, Tile
from gpuopt.runtime.tiles import inside, offsets, span

_FLAT, _TALL = Tile(16, 256, warps=4), Tile(256, 16, warps=4)


@triton.jit(do_not_specialize=["height"])
def finish_sums_kernel(
    partial_sums: tl.tensor,
    sums: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read the partial sums; write their totals. A tall tile is narrow, so few columns still make many programs."""
    columns = span(tl.program_id(0), WIDTH)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, height, HEIGHT):
        rows = start + tl.arange(0, HEIGHT)
        total += tl.load(partial_sums + offsets(rows, columns, width, 1), inside(rows, columns, height, width), 0.0)
    tl.store(sums + columns, tl.sum(total, 0), columns < width)


def plan_sums(bands: int, width: int) -> Launch:
    tile = _FLAT if bands <= _FLAT.height else _TALL
    return Launch(finish_sums_kernel, tile.programs(1, width), (bands, width), tile.constants())
