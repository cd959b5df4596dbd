"""RMSNorm in plain PyTorch, in float32. Each function takes its launcher's arguments, and writes the same outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gpuopt.runtime.device import Device

Tensor = torch.Tensor


class Norm(NamedTuple):
    """An RMSNorm over the last dimension, as `rms_norm` takes it. Its result has `dtype`."""

    dtype: torch.dtype
    eps: float
    offset: float
    round_first: bool


def _weighted(values: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    return values if weight is None else values * (weight.float().flatten() + offset)


def forward(
    device: Device,
    shape: tuple[int, int],
    eps: float,
    offset: float,
    round_first: bool,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    y: Tensor,
    total: Tensor | None,
    rstd: Tensor,
) -> None:
    if residual is not None and total is not None:
        x = total.copy_(x + residual)
    values = x.reshape(shape).float()
    rstd.copy_(torch.rsqrt(values.square().mean(1) + eps))
    normed = values * rstd[:, None]
    y.view(shape).copy_(_weighted(normed.to(x.dtype) if round_first else normed, weight, offset))


def backward(
    device: Device,
    shape: tuple[int, int],
    offset: float,
    round_first: bool,
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    dx: Tensor,
    dweight: Tensor | None,
    more: Sequence[Tensor],
) -> None:
    dy, rstd = sum(more, dy).reshape(shape).float(), rstd[:, None]
    normed, dnormed = x.reshape(shape) * rstd, _weighted(dy, weight, offset)
    grad = (dnormed - normed * (dnormed * normed).mean(1, keepdim=True)) * rstd
    dx.view(shape).copy_(grad if dtotal is None else grad + dtotal.reshape(shape))
    if dweight is not None:
        dweight.view(shape[1]).copy_((dy * (normed.to(x.dtype) if round_first else normed)).sum(0))
