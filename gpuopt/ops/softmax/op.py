"""The softmax op and its backward. `dim` is not negative, and `dtype` is that of the tensor returned."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.runtime.autograd import Outputs, define_backward, define_forward
from gpuopt.runtime.device import backend_of, describe
from gpuopt.runtime.memory import empty

Tensor = torch.Tensor
backend = backend_of(__package__)


def _allocate(x: Tensor, *arguments: Any) -> Outputs:
    return (empty(x, x.shape, arguments[-1]),)


def _run(x: Tensor, dim: int, dtype: torch.dtype) -> Outputs:
    outputs, device = _allocate(x, dtype), describe(x.device)
    backend(device).forward(device, dim, x, *outputs)
    return outputs


def _run_backward(dy: Tensor, y: Tensor, dim: int, dtype: torch.dtype) -> Outputs:
    grads, device = _allocate(dy, dtype), describe(dy.device)
    backend(device).backward(device, dim, dy, y, *grads)
    return grads


def _save(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    ctx.save_for_backward(*outputs)
    ctx.options = inputs[1], inputs[0].dtype


def _gradients(ctx: Any, dy: Tensor) -> Outputs:
    return _backward(dy, *ctx.saved_tensors, *ctx.options)


_backward = define_backward("softmax", 1, _run_backward, _allocate)
normalize = define_forward("softmax", 1, _run, _allocate, _save, _gradients)
