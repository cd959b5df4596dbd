"""The activation op and its backward: `kind` of x plus a bias, times `up`."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.runtime.autograd import Outputs, define_backward, define_forward
from gpuopt.runtime.device import Device, backend_of, describe
from gpuopt.runtime.memory import empty

Tensor = torch.Tensor
backend = backend_of(__package__)


def _like(x: Tensor, bias: Tensor | None) -> Tensor:
    """A result keeps x's memory format, as PyTorch's does, unless a bias runs along its last dimension."""
    return torch.empty_like(x) if bias is None else empty(x, x.shape, x.dtype)


def _allocate(x: Tensor, up: Tensor | None, bias: Tensor | None, kind: str) -> Outputs:
    return (_like(x, bias),)


def _run(x: Tensor, up: Tensor | None, bias: Tensor | None, kind: str) -> Outputs:
    outputs, device = _allocate(x, up, bias, kind), describe(x.device)
    backend(device).forward(device, kind, x, up, bias, *outputs)
    return outputs


def sum_columns(device: Device, dy: Tensor, dbias: Tensor) -> None:
    """Write the gradient of a bias that no activation follows."""
    backend(device).backward(device, kind=None, dy=dy, x=None, up=None, bias=None, dx=None, dup=None, dbias=dbias)


def _allocate_backward(
    dy: Tensor, x: Tensor, up: Tensor | None, bias: Tensor | None, kind: str, bias_grad: bool
) -> Outputs:
    dbias = empty(x, bias.shape, bias.dtype) if bias is not None and bias_grad else None
    return _like(x, bias), None if up is None else _like(x, bias), dbias


def _run_backward(dy: Tensor, x: Tensor, up: Tensor | None, bias: Tensor | None, kind: str, bias_grad: bool) -> Outputs:
    grads, device = _allocate_backward(dy, x, up, bias, kind, bias_grad), describe(x.device)
    backend(device).backward(device, kind, dy, x, up, bias, *grads)
    return grads


def _save(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.kind = inputs[3]


def _gradients(ctx: Any, dy: Tensor) -> Outputs:
    return _backward(dy, *ctx.saved_tensors, ctx.kind, ctx.needs_input_grad[2])


_backward = define_backward("activation", 1, _run_backward, _allocate_backward)
activate = define_forward("activation", 1, _run, _allocate, _save, _gradients)
