"""The norms' op and its backward.

`dims` counts the trailing dimensions that are normalized together. The options after it are those of a `Norm`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.ops.norm.reference import Norm
from gpuopt.runtime.autograd import Outputs, define_backward, define_forward, placeholders
from gpuopt.runtime.device import backend_of, describe
from gpuopt.runtime.library import define_adapter
from gpuopt.runtime.memory import empty

Tensor = torch.Tensor
backend = backend_of(__package__)


@functools.lru_cache(1024)
def _matrix_shape(shape: torch.Size, dims: int) -> tuple[int, int]:
    return math.prod(shape[:-dims]), math.prod(shape[-dims:])


def _outputs(x: Tensor, residual: Tensor | None, rows: int, norm: Norm) -> Outputs:
    total = None if residual is None else empty(x, x.shape, torch.promote_types(x.dtype, residual.dtype))
    return empty(x, x.shape, norm.dtype), total, empty(x, norm.stats_shape(rows), torch.float32)


def _allocate(
    x: Tensor, residual: Tensor | None, _: Tensor | None, __: Tensor | None, dims: int, *norm: Any
) -> Outputs:
    return _outputs(x, residual, math.prod(x.shape[:-dims]), Norm(*norm))


def _run(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: int,
    dtype: torch.dtype,
    eps: float,
    offset: float,
    round_first: bool,
    centered: bool,
) -> Outputs:
    shape, device = _matrix_shape(x.shape, dims), describe(x.device)
    norm = Norm(dtype, eps, offset, round_first, centered)
    outputs = _outputs(x, residual, shape[0], norm)
    backend(device).forward(device, shape, norm, x, residual, weight, bias, *outputs)
    return outputs


def _allocate_backward(dy: Tensor, dtotal: Tensor | None, x: Tensor, *others: Any) -> Outputs:
    dtypes, shape = others[2:4], x.shape[-others[4] :]
    return empty(x, x.shape, x.dtype), *[None if dtype is None else empty(x, shape, dtype) for dtype in dtypes]


def _run_backward(
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    dims: int,
    offset: float,
    round_first: bool,
    centered: bool,
) -> Outputs:
    """A parameter gets a gradient if its dtype is given."""
    tensors, device = (dy, dtotal, x, weight, stats), describe(x.device)
    grads = _allocate_backward(*tensors, weight_dtype, bias_dtype, dims)
    norm = Norm(dy.dtype, 0.0, offset, round_first, centered)
    backend(device).backward(device, _matrix_shape(x.shape, dims), norm, *tensors, *grads, ())
    return grads


def _save(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    x, residual, weight, bias, dims, _, _, *options = inputs
    ctx.save_for_backward(x if residual is None else outputs[1], weight, outputs[2])
    dtypes = [each.dtype if each is not None and each.requires_grad else None for each in (weight, bias)]
    ctx.options = *dtypes, dims, *options


def _gradients(ctx: Any, dy: Tensor | None, dtotal: Tensor | None) -> Outputs:
    if dy is None:
        return dtotal, dtotal
    dx, dweight, dbias = _backward(dy, dtotal, *ctx.saved_tensors, *ctx.options)
    return dx, dx, dweight, dbias


_backward = define_backward("norm", 1, _run_backward, _allocate_backward)
normalize = define_forward("norm", 1, _run, _allocate, _save, _gradients, results=2)


def _rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor | None, *options: Any) -> Outputs:
    return torch.ops.gpuopt.norm.v1(x, residual, weight, None, *options, False)


def _rms_norm_backward(*arguments: Any) -> Outputs:
    dtype = arguments[3].dtype if arguments[3] is not None and arguments[5] else None
    return placeholders(arguments[0], _backward(*arguments[:5], dtype, None, *arguments[6:], False)[:2])


define_adapter(
    "rms_norm.v1(Tensor x, Tensor? residual, Tensor? weight, SymInt dims, ScalarType dtype, float eps, float offset, "
    "bool round_first) -> Tensor[]",
    _rms_norm,
)
define_adapter(
    "rms_norm_backward.v1(Tensor dy, Tensor? dtotal, Tensor x, Tensor? weight, Tensor inverse_rms, bool weight_grad, "
    "SymInt dims, float offset, bool round_first) -> Tensor[]",
    _rms_norm_backward,
)
