"""Rotary embedding in plain PyTorch, in float32. Each function takes its launcher's arguments.

Without a weight there is no norm, and its options mean nothing.
"""

import torch

from gpuopt.ops.norm import reference as norms
from gpuopt.ops.norm.reference import Norm
from gpuopt.runtime.device import Device

Tensor = torch.Tensor


def _turned(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _normalized(device: Device, norm: Norm, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    shape = x.shape[:-1].numel(), x.shape[-1]
    y, rstd = x.new_empty(x.shape, dtype=norm.dtype), x.new_empty(shape[0], dtype=torch.float32)
    norms.forward(device, shape, norm, x, None, weight, None, y, None, rstd)
    return y, rstd


def forward(
    device: Device, norm: Norm, swapped: bool, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, y: Tensor
) -> None:
    values = (x if weight is None else _normalized(device, norm, x, weight)[0]).float()
    y.copy_(values * cos + _turned(values) * sin)


def backward(
    device: Device,
    norm: Norm,
    swapped: bool,
    dy: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    dx: Tensor,
    dweight: Tensor | None,
) -> None:
    grad = dy.float() * cos - _turned(dy.float() * sin)
    if x is None or weight is None:
        dx.copy_(grad)
        return
    rstd = _normalized(device, norm, x, weight)[1]
    dense = dx.new_empty(dx.shape)
    norms.backward(device, (len(rstd), x.shape[-1]), norm, grad, None, x, weight, rstd, dense, dweight, None, ())
    dx.copy_(dense)
