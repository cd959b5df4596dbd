"""The activation kernels. They are bound by memory, so tiles are small and many are in flight on each SM."""

import triton
import triton.language as tl

from gpuopt.ops.activation.formulas import activate, activate_backward
from gpuopt.runtime.tiles import inside, load_tile, offsets, span, tile_at


@triton.jit
def _biased(values: tl.tensor, bias: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    if bias is not None:
        values += tl.load(bias + columns[None, :], columns[None, :] < width, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["height"])
def activation_kernel(
    x: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    x_strides: tl.tuple,
    up_strides: tl.tuple,
    KIND: tl.constexpr,
    PRECISE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a tile of x; write the activation of x plus the bias, times `up`."""
    i, j = tile_at(tl.program_id(0), width, WIDTH)
    rows, columns = span(i, HEIGHT), span(j, WIDTH)
    present = inside(rows, columns, height, width)
    values = load_tile(x, x_strides, rows, columns, present)
    factor = 1.0 if up is None else load_tile(up, up_strides, rows, columns, present)
    result = activate(_biased(values, bias, columns, width), KIND, PRECISE) * factor
    tl.store(y + offsets(rows, columns, width, 1), result, present)


@triton.jit(do_not_specialize=["height"])
def activation_backward_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    dx: tl.tensor,
    dup: tl.tensor,
    partial_sums: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    dy_strides: tl.tuple,
    x_strides: tl.tuple,
    up_strides: tl.tuple,
    KIND: tl.constexpr,
    PRECISE: tl.constexpr,
    TURNS: tl.constexpr,
    STAGES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read dy and the inputs, and activate again; write their gradients, and partial sums of the bias's.

    A program takes TURNS tiles, one below the other, so that few partial sums are written. With no KIND it only sums.
    """
    band, j = tile_at(tl.program_id(0), width, WIDTH)
    columns = span(j, WIDTH)
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for turn in tl.range(TURNS, num_stages=STAGES):
        rows = span(band.to(tl.int64) * TURNS + turn, HEIGHT)
        places, present = offsets(rows, columns, width, 1), inside(rows, columns, height, width)
        grad = load_tile(dy, dy_strides, rows, columns, present)
        if KIND is not None:
            values = _biased(load_tile(x, x_strides, rows, columns, present), bias, columns, width)
            if up is not None:
                factor = load_tile(up, up_strides, rows, columns, present)
                tl.store(dup + places, grad * activate(values, KIND, PRECISE), present)
                grad *= factor
            grad = activate_backward(grad, values, KIND, PRECISE)
            tl.store(dx + places, grad, present)
        sums += grad
    if partial_sums is not None:
        tl.store(partial_sums + band.to(tl.int64) * width + columns, tl.sum(sums, 0), columns < width)
