"""Attention in plain PyTorch, in float32. Each function takes its launcher's arguments, and writes the same outputs.

It goes through the queries a block at a time, so its memory too is linear in length.
"""

from collections.abc import Iterator, Sequence

import torch

from gpuopt.runtime.device import Device

Tensor = torch.Tensor
_BLOCK = 128


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a, b, out=a.new_empty((*a.shape[:-1], b.shape[-1])))  # autocast leaves a call with `out` alone


def _dense(x: Tensor) -> Tensor:
    return x.detach().float().contiguous()


def _grouped(x: Tensor, k: Tensor, rows: slice) -> Tensor:
    """These rows of each head of x, with the heads that share a head of k one after another."""
    return _dense(x[:, :, rows]).unflatten(1, (k.shape[1], -1)).flatten(2, 3)


def _write(x: Tensor, rows: slice, grouped: Tensor) -> None:
    x[:, :, rows] = grouped.view(x[:, :, rows].shape)


def _blocks(q: Tensor, k: Tensor, causal: bool) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each block's rows, the keys that it sees, and its unscaled scores."""
    for first in range(0, q.shape[2], _BLOCK):
        last = min(first + _BLOCK, q.shape[2])
        rows, seen = slice(first, last), slice(last if causal else None)
        scores = _product(_grouped(q, k, rows), k[:, :, seen].mT)
        if causal:
            ahead = scores.new_ones(last - first, scores.shape[3], dtype=torch.bool).triu(first + 1)
            scores.unflatten(2, (-1, last - first)).masked_fill_(ahead, -torch.inf)
        yield rows, seen, scores


def forward(device: Device, causal: bool, scale: float, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    q, (k, v), (out, logsumexp) = inputs[0], map(_dense, inputs[1:]), outputs
    for rows, seen, scores in _blocks(q, k, causal):
        row_max = scores.amax(3, keepdim=True)
        weights = scores.sub_(row_max).mul_(scale).exp_()
        total = weights.sum(3, keepdim=True)
        _write(out, rows, _product(weights, v[:, :, seen]) / total)
        _write(logsumexp, rows, row_max + total.log() / scale)


def backward(device: Device, causal: bool, scale: float, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    q, (k, v), (dy, _, logsumexp) = inputs[0], map(_dense, inputs[1:3]), inputs[3:]
    dk, dv = torch.zeros_like(k), torch.zeros_like(v)
    for rows, seen, scores in _blocks(q, k, causal):
        grad, weights = _grouped(dy, k, rows), scores.sub_(_grouped(logsumexp, k, rows)[..., None]).mul_(scale).exp_()
        weight_grads = _product(grad, v[:, :, seen].mT)
        # The logsumexp is rounded, so the weights do not add up to exactly 1.
        mean = (weights * weight_grads).sum(3, keepdim=True) / weights.sum(3, keepdim=True)
        score_grads = weights * (weight_grads - mean) * scale
        _write(grads[0], rows, _product(score_grads, k[:, :, seen]))
        dk[:, :, seen] += _product(score_grads.mT, _grouped(q, k, rows))
        dv[:, :, seen] += _product(weights.mT, grad)
    grads[1].copy_(dk)
    grads[2].copy_(dv)
