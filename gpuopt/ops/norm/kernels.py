"""The norms' kernels. They are bound by memory, so a tile is whole rows wherever those fit in registers.

A LayerNorm is the RMSNorm of CENTERED rows, plus a bias. `stats` holds each row's rstd, and then any means.
"""

import triton
import triton.language as tl

from gpuopt.ops.maths import as_stored
from gpuopt.runtime.tiles import inside, load_tile, offsets, span, tile_at


@triton.jit
def row_mean(values: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1) * tl.div_rn(1.0, width.to(tl.float32))


@triton.jit
def center_of(tile: tl.tensor, present: tl.tensor, width: tl.tensor, SOURCE: tl.constexpr) -> tl.tensor:
    """The mean of whole rows that are stored as SOURCE. A constant row's must be exact, since its rstd is huge.

    A float32 sum of 16-bit values has bits to spare. Otherwise the mean of what remains corrects its rounding.
    """
    mean = tl.div_rn(tl.sum(tile, 1), width.to(tl.float32))
    if SOURCE.is_fp32():
        mean += row_mean(centered(tile, mean, present, True), width)
    return mean


@triton.jit
def weighted(
    values: tl.tensor, weight: tl.tensor, columns: tl.tensor, width: tl.tensor, OFFSET: tl.constexpr
) -> tl.tensor:
    """`columns` is a vector, or a row of a tile. Triton may lay the whole tile out as it loads such a row."""
    if weight is not None:
        factor = tl.load(weight + columns, columns < width, 0.0).to(tl.float32)
        values *= factor + OFFSET if OFFSET != 0 else factor
    return values


@triton.jit
def rstd_of(squares: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(row_mean(squares, width) + eps)


@triton.jit
def normalize(
    tile: tl.tensor,
    row_rstd: tl.tensor,
    weight: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    SOURCE: tl.constexpr,
    OFFSET: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
) -> tl.tensor:
    """The result in float32, from a tile whose dtype in memory is SOURCE."""
    normed = tile * row_rstd[:, None]
    if ROUND_FIRST:
        normed = as_stored(normed, SOURCE)
    return weighted(normed, weight, columns, width, OFFSET)


@triton.jit
def centered(tile: tl.tensor, mean: tl.tensor, present: tl.tensor, CENTERED: tl.constexpr) -> tl.tensor:
    """What is not `present` stays zero."""
    return tl.where(present, tile - mean[:, None], 0.0) if CENTERED else tile


@triton.jit
def _less(tile: tl.tensor, mean: tl.tensor, CENTERED: tl.constexpr) -> tl.tensor:
    """The backward needs no mask here, since what is not present meets a gradient of zero."""
    return tile - mean[:, None] if CENTERED else tile


@triton.jit
def load_stats(stats: tl.tensor, rows: tl.tensor, height: tl.tensor, CENTERED: tl.constexpr) -> tl.tuple:
    """Two values for each row, which are one and the same unless CENTERED."""
    first = tl.load(stats + rows, rows < height, 0.0)
    return first, tl.load(stats + height + rows, rows < height, 0.0) if CENTERED else first


@triton.jit
def store_stats(stats: tl.tensor, pair: tl.tuple, rows: tl.tensor, height: tl.tensor, CENTERED: tl.constexpr) -> None:
    tl.store(stats + rows, pair[0], rows < height)
    if CENTERED:
        tl.store(stats + height + rows, pair[1], rows < height)


@triton.jit
def biased(values: tl.tensor, bias: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    if bias is not None:
        values += tl.load(bias + columns, columns < width, 0.0).to(tl.float32)
    return values


@triton.jit
def _read(sources: tl.tuple, total: tl.tensor, rows: tl.tensor, columns: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """The values to normalize: x, or its sum with the residual as that is stored."""
    present = inside(rows, columns, shape[0], shape[1])
    values = load_tile(sources[0], sources[1], rows, columns, present)
    if total is not None:
        values += load_tile(sources[2], sources[3], rows, columns, present)
        values = values.to(total.dtype.element_ty).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["height"])
def norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    stats: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    x_strides: tl.tuple,
    residual_strides: tl.tuple,
    eps: tl.float32,
    OFFSET: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    CENTERED: tl.constexpr,
    WHOLE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read rows of x and of the residual; write their total, its normalized values and each row's stats.

    Rows that are not held WHOLE are read for each sum and then again, from the end, which is what the cache still has.
    """
    rows = span(tl.program_id(0), HEIGHT)
    tiles = 1 if WHOLE else tl.cdiv(width, WIDTH).to(tl.int32)
    SOURCE: tl.constexpr = (x if total is None else total).dtype.element_ty
    if WHOLE:
        columns = tl.arange(0, WIDTH)
        values = _read((x, x_strides, residual, residual_strides), total, rows, columns, (height, width))
        mean = center_of(values, inside(rows, columns, height, width), width, SOURCE)
        squares = centered(values, mean, inside(rows, columns, height, width), CENTERED)
        squares *= squares
    else:
        mean, squares = tl.zeros((HEIGHT,), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
        if CENTERED:
            for j in range(tiles + 1):  # a running mean. The first tile comes twice, which corrects its rounding
                k = tl.maximum(j - 1, 0)
                part = _read((x, x_strides, residual, residual_strides), total, rows, span(k, WIDTH), (height, width))
                part = centered(part, mean, inside(rows, span(k, WIDTH), height, width), CENTERED)
                mean += row_mean(part, tl.minimum((k + 1).to(tl.int64) * WIDTH, width))
        for j in range(tiles):
            part = _read((x, x_strides, residual, residual_strides), total, rows, span(j, WIDTH), (height, width))
            part = centered(part, mean, inside(rows, span(j, WIDTH), height, width), CENTERED)
            squares += part * part
    rstd = rstd_of(squares, width, eps)

    for j in range(tiles):
        these = span(tiles - 1 - j, WIDTH)
        if WHOLE:
            tile = values
        else:
            tile = _read((x, x_strides, residual, residual_strides), total, rows, these, (height, width))
        places, present = offsets(rows, these, width, 1), inside(rows, these, height, width)
        result = centered(tile, mean, present, CENTERED)
        result = normalize(result, rstd, weight, these[None, :], width, SOURCE, OFFSET, ROUND_FIRST)
        tl.store(y + places, biased(result, bias, these[None, :], width), present)
        if total is not None:
            tl.store(total + places, tile, present)
    store_stats(stats, (rstd, mean), rows, height, CENTERED)


@triton.jit(do_not_specialize=["height"])
def norm_overlap_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    overlaps: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    dy_strides: tl.tuple,
    x_strides: tl.tuple,
    OFFSET: tl.constexpr,
    CENTERED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read rows too wide for the backward kernel to hold; write each one's mean of normalized x times its gradient.

    If CENTERED, the means of that gradient follow.
    """
    rows = span(tl.program_id(0), HEIGHT)
    rstd, mean = load_stats(stats, rows, height, CENTERED)
    products, drift = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT,), tl.float32)
    for j in range(tl.cdiv(width, WIDTH).to(tl.int32)):
        columns = span(j, WIDTH)
        present = inside(rows, columns, height, width)
        dnormed = weighted(load_tile(dy, dy_strides, rows, columns, present), weight, columns[None, :], width, OFFSET)
        tile = _less(load_tile(x, x_strides, rows, columns, present), mean, CENTERED)
        products += tile * rstd[:, None] * dnormed
        drift += row_mean(dnormed, width)  # a second tile of sums would spill
    store_stats(overlaps, (row_mean(products, width), drift), rows, height, CENTERED)


