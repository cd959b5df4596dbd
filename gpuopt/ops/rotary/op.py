"""The rotary op and its backward, for one tensor of four dimensions.

Their results are contiguous, or would be with their middle dimensions `swapped`. A `weight` asks for an RMSNorm first,
whose options come last. Only then is x saved.
"""

from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.ops.norm.reference import Norm
from gpuopt.runtime.autograd import Outputs, define_backward, define_forward
from gpuopt.runtime.device import backend_of, describe
from gpuopt.runtime.memory import empty

Tensor = torch.Tensor
backend = backend_of(__package__)


def _like(x: Tensor, swapped: bool, dtype: torch.dtype) -> Tensor:
    _, middle, inner, width = x.shape
    strides = (middle * inner * width, width, middle * width, 1) if swapped else None
    return empty(x, x.shape, dtype, strides)


def _allocate(
    x: Tensor, cos: Tensor, sin: Tensor, _: Tensor | None, swapped: bool, dtype: torch.dtype, *__: Any
) -> Outputs:
    return (_like(x, swapped, torch.promote_types(dtype, torch.promote_types(cos.dtype, sin.dtype))),)


def _run(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    swapped: bool,
    dtype: torch.dtype,
    eps: float,
    offset: float,
    round_first: bool,
) -> Outputs:
    device, outputs = describe(x.device), _allocate(x, cos, sin, weight, swapped, dtype)
    backend(device).forward(device, Norm(dtype, eps, offset, round_first), swapped, x, cos, sin, weight, *outputs)
    return outputs


def _allocate_backward(dy: Tensor, *others: Any) -> Outputs:
    weight, weight_grad, x_dtype, swapped = others[3:7]
    return _like(dy, swapped, x_dtype), empty(dy, weight.shape, weight.dtype) if weight_grad else None


def _run_backward(
    dy: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    weight_grad: bool,
    x_dtype: torch.dtype,
    swapped: bool,
    dtype: torch.dtype,
    eps: float,
    offset: float,
    round_first: bool,
) -> Outputs:
    tensors, device = (dy, x, cos, sin, weight), describe(dy.device)
    grads = _allocate_backward(*tensors, weight_grad, x_dtype, swapped)
    backend(device).backward(device, Norm(dtype, eps, offset, round_first), swapped, *tensors, *grads)
    return grads


def _save(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    x, cos, sin, weight, *options = inputs
    ctx.save_for_backward(None if weight is None else x, cos, sin, weight)
    ctx.options = x.dtype, *options


def _gradients(ctx: Any, dy: Tensor) -> Outputs:
    dx, dweight = _backward(dy, *ctx.saved_tensors, ctx.needs_input_grad[3], *ctx.options)
    return dx, None, None, dweight


_backward = define_backward("rotary", 2, _run_backward, _allocate_backward)
rotate = define_forward("rotary", 2, _run, _allocate, _save, _gradients)
