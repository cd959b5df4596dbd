"""The norms in plain PyTorch, in float32. Each function takes its launcher's arguments, and writes the same outputs.

`stats` holds each row's rstd and then, for a LayerNorm, each row's mean.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gpuopt.runtime.device import Device

Tensor = torch.Tensor


class Norm(NamedTuple):
    """An RMSNorm as `rms_norm` takes it, or if `centered` a LayerNorm. Its result has `dtype`."""

    dtype: torch.dtype
    eps: float
    offset: float
    round_first: bool
    centered: bool = False

    def stats_shape(self, rows: int) -> tuple[int]:
        return (2 * rows if self.centered else rows,)


class Form(NamedTuple):
    """A norm over the last dimension, with its parameters."""

    weight: Tensor | None
    norm: Norm
    bias: Tensor | None = None


def _weighted(values: Tensor, weight: Tensor | None, offset: float) -> Tensor:
    return values if weight is None else values * (weight.float().flatten() + offset)


def _normed(x: Tensor, shape: tuple[int, int], norm: Norm, stats: Tensor) -> Tensor:
    values = x.reshape(shape).float()
    return (values - stats[shape[0] :, None] if norm.centered else values) * stats[: shape[0], None]


def forward(
    device: Device,
    shape: tuple[int, int],
    norm: Norm,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    y: Tensor,
    total: Tensor | None,
    stats: Tensor,
) -> None:
    if residual is not None and total is not None:
        x = total.copy_(x.reshape(total.shape) + residual.reshape(total.shape))
    values = x.reshape(shape).float()
    if norm.centered:
        mean = stats[shape[0] :].copy_(values.mean(1))[:, None]
        mean += (values - mean).mean(1, keepdim=True)  # corrects its rounding, so that a constant row gives zeros
        values = values - mean
    stats[: shape[0]] = torch.rsqrt(values.square().mean(1) + norm.eps)
    normed = _normed(x, shape, norm, stats)
    result = _weighted(normed.to(x.dtype) if norm.round_first else normed, weight, norm.offset)
    y.view(shape).copy_(result if bias is None else result + bias.float().flatten())


def backward(
    device: Device,
    shape: tuple[int, int],
    norm: Norm,
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    dx: Tensor,
    dweight: Tensor | None,
    dbias: Tensor | None,
    more: Sequence[Tensor],
) -> None:
    dy = sum(more, dy).reshape(shape).float()
    normed, dnormed = _normed(x, shape, norm, stats), _weighted(dy, weight, norm.offset)
    grad = dnormed - normed * (dnormed * normed).mean(1, keepdim=True)
    grad = (grad - dnormed.mean(1, keepdim=True) if norm.centered else grad) * stats[: shape[0], None]
    dx.view(shape).copy_(grad if dtotal is None else grad + dtotal.reshape(shape))
    if dweight is not None:
        dweight.view(shape[1]).copy_((dy * (normed.to(x.dtype) if norm.round_first else normed)).sum(0))
    if dbias is not None:
        dbias.view(shape[1]).copy_(dy.sum(0))
