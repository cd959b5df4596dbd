"""The fused node's forward and backward, composed from casts and scaled matmuls. No autograd here."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from gpuopt.ops.norm import op as norms
from gpuopt.quant.cast import cast
from gpuopt.quant.fused import producers
from gpuopt.quant.fused.plan import Layer, Plan, Request
from gpuopt.quant.linear.encodings import choose_encodings
from gpuopt.quant.linear.products import Saved, readable, saved_columns
from gpuopt.quant.matmul import matmul
from gpuopt.quant.operand import Copies, Operand, parts_of
from gpuopt.quant.recipe import Recipe
from gpuopt.runtime.device import describe
from gpuopt.runtime.memory import as_matrix

Tensor = torch.Tensor


class Made(NamedTuple):
    """What forward makes for backward alone. None stands for what this node does not have or need."""

    rstd: Tensor | None
    gate: Tensor | None  # the activation's input, and what multiplies its result
    up: Tensor | None
    copies: Sequence[Tensor | None]  # codes and scales of the column copy of X, then of each W


class Kept(NamedTuple):
    """What backward reads, apart from each layer's weight and seed."""

    x: Tensor | None  # its column copy's codes, if one was made
    x_scale: Tensor | None
    norm_weight: Tensor | None
    rstd: Tensor | None
    gate: Tensor | None
    up: Tensor | None


def quantize_weight(weight: Tensor, recipe: Recipe) -> tuple[Tensor, ...]:
    """What `Layer.reused` holds."""
    device = describe(weight.device)
    encodings = choose_encodings(device, recipe)
    copies = cast(device, weight.detach(), encodings.w_rows.stored, encodings.w_columns.stored)[:2]
    return tuple(part for part in parts_of(copies) if part is not None)


def forward(
    x: Tensor, norm_weight: Tensor | None, layers: Sequence[Layer], plan: Plan, copied: Sequence[bool]
) -> tuple[list[Tensor], Made]:
    """The outputs. `copied` says whether to make a column copy of X, and of each W."""
    device = describe(x.device)
    encodings = choose_encodings(device, plan.recipe)
    x_cast, w_stored = encodings.x_rows.cast, encodings.w_rows.stored
    assert x_cast is not None and w_stored is not None
    matrix, readers = as_matrix(x), plan.readers(len(layers))
    columns: list[Operand | None] = [None] * len(copied)

    def product(rows: Operand, index: int, leading: Sequence[int]) -> Tensor:
        weight, bias, _, reused = layers[index]
        w_rows: Operand | None
        if reused:
            w_rows = Operand(reused[0], reused[1], w_stored)
        else:
            saved = encodings.w_columns.stored if copied[1 + index] else None
            w_rows, columns[1 + index], _ = cast(device, weight, encodings.w_rows.cast, saved)
        w_rows = readable(device, w_rows, encodings.w_rows)
        return matmul(device, rows, w_rows, (*leading, weight.shape[0]), plan.dtype, bias)

    rstd = gate = up = None
    if plan.norm is None:
        rows, columns[0], _ = cast(device, matrix, x_cast, encodings.x_columns.stored if copied[0] else None)
    else:
        rows, rstd = producers.rows(device, plan.norm, matrix, norm_weight, x_cast)
    rows = readable(device, rows, encodings.x_rows)
    leading = x.shape[:-1] if plan.activation is None else matrix.shape[:1]
    outputs = [product(rows, index, leading) for index in range(readers)]
    if plan.activation is not None:
        del rows  # lowers the peak
        gate, up = outputs[0], outputs[1] if readers == 2 else None
        rows = producers.rows(device, plan.activation, gate, up, x_cast)[0]
        outputs = [product(readable(device, rows, encodings.x_rows), readers, x.shape[:-1])]
    return outputs, Made(rstd, gate, up, parts_of(columns))


