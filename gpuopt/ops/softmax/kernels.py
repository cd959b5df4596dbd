"""The softmax kernels, over a batch of matrices whose rows each sum to one. Strides are row, column, batch.

They are bound by memory, so a tile is WHOLE rows wherever those fit in registers. Wider rows are read twice, the second
time from the end, which is what the cache still has; that read and the writes ask not to be kept there.
"""

import triton
import triton.language as tl

from gpuopt.ops.maths import LOWEST, exp
from gpuopt.runtime.tiles import inside, offsets, span, tile_at


@triton.jit
def _locate(height: tl.tensor, width: tl.tensor, HEIGHT: tl.constexpr) -> tl.tuple:
    """This program's matrix and rows, and the matrix's size."""
    batch, i = tile_at(tl.program_id(0), height, HEIGHT)
    return batch.to(tl.int64), span(i, HEIGHT), height, width


@triton.jit
def _addresses(tensor: tl.tensor, strides: tl.tuple, where: tl.tuple, columns: tl.tensor) -> tl.tuple:
    batch, rows, height, width = where
    places = batch * strides[2] + offsets(rows, columns, strides[0], strides[1])
    return tensor + places, inside(rows, columns, height, width)


@triton.jit
def _read(
    tensor: tl.tensor, strides: tl.tuple, where: tl.tuple, columns: tl.tensor, FILL: tl.constexpr, EVICT: tl.constexpr
) -> tl.tensor:
    pointers, present = _addresses(tensor, strides, where, columns)
    return tl.load(pointers, present, FILL, eviction_policy=EVICT).to(tl.float32)


@triton.jit
def _write(
    tensor: tl.tensor, strides: tl.tuple, where: tl.tuple, columns: tl.tensor, values: tl.tensor, EVICT: tl.constexpr
) -> None:
    pointers, present = _addresses(tensor, strides, where, columns)
    tl.store(pointers, values, present, eviction_policy=EVICT)


@triton.jit
def softmax_kernel(
    x: tl.tensor,
    y: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    x_strides: tl.tuple,
    y_strides: tl.tuple,
    WHOLE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read rows of x; write their softmax. A row with no finite value comes out as NaN, as in PyTorch."""
    PRECISE: tl.constexpr = y.dtype.element_ty == tl.float32
    where = _locate(height, width, HEIGHT)
    if WHOLE:
        values = _read(x, x_strides, where, tl.arange(0, WIDTH), float("-inf"), "")
        powers = exp(values - tl.max(values, 1)[:, None], PRECISE)
        _write(y, y_strides, where, tl.arange(0, WIDTH), powers * tl.div_rn(1.0, tl.sum(powers, 1))[:, None], "")
    else:
        # The running maximum starts finite, so that a masked start of a row adds zeros and not NaN.
        row_max, totals = tl.full((HEIGHT, 1), LOWEST, tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
        tiles = tl.cdiv(width, WIDTH).to(tl.int32)
        for j in range(tiles):
            values = _read(x, x_strides, where, span(j, WIDTH), float("-inf"), "")
            raised = tl.maximum(row_max, tl.max(values, 1)[:, None])
            totals = totals * exp(row_max - raised, PRECISE) + exp(values - raised, PRECISE)
            row_max = raised
        share = tl.div_rn(1.0, tl.sum(totals, 1))[:, None]
        for j in range(tiles):
            columns = span(tiles - 1 - j, WIDTH)
            values = _read(x, x_strides, where, columns, 0.0, "evict_first")
            _write(y, y_strides, where, columns, exp(values - row_max, PRECISE) * share, "evict_first")


@triton.jit
def softmax_backward_kernel(
    dy: tl.tensor,
    y: tl.tensor,
    dx: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    dy_strides: tl.tuple,
    y_strides: tl.tuple,
    dx_strides: tl.tuple,
    WHOLE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read rows of y and dy; write y times dy's distance from its mean under y."""
    where = _locate(height, width, HEIGHT)
    if WHOLE:
        columns = tl.arange(0, WIDTH)
        grad, shares = _read(dy, dy_strides, where, columns, 0.0, ""), _read(y, y_strides, where, columns, 0.0, "")
        _write(dx, dx_strides, where, columns, shares * (grad - tl.sum(shares * grad, 1)[:, None]), "")
    else:
        products = tl.zeros((HEIGHT, WIDTH), tl.float32)
        tiles = tl.cdiv(width, WIDTH).to(tl.int32)
        for j in range(tiles):
            grad = _read(dy, dy_strides, where, span(j, WIDTH), 0.0, "")
            products += grad * _read(y, y_strides, where, span(j, WIDTH), 0.0, "")
        mean = tl.sum(products, 1)[:, None]
        for j in range(tiles):
            columns = span(tiles - 1 - j, WIDTH)
            grad = _read(dy, dy_strides, where, columns, 0.0, "evict_first")
            shares = _read(y, y_strides, where, columns, 0.0, "evict_first")
            _write(dx, dx_strides, where, columns, shares * (grad - mean), "evict_first")
