"""The kernels that cast a norm's or an activation's results to MXFP8 without writing them in high precision.

Each result is first rounded to the dtype that it would have been stored in, so the copies are those that the separate
kernels would make. Inputs are contiguous. For a norm they are x, the weight and the rstd of each row; for an
activation, x, what multiplies it and the gradient of that product.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from gpuopt.ops.activation.formulas import activate, activate_backward
from gpuopt.ops.maths import as_stored
from gpuopt.ops.norm.kernels import normalize, rstd_of
from gpuopt.quant.cast.kernels import raise_scales, store_copies, store_copy
from gpuopt.quant.cast.rounding import abs_bits
from gpuopt.runtime.tiles import inside, load_tile, span, tile_at


@dataclass(frozen=True)
class Producer:
    activation: str | None  # None for a norm
    in_float32: bool  # its results are; otherwise they have the dtype of x
    offset: float = 0.0
    round_first: bool = False


@triton.jit
def _rounded(values: tl.tensor, x: tl.tensor, PRODUCER: tl.constexpr) -> tl.tensor:
    if not PRODUCER.in_float32:
        values = as_stored(values, x.dtype.element_ty)
    return values


@triton.jit
def _normalized(
    tile: tl.tensor,
    row_rstd: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    PRODUCER: tl.constexpr,
) -> tl.tensor:
    OFFSET: tl.constexpr = PRODUCER.offset
    ROUND_FIRST: tl.constexpr = PRODUCER.round_first
    normed = normalize(tile, row_rstd, weight, columns, width, x.dtype.element_ty, OFFSET, ROUND_FIRST)
    return _rounded(normed, x, PRODUCER)


@triton.jit
def _produce(
    x: tl.tensor,
    factor: tl.tensor,
    third: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    PRODUCER: tl.constexpr,
) -> tl.tuple:
    """A tile of the result, of x's gradient and of the factor's. A gradient that there is none of means nothing."""
    KIND: tl.constexpr = PRODUCER.activation
    PRECISE: tl.constexpr = PRODUCER.in_float32
    height, width = shape
    present = inside(rows, columns, height, width)
    tile = load_tile(x, (width, 1), rows, columns, present)
    dx, dfactor = tile, tile
    if PRODUCER.activation is None:
        result = _normalized(tile, tl.load(third + rows, rows < height, 0.0), x, factor, columns, width, PRODUCER)
    else:
        up = 1.0 if factor is None else load_tile(factor, (width, 1), rows, columns, present)
        activated = activate(tile, KIND, PRECISE)
        result = _rounded(activated * up, x, PRODUCER)
        if third is not None:
            dy = load_tile(third, (width, 1), rows, columns, present)
            dx = _rounded(activate_backward(dy * up, tile, KIND, PRECISE), x, PRODUCER)
            dfactor = _rounded(dy * activated, x, PRODUCER)
    return result, dx, dfactor


@triton.jit(do_not_specialize=["height"])
def fused_rows_kernel(
    x: tl.tensor,
    factor: tl.tensor,
    rstd: tl.tensor,
    data: tl.tensor,
    scale: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    eps: tl.float32,
    PRODUCER: tl.constexpr,
    ROWS: tl.constexpr,
    NATIVE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read whole rows; write the result's row copy, and a norm's rstd. So even a folded copy takes one pass."""
    i, columns = tl.program_id(0), tl.arange(0, WIDTH)
    rows = span(i, HEIGHT)
    if PRODUCER.activation is None:
        tile = load_tile(x, (width, 1), rows, columns, inside(rows, columns, height, width))
        row_rstd = rstd_of(tile * tile, width, eps)
        tl.store(rstd + rows, row_rstd, rows < height)
        result = _normalized(tile, row_rstd, x, factor, columns[None, :], width, PRODUCER)
    else:
        result = _produce(x, factor, None, rows, columns, (height, width), PRODUCER)[0]
    store_copy(result, data, scale, i, 0, height, width, ROWS, False, NATIVE, True)


@triton.jit(do_not_specialize=["height"])
def fused_scales_kernel(
    x: tl.tensor,
    factor: tl.tensor,
    third: tl.tensor,
    result_columns: tl.tensor,
    dx_rows: tl.tensor,
    dx_columns: tl.tensor,
    dfactor_rows: tl.tensor,
    dfactor_columns: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    PRODUCER: tl.constexpr,
    RESULT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TURNS: tl.constexpr,
    STAGES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read TURNS tiles, one below the other; raise the cleared folded scales of each copy that is given.

    The columns' maxima stay in registers until the end. Programs go last to first, as in `line_scales_kernel`.
    """
    band, j = tile_at(tl.num_programs(0) - 1 - tl.program_id(0), width, WIDTH)
    columns = span(j, WIDTH)
    result_top = tl.zeros((HEIGHT, WIDTH), tl.int32)
    dx_top, dfactor_top = result_top, result_top
    for turn in tl.range(TURNS, num_stages=STAGES):
        rows = span(band.to(tl.int64) * TURNS + turn, HEIGHT)
        result, dx, dfactor = _produce(x, factor, third, rows, columns, (height, width), PRODUCER)
        result_top = tl.maximum(result_top, abs_bits(result))
        dx_top, dfactor_top = tl.maximum(dx_top, abs_bits(dx)), tl.maximum(dfactor_top, abs_bits(dfactor))
        if dx_rows is not None:
            raise_scales(dx_rows, tl.max(abs_bits(dx), 1), rows, height, ROWS)
        if dfactor_rows is not None:
            raise_scales(dfactor_rows, tl.max(abs_bits(dfactor), 1), rows, height, ROWS)
    if result_columns is not None:
        raise_scales(result_columns, tl.max(result_top, 0), columns, width, RESULT)
    if dx_columns is not None:
        raise_scales(dx_columns, tl.max(dx_top, 0), columns, width, COLUMNS)
    if dfactor_columns is not None:
        raise_scales(dfactor_columns, tl.max(dfactor_top, 0), columns, width, COLUMNS)


@triton.jit(do_not_specialize=["height"])
def fused_copies_kernel(
    x: tl.tensor,
    factor: tl.tensor,
    third: tl.tensor,
    result_data: tl.tensor,
    result_scale: tl.tensor,
    dx_row_data: tl.tensor,
    dx_row_scale: tl.tensor,
    dx_column_data: tl.tensor,
    dx_column_scale: tl.tensor,
    dx_sums: tl.tensor,
    dfactor_row_data: tl.tensor,
    dfactor_row_scale: tl.tensor,
    dfactor_column_data: tl.tensor,
    dfactor_column_scale: tl.tensor,
    dfactor_sums: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    PRODUCER: tl.constexpr,
    RESULT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    NATIVE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a tile; write its part of the result's column copy, and of each gradient's copies and sums, if given.

    Block scales are found and written here; folded ones are read.
    """
    i, j = tile_at(tl.program_id(0), width, WIDTH)
    result, dx, dfactor = _produce(x, factor, third, span(i, HEIGHT), span(j, WIDTH), (height, width), PRODUCER)
    store_copies(result, None, None, result_data, result_scale, None, (i, j, height, width), None, RESULT, NATIVE)
    store_copies(
        dx, dx_row_data, dx_row_scale, dx_column_data, dx_column_scale, dx_sums,
        (i, j, height, width), ROWS, COLUMNS, NATIVE,
    )  # fmt: skip
    store_copies(
        dfactor, dfactor_row_data, dfactor_row_scale, dfactor_column_data, dfactor_column_scale, dfactor_sums,
        (i, j, height, width), ROWS, COLUMNS, NATIVE,
    )  # fmt: skip
