"""The RMSNorm op and its backward.

`dims` counts the trailing dimensions that are normalized together. `offset` is added to the weight. With `round_first`
the normalized values are rounded to the input's dtype before they meet it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.runtime.autograd import Outputs, define_backward, define_forward
from gpuopt.runtime.device import backend_of, describe
from gpuopt.runtime.memory import empty

Tensor = torch.Tensor
backend = backend_of(__package__)


@functools.lru_cache(1024)
def _matrix_shape(shape: torch.Size, dims: int) -> tuple[int, int]:
    return math.prod(shape[:-dims]), math.prod(shape[-dims:])


def _outputs(x: Tensor, residual: Tensor | None, rows: int, dtype: torch.dtype) -> Outputs:
    total = None if residual is None else empty(x, x.shape, torch.promote_types(x.dtype, residual.dtype))
    return empty(x, x.shape, dtype), total, empty(x, (rows,), torch.float32)


def _allocate(x: Tensor, residual: Tensor | None, _: Tensor | None, dims: int, dtype: torch.dtype, *__: Any) -> Outputs:
    return _outputs(x, residual, math.prod(x.shape[:-dims]), dtype)


def _run(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    dims: int,
    dtype: torch.dtype,
    eps: float,
    offset: float,
    round_first: bool,
) -> Outputs:
    shape, device = _matrix_shape(x.shape, dims), describe(x.device)
    y, total, rstd = outputs = _outputs(x, residual, shape[0], dtype)
    backend(device).forward(device, shape, eps, offset, round_first, x, residual, weight, y, total, rstd)
    return outputs


def _allocate_backward(
    dy: Tensor, dtotal: Tensor | None, x: Tensor, weight: Tensor | None, _: Tensor, weight_grad: bool, *__: Any
) -> Outputs:
    dweight = empty(x, weight.shape, weight.dtype) if weight is not None and weight_grad else None
    return empty(x, x.shape, x.dtype), dweight


def _run_backward(
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    inverse_rms: Tensor,  # rstd, by the name that the released schema has
    weight_grad: bool,
    dims: int,
    offset: float,
    round_first: bool,
) -> Outputs:
    tensors, device = (dy, dtotal, x, weight, inverse_rms), describe(x.device)
    grads = _allocate_backward(*tensors, weight_grad)
    backend(device).backward(device, _matrix_shape(x.shape, dims), offset, round_first, *tensors, *grads, ())
    return grads


def _save(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    x, residual, weight, dims, _, _, offset, round_first = inputs
    ctx.save_for_backward(x if residual is None else outputs[1], weight, outputs[2])
    ctx.options = dims, offset, round_first


def _gradients(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> Outputs:
    if dy is None:
        return dtotal, dtotal
    dx, dweight = _backward(dy, dtotal, *ctx.saved_tensors, ctx.needs_input_grad[2], *ctx.options)
    return dx, dx, dweight


_backward = define_backward("rms_norm", 1, _run_backward, _allocate_backward)
normalize = define_forward("rms_norm", 1, _run, _allocate, _save, _gradients, results=2)