@triton.jit
def _plus(
    grad: tl.tensor, part: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """The sum with a tile of contiguous `part`, rounded as autograd would have stored it."""
    if part is not None:
        grad = as_stored(grad + load_tile(part, (width, 1), rows, columns, present), part.dtype.element_ty)
    return grad


@triton.jit(do_not_specialize=["height", "bands"])
def norm_backward_kernel(
    dy: tl.tensor,
    dtotal: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    stats: tl.tensor,
    overlaps: tl.tensor,
    second_dy: tl.tensor,
    third_dy: tl.tensor,
    dx: tl.tensor,
    weight_sums: tl.tensor,
    bias_sums: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    bands: tl.int32,
    dy_strides: tl.tuple,
    dtotal_strides: tl.tuple,
    x_strides: tl.tuple,
    OFFSET: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    CENTERED: tl.constexpr,
    STAGES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read dy and x, and normalize x again; write dx, and a row of partial sums of each parameter's gradient.

    A program takes every `bands`-th tile of rows and keeps its sums in registers, so that few partial sums are
    written. With so few programs, the next tiles must be on their way while one is computed: hence STAGES.
    """
    band, j = tile_at(tl.program_id(0), width, WIDTH)
    columns = span(j, WIDTH)
    products, sums = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for i in tl.range(band, tl.cdiv(height, HEIGHT).to(tl.int32), bands, num_stages=STAGES):
        rows = span(i, HEIGHT)
        present = inside(rows, columns, height, width)
        rstd, mean = load_stats(stats, rows, height, CENTERED)
        normed = _less(load_tile(x, x_strides, rows, columns, present), mean, CENTERED) * rstd[:, None]
        grad = load_tile(dy, dy_strides, rows, columns, present)
        grad = _plus(_plus(grad, second_dy, rows, columns, width, present), third_dy, rows, columns, width, present)
        products += grad * (normed.to(x.dtype.element_ty).to(tl.float32) if ROUND_FIRST else normed)
        sums += grad
        dnormed = weighted(grad, weight, columns[None, :], width, OFFSET)
        if overlaps is None:
            overlap, drift = row_mean(normed * dnormed, width), row_mean(dnormed, width)
        else:
            overlap, drift = load_stats(overlaps, rows, height, CENTERED)
        result = (_less(dnormed, drift, CENTERED) - normed * overlap[:, None]) * rstd[:, None]
        if dtotal is not None:
            result += load_tile(dtotal, dtotal_strides, rows, columns, present)
        tl.store(dx + offsets(rows, columns, width, 1), result, present)
    if weight_sums is not None:
        tl.store(weight_sums + band.to(tl.int64) * width + columns, tl.sum(products, 0), columns < width)
    if bias_sums is not None:
        tl.store(bias_sums + band.to(tl.int64) * width + columns, tl.sum(sums, 0), columns < width)
