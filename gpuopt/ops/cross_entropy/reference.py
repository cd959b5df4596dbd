"""Cross-entropy in plain PyTorch, in float32. Each function takes its launcher's arguments and writes its outputs."""

from typing import NamedTuple

import torch

from gpuopt.runtime.device import Device

Tensor = torch.Tensor


class Loss(NamedTuple):
    """What defines a token's loss."""

    ignore_index: int
    smoothing: float
    softcap: float | None


def score(
    device: Device, loss: Loss, classes: int, logits: Tensor, target: Tensor, scales: Tensor | None, losses: Tensor
) -> None:
    """Write each row's loss. Given `scales`, replace the row with the gradient of its loss times its scale.

    Columns past `classes` are padding, whose gradient is zero. A target that is no class makes NaN of both results.
    """
    values = logits[:, :classes].float()
    if loss.softcap is not None:
        squashed = torch.tanh(values / loss.softcap)
        values = squashed * loss.softcap
    logs, hit = torch.log_softmax(values, 1), torch.arange(classes, device=target.device) == target[:, None]
    counted, poison = target != loss.ignore_index, torch.where(hit.any(1), 0.0, torch.nan)
    found = poison - torch.where(hit, logs, 0.0).sum(1)
    if loss.smoothing:
        found = (1 - loss.smoothing) * found - loss.smoothing * logs.mean(1)
    losses.copy_(torch.where(counted, found, 0.0))
    if scales is not None:
        grad = logs.exp_().sub_(hit.float(), alpha=1 - loss.smoothing).sub_(loss.smoothing / max(classes, 1))
        if loss.softcap is not None:
            grad *= 1 - squashed.square()
        logits[:, :classes] = grad.mul_((scales + poison)[:, None]).masked_fill_(~counted[:, None], 0.0)
        logits[:, classes:] = 0.0


def rescale(device: Device, gain: float, source: Tensor, scale: Tensor, out: Tensor) -> None:
    """Write source times scale, over the gain that it was made with. Zeros stay zeros, even at an infinite scale."""
    out.copy_((source.float() * (scale / gain)).masked_fill_(source == 0, 0.0))