def backward(
    dys: Sequence[Tensor | None],
    kept: Kept,
    weights: Sequence[Saved],
    seeds: Sequence[Tensor | None],
    plan: Plan,
    in_features: int,
    dtypes: Sequence[torch.dtype | None],
) -> list[Tensor | None]:
    """The gradients of x, the norm's weight, each W and each bias. One whose dtype is None is not computed.

    Some output has a gradient. The parameters of a layer whose output has none have no dtype.
    """
    dy = next(grad for grad in dys if grad is not None)
    device, count = describe(dy.device), len(weights)
    encodings, readers = choose_encodings(device, plan.recipe), plan.readers(count)
    shape = (*dy.shape[:-1], in_features)
    x_dtype, norm_dtype = dtypes[:2]
    w_dtypes, bias_dtypes = dtypes[2 : 2 + count], dtypes[2 + count :]
    w_grads: list[Tensor | None] = [None] * count
    bias_grads: list[Tensor | None] = [None] * count

    def request(index: int, passes_on: bool) -> Request:
        columns = None if w_dtypes[index] is None else encodings.dy_columns.cast
        return Request(encodings.dy_rows.cast if passes_on else None, columns, bias_dtypes[index])

    def input_grad(rows: Operand | None, index: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        right = saved_columns(device, weights[index], encodings.w_columns)
        return matmul(device, readable(device, rows, encodings.dy_rows), right, shape, dtype)

    def parameter_grads(copies: Copies, index: int, inputs: Operand | None) -> None:
        dtype, bias_grads[index] = w_dtypes[index], copies[2]
        if dtype is not None:
            left = readable(device, copies[1], encodings.dy_columns)
            right = readable(device, inputs, encodings.x_columns)
            w_grads[index] = matmul(device, left, right, (len(left.data), len(right.data)), dtype)

    grad_dtype = x_dtype  # of the gradient of what the layers read
    if plan.norm is not None and (x_dtype or norm_dtype):
        grad_dtype = plan.norm.dtype
    requests = [request(index, grad_dtype is not None) for index in range(readers)]
    if plan.activation is not None:
        assert kept.gate is not None
        passes_on = any(any(wanted) for wanted in requests)
        copies = cast(device, as_matrix(dy), *request(readers, passes_on), seeds[readers])
        dhidden = input_grad(copies[0], readers, kept.gate.shape, plan.dtype) if passes_on else None
        copies = (None, *copies[1:])
        wanted = None if w_dtypes[readers] is None else encodings.x_columns.cast
        hidden, made = producers.activation_copies(
            device, plan.activation, dhidden, kept.gate, kept.up, wanted, requests, seeds[:readers]
        )
        del dhidden  # this, like each copy that is dropped, lowers the peak
        parameter_grads(copies, readers, hidden)
        del hidden

    inputs = _input_columns(kept, plan) if any(w_dtypes[:readers]) else None
    parts = []
    for index in reversed(range(readers)):  # the order in which autograd would add up separate layers
        if plan.activation is not None:
            copies = made.pop()
        elif (grad := dys[index]) is not None:
            copies = cast(device, as_matrix(grad), *requests[index], seeds[index])
        else:
            continue
        if grad_dtype is not None:
            parts.append(input_grad(copies[0], index, shape, grad_dtype))
        copies = (None, *copies[1:])
        parameter_grads(copies, index, inputs)
        del copies

    total = norm_grad = None
    if parts and plan.norm is None:
        total = functools.reduce(Tensor.add_, parts)
    elif parts and plan.norm is not None:
        tensors = (parts[0], None, kept.x, kept.norm_weight, kept.rstd)
        total, norm_grad = norms.backward_into(tensors, norm_dtype is not None, 1, *plan.norm[2:], parts[1:])
    return [total if x_dtype else None, norm_grad, *w_grads, *bias_grads]


def _input_columns(kept: Kept, plan: Plan) -> Operand:
    assert kept.x is not None
    device = describe(kept.x.device)
    stages = choose_encodings(device, plan.recipe).x_columns
    if plan.norm is None:
        return saved_columns(device, Saved(kept.x, kept.x_scale), stages)
    assert kept.rstd is not None
    copy = producers.norm_columns(device, plan.norm, as_matrix(kept.x), kept.norm_weight, kept.rstd, stages.cast)
    return readable(device, copy, stages)
