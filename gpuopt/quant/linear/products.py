"""The three products of a block-scaled Linear, composed from casts and scaled matmuls. No autograd here.

Y  = X W^T    X rows,     W rows
dX = dY W     dY rows,    W columns
dW = dY^T X   dY columns, X columns
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from gpuopt.quant.cast import cast, expand
from gpuopt.quant.linear.encodings import Stages, choose_encodings
from gpuopt.quant.matmul import matmul
from gpuopt.quant.operand import Operand
from gpuopt.quant.recipe import Recipe
from gpuopt.runtime.device import Device, describe
from gpuopt.runtime.memory import as_matrix


class Saved(NamedTuple):
    """X or W as backward receives it: a column copy's codes and scales, or the tensor itself and None."""

    data: torch.Tensor | None
    scale: torch.Tensor | None


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype,
    copy_x: bool,
    copy_weight: bool,
) -> tuple[torch.Tensor, Operand | None, Operand | None]:
    """Y in `dtype`, and the column copies of X and W that were asked for."""
    device = describe(x.device)
    encodings = choose_encodings(device, recipe)
    matrix, shape = as_matrix(x), (*x.shape[:-1], weight.shape[0])
    x_saved, w_saved = encodings.x_columns.stored, encodings.w_columns.stored
    w_rows, w_columns, _ = cast(device, weight, encodings.w_rows.cast, w_saved if copy_weight else None)
    x_rows, x_columns, _ = cast(device, matrix, encodings.x_rows.cast, x_saved if copy_x else None)
    if x_rows is None or w_rows is None:
        return _high_precision(matrix, weight, shape, dtype, dtype, bias), x_columns, w_columns
    x_rows, w_rows = readable(device, x_rows, encodings.x_rows), readable(device, w_rows, encodings.w_rows)
    return matmul(device, x_rows, w_rows, shape, dtype, bias), x_columns, w_columns


def _high_precision(
    a: torch.Tensor,
    b: torch.Tensor,
    shape: tuple[int, ...],
    precision: torch.dtype,
    dtype: torch.dtype,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """a b^T + bias as nn.Linear computes it in `precision`, laid out as a scaled matmul's result is."""
    product = F.linear(a.to(precision), b.to(precision), None if bias is None else bias.to(precision))
    return a.new_empty(shape, dtype=dtype).copy_(product.reshape(shape))


def readable(device: Device, copy: Operand | None, stages: Stages) -> Operand:
    assert copy is not None and stages.read is not None
    return expand(device, copy, stages.read)


def saved_columns(device: Device, saved: Saved, stages: Stages) -> Operand:
    """The column copy that a matmul reads, from what forward saved."""
    assert saved.data is not None and stages.stored is not None
    if saved.scale is None:
        return readable(device, cast(device, as_matrix(saved.data), None, stages.cast)[1], stages)
    # A saved-tensor hook may hand these back with other strides.
    return readable(device, Operand(saved.data.contiguous(), saved.scale.contiguous(), stages.stored), stages)


def backward(
    dy: torch.Tensor,
    x: Saved,
    weight: Saved,
    recipe: Recipe,
    in_features: int,
    dtypes: tuple[torch.dtype | None, ...],
    seed: torch.Tensor | None,
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """The gradients of X, W and the bias in their `dtypes`. One whose dtype is None is not computed."""
    x_dtype, w_dtype, bias_dtype = dtypes
    device = describe(dy.device)
    encodings = choose_encodings(device, recipe)
    matrix = as_matrix(dy)
    rows = None if x_dtype is None else encodings.dy_rows.cast
    columns = None if w_dtype is None else encodings.dy_columns.cast
    dy_rows, dy_columns, bias_grad = cast(device, matrix, rows, columns, bias_dtype, seed)

    def product(
        left: Operand | None,
        unquantized: torch.Tensor,
        saved: Saved,
        stages: tuple[Stages, Stages],
        shape: tuple[int, ...],
        dtype: torch.dtype,
    ) -> torch.Tensor:
        if left is None:
            assert saved.data is not None
            return _high_precision(unquantized, as_matrix(saved.data).T, shape, dy.dtype, dtype)
        return matmul(device, readable(device, left, stages[0]), saved_columns(device, saved, stages[1]), shape, dtype)

    x_grad = w_grad = None
    if x_dtype is not None:
        shape = (*dy.shape[:-1], in_features)
        x_grad = product(dy_rows, matrix, weight, (encodings.dy_rows, encodings.w_columns), shape, x_dtype)
        del dy_rows  # lowers the peak
    if w_dtype is not None:
        shape = (dy.shape[-1], in_features)
        w_grad = product(dy_columns, matrix.T, x, (encodings.dy_columns, encodings.x_columns), shape, w_dtype)
    return x_grad, w_grad, bias_grad
