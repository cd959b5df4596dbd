"""Column sums in a fixed order. A kernel leaves a float32 row of partial sums for each band of rows; this adds them."""

import triton
import triton.language as tl

from gpuopt.runtime.launch import Launch, Tile
from gpuopt.runtime.tiles import inside, offsets, span, tile_at

_FLAT, _TALL = Tile(16, 256, warps=4), Tile(256, 16, warps=4)


@triton.jit(do_not_specialize=["height"])
def finish_sums_kernel(
    partial_sums: tl.tensor,
    sums: tl.tensor,
    starts: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read the partial sums; write their totals. A tall tile is narrow, so few columns still make many programs.

    With `starts`, each group has totals of its own: of the bands, `height` rows each, from its start to the next.
    """
    j = tl.program_id(0)
    if starts is not None:
        group, j = tile_at(j, width, WIDTH)
        first = tl.load(starts + group) // height
        height = tl.load(starts + group + 1) // height - first
        partial_sums += first.to(tl.int64) * width
        sums += group.to(tl.int64) * width
    columns = span(j, WIDTH)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for start in range(0, height, HEIGHT):
        rows = start + tl.arange(0, HEIGHT)
        total += tl.load(partial_sums + offsets(rows, columns, width, 1), inside(rows, columns, height, width), 0.0)
    tl.store(sums + columns, tl.sum(total, 0), columns < width)


def plan_sums(bands: int, width: int) -> Launch:
    tile = _FLAT if bands <= _FLAT.height else _TALL
    return Launch(finish_sums_kernel, tile.programs(1, width), (None, bands, width), tile.constants())


def plan_group_sums(groups: int, band: int, width: int) -> Launch:
    """It also takes the row at which each group starts, and then the end of the last."""
    return Launch(finish_sums_kernel, groups * _FLAT.programs(1, width), (band, width), _FLAT.constants())
