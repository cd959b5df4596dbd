"""The three products of a block-scaled Linear, composed from casts and scaled matmuls. No autograd here.

Y  = X W^T    X rows,     W rows
dX = dY W     dY rows,    W columns
dW = dY^T X   dY columns, X columns
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from gpuopt.quant.cast import cast, decode
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.matmul import matmul
from gpuopt.quant.operand import Encoding, Operand
from gpuopt.quant.path import choose_path
from gpuopt.quant.recipe import Recipe
from gpuopt.runtime.device import Device, describe
from gpuopt.runtime.memory import as_matrix


@dataclass(frozen=True)
class Encodings:
    """The copies as the matmuls read them, None in a high-precision product, and the two that are saved."""

    x_rows: Encoding | None
    w_rows: Encoding | None
    dy_rows: Encoding | None
    w_columns: Encoding | None
    dy_columns: Encoding | None
    x_columns: Encoding | None
    x_saved: Encoding | None
    w_saved: Encoding | None


class Saved(NamedTuple):
    """X or W as backward receives it: a column copy's codes and scales, or the tensor itself and None."""

    data: torch.Tensor | None
    scale: torch.Tensor | None


@functools.cache
def choose_encodings(device: Device, recipe: Recipe) -> Encodings:
    path = choose_path(device, recipe)
    x_rows, w_rows, dy_rows, w_columns, dy_columns, x_columns = (
        None if name is None else Encoding(FORMATS[name], folded=path.folded, decoded=path.decoded)
        for formats in (recipe.forward, recipe.input_grad, recipe.weight_grad)
        for name in formats or (None, None)
    )
    x_saved, w_saved = (None if copy is None else replace(copy, decoded=False) for copy in (x_columns, w_columns))
    return Encodings(x_rows, w_rows, dy_rows, w_columns, dy_columns, x_columns, x_saved, w_saved)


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
    w_rows, w_columns, _ = cast(device, weight, encodings.w_rows, encodings.w_saved if copy_weight else None)
    x_rows, x_columns, _ = cast(device, matrix, encodings.x_rows, encodings.x_saved if copy_x else None)
    if x_rows is None or w_rows is None:
        return _high_precision(matrix, weight, shape, dtype, dtype, bias), x_columns, w_columns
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


def _columns(device: Device, saved: Saved, stored: Encoding, wanted: Encoding) -> Operand:
    """The column copy that a matmul reads, from what forward saved."""
    assert saved.data is not None
    if saved.scale is None:
        _, copy, _ = cast(device, saved.data, None, wanted)
        assert copy is not None
        return copy
    # A saved-tensor hook may hand these back with other strides.
    copy = Operand(saved.data.contiguous(), saved.scale.contiguous(), stored)
    return Operand(decode(device, copy), None, wanted) if wanted.decoded else copy


def backward(
    dy: torch.Tensor,
    x: Saved,
    weight: Saved,
    recipe: Recipe,
    in_features: int,
    dtypes: tuple[torch.dtype | None, ...],
) -> tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]:
    """The gradients of X, W and the bias in their `dtypes`. One whose dtype is None is not computed."""
    x_dtype, w_dtype, bias_dtype = dtypes
    device = describe(dy.device)
    encodings = choose_encodings(device, recipe)
    matrix = as_matrix(dy)
    rows, columns = None if x_dtype is None else encodings.dy_rows, None if w_dtype is None else encodings.dy_columns
    dy_rows, dy_columns, bias_grad = cast(device, matrix, rows, columns, bias_dtype)

    def product(
        left: Operand | None,
        unquantized: torch.Tensor,
        saved: Saved,
        stored: Encoding | None,
        wanted: Encoding | None,
        shape: tuple[int, ...],
        dtype: torch.dtype,
    ) -> torch.Tensor:
        if left is None or stored is None or wanted is None:
            assert saved.data is not None
            return _high_precision(unquantized, as_matrix(saved.data).T, shape, dy.dtype, dtype)
        return matmul(device, left, _columns(device, saved, stored, wanted), shape, dtype)

    x_grad = w_grad = None
    if x_dtype is not None:
        shape = (*dy.shape[:-1], in_features)
        x_grad = product(dy_rows, matrix, weight, encodings.w_saved, encodings.w_columns, shape, x_dtype)
        del dy_rows  # lowers the peak
    if w_dtype is not None:
        shape = (dy.shape[-1], in_features)
        w_grad = product(dy_columns, matrix.T, x, encodings.x_saved, encodings.x_columns, shape, w_dtype)
    return x_grad, w_grad, bias_grad
