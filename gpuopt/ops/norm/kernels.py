"""The RMSNorm kernels. They are bound by memory, so a tile is whole rows wherever those fit in registers."""

import triton
import triton.language as tl

from gpuopt.ops.maths import as_stored
from gpuopt.runtime.tiles import inside, load_tile, offsets, span, tile_at


@triton.jit
def row_mean(values: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1) * tl.div_rn(1.0, width.to(tl.float32))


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
def _read(sources: tl.tuple, total: tl.tensor, rows: tl.tensor, columns: tl.tensor, shape: tl.tuple) -> tl.tensor:
    """The values to normalize: x, or its sum with the residual as that is stored."""
    present = inside(rows, columns, shape[0], shape[1])
    values = load_tile(sources[0], sources[1], rows, columns, present)
    if total is not None:
        values += load_tile(sources[2], sources[3], rows, columns, present)
        values = values.to(total.dtype.element_ty).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["height"])
def rms_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    total: tl.tensor,
    rstd: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    x_strides: tl.tuple,
    residual_strides: tl.tuple,
    eps: tl.float32,
    OFFSET: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    WHOLE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read rows of x and of the residual; write their total, its normalized values and one float32 for each row.

    Rows that are not held WHOLE are read twice, the second time from the end, which is what the cache still has.
    """
    rows = span(tl.program_id(0), HEIGHT)
    tiles = 1 if WHOLE else tl.cdiv(width, WIDTH).to(tl.int32)
    if WHOLE:
        values = _read((x, x_strides, residual, residual_strides), total, rows, tl.arange(0, WIDTH), (height, width))
        squares = values * values
    else:
        squares = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for j in range(tiles):
            part = _read((x, x_strides, residual, residual_strides), total, rows, span(j, WIDTH), (height, width))
            squares += part * part
    row_rstd = rstd_of(squares, width, eps)
    SOURCE: tl.constexpr = (x if total is None else total).dtype.element_ty

    for j in range(tiles):
        columns = span(tiles - 1 - j, WIDTH)
        if WHOLE:
            tile = values
        else:
            tile = _read((x, x_strides, residual, residual_strides), total, rows, columns, (height, width))
        places, present = offsets(rows, columns, width, 1), inside(rows, columns, height, width)
        tl.store(
            y + places, normalize(tile, row_rstd, weight, columns[None, :], width, SOURCE, OFFSET, ROUND_FIRST), present
        )
        if total is not None:
            tl.store(total + places, tile, present)
    tl.store(rstd + rows, row_rstd, rows < height)


@triton.jit(do_not_specialize=["height"])
def rms_norm_overlap_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    rstd: tl.tensor,
    overlaps: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    dy_strides: tl.tuple,
    x_strides: tl.tuple,
    OFFSET: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read rows too wide for the backward kernel to hold; write each one's mean of normalized x times its gradient."""
    rows = span(tl.program_id(0), HEIGHT)
    row_rstd = tl.load(rstd + rows, rows < height, 0.0)[:, None]
    products = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for j in range(tl.cdiv(width, WIDTH).to(tl.int32)):
        columns = span(j, WIDTH)
        present = inside(rows, columns, height, width)
        dnormed = weighted(load_tile(dy, dy_strides, rows, columns, present), weight, columns[None, :], width, OFFSET)
        products += load_tile(x, x_strides, rows, columns, present) * row_rstd * dnormed
    tl.store(overlaps + rows, row_mean(products, width), rows < height)


@triton.jit
def _plus(
    grad: tl.tensor, part: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor, present: tl.tensor
) -> tl.tensor:
    """The sum with a tile of contiguous `part`, rounded as autograd would have stored it."""
    if part is not None:
        grad = as_stored(grad + load_tile(part, (width, 1), rows, columns, present), part.dtype.element_ty)
    return grad


@triton.jit(do_not_specialize=["height", "bands"])
def rms_norm_backward_kernel(
    dy: tl.tensor,
    dtotal: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    rstd: tl.tensor,
    overlaps: tl.tensor,
    second_dy: tl.tensor,
    third_dy: tl.tensor,
    dx: tl.tensor,
    partial_sums: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    bands: tl.int32,
    dy_strides: tl.tuple,
    dtotal_strides: tl.tuple,
    x_strides: tl.tuple,
    OFFSET: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    STAGES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read dy and x, and normalize x again; write dx, and a row of partial sums of the weight's gradient.

    A program takes every `bands`-th tile of rows and keeps its sums in registers, so that few partial sums are
    written. With so few programs, the next tiles must be on their way while one is computed: hence STAGES.
    """
    band, j = tile_at(tl.program_id(0), width, WIDTH)
    columns = span(j, WIDTH)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for i in tl.range(band, tl.cdiv(height, HEIGHT).to(tl.int32), bands, num_stages=STAGES):
        rows = span(i, HEIGHT)
        present = inside(rows, columns, height, width)
        row_rstd = tl.load(rstd + rows, rows < height, 0.0)[:, None]
        normed = load_tile(x, x_strides, rows, columns, present) * row_rstd
        grad = load_tile(dy, dy_strides, rows, columns, present)
        grad = _plus(_plus(grad, second_dy, rows, columns, width, present), third_dy, rows, columns, width, present)
        sums += grad * (normed.to(x.dtype.element_ty).to(tl.float32) if ROUND_FIRST else normed)
        dnormed = weighted(grad, weight, columns[None, :], width, OFFSET)
        overlap = (
            row_mean(normed * dnormed, width) if overlaps is None else tl.load(overlaps + rows, rows < height, 0.0)
        )
        result = (dnormed - normed * overlap[:, None]) * row_rstd
        if dtotal is not None:
            result += load_tile(dtotal, dtotal_strides, rows, columns, present)
        tl.store(dx + offsets(rows, columns, width, 1), result, present)
    if partial_sums is not None:
        tl.store(partial_sums + band.to(tl.int64) * width + columns, tl.sum(sums, 0), columns < width)
