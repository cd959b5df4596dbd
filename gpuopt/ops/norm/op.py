"""The RMSNorm op and its backward. `dims` counts the trailing dimensions that are normalized together."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.ops.norm import reference
from gpuopt.ops.norm.reference import Scaling
from gpuopt.runtime.autograd import Outputs, define_backward, define_forward
from gpuopt.runtime.device import HAS_TRITON, describe
from gpuopt.runtime.memory import empty

if HAS_TRITON:
    from gpuopt.ops.norm import launcher

Tensor = torch.Tensor


def _matrix_shape(x: Tensor, dims: int) -> tuple[int, int]:
    shape = tuple(x.shape)
    return math.prod(shape[:-dims]), math.prod(shape[-dims:])


def _allocate(x: Tensor, residual: Tensor | None, _: Tensor | None, dims: int, dtype: torch.dtype, *__: Any) -> Outputs:
    shape = tuple(x.shape)
    total = None if residual is None else empty(x, shape, torch.promote_types(x.dtype, residual.dtype))
    return empty(x, shape, dtype), total, empty(x, (math.prod(shape[:-dims]),), torch.float32)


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
    outputs, device = _allocate(x, residual, weight, dims, dtype), describe(x.device)
    forward = launcher.forward if device.has_kernels else reference.forward
    forward(device, _matrix_shape(x, dims), eps, Scaling(offset, round_first), x, residual, weight, *outputs)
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
    inverse_rms: Tensor,
    weight_grad: bool,
    dims: int,
    offset: float,
    round_first: bool,
) -> Outputs:
    tensors, device = (dy, dtotal, x, weight, inverse_rms), describe(x.device)
    grads = _allocate_backward(*tensors, weight_grad)
    backward = launcher.backward if device.has_kernels else reference.backward
    backward(device, _matrix_shape(x, dims), Scaling(offset, round_first), *tensors, *grads)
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
