"""The op, and its two backwards. x is [tokens, features], and the result is each token's loss or their sum.

A sum's gradients are known up to one factor, so the forward makes them while it has the logits and the backward only
rescales them. Otherwise the backward makes the logits again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gpuopt.ops.cross_entropy.reference import Loss
from gpuopt.ops.cross_entropy.sweep import Gradients, backend, padded, sweep
from gpuopt.runtime.autograd import Outputs, define_backward, define_forward
from gpuopt.runtime.device import describe
from gpuopt.runtime.memory import empty

Tensor = torch.Tensor


def _gain(dtype: torch.dtype) -> float:
    """What the logits' gradient, which is at most 1, is multiplied by until a gradient scaler's factor is known."""
    return 2.0**15 if dtype == torch.float16 else 1.0


def _accumulators(x: Tensor, weight: Tensor, x_dtype: torch.dtype, wanted: Sequence[bool]) -> Gradients:
    classes = padded(weight.shape[0])
    return Gradients(
        empty(x, x.shape, x_dtype) if wanted[0] else None,
        empty(x, (classes, x.shape[1]), torch.float32) if wanted[1] else None,
        empty(x, (classes,), torch.float32) if wanted[2] else None,
    )


def _allocate(x: Tensor, weight: Tensor, *arguments: Any) -> Outputs:
    summed, *wanted = arguments[-4:]
    grads = _accumulators(x, weight, x.dtype if _gain(x.dtype) == 1 else torch.float32, wanted)
    return empty(x, () if summed else x.shape[:1], torch.float32), *grads


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    chunk_size: int | None,
    summed: bool,
    x_grad: bool,
    weight_grad: bool,
    bias_grad: bool,
) -> Outputs:
    """The result, then those gradients of the sum that are asked for, times the gain."""
    result, *grads = outputs = _allocate(x, weight, summed, x_grad, weight_grad, bias_grad)
    losses = empty(x, x.shape[:1], torch.float32) if summed else result
    scales = torch.full_like(losses, _gain(x.dtype)) if x_grad or weight_grad or bias_grad else None
    loss = Loss(ignore_index, smoothing, softcap)
    sweep((x, weight, bias, target), loss, chunk_size, losses, scales, Gradients(*grads))
    if summed:
        torch.sum(losses, 0, out=result)
    return outputs


def _allocate_rescaled(
    dy: Tensor, dx: Tensor | None, dweight: Tensor | None, dbias: Tensor | None, classes: int, dtype: torch.dtype
) -> Outputs:
    return (
        None if dx is None else empty(dy, dx.shape, dtype),
        *(None if grad is None else empty(dy, (classes, *grad.shape[1:]), dtype) for grad in (dweight, dbias)),
    )


def _run_rescaled(
    dy: Tensor, dx: Tensor | None, dweight: Tensor | None, dbias: Tensor | None, classes: int, dtype: torch.dtype
) -> Outputs:
    grads, device = _allocate_rescaled(dy, dx, dweight, dbias, classes, dtype), describe(dy.device)
    for source, out in zip((dx, dweight, dbias), grads, strict=True):
        if source is not None:
            backend(device).rescale(device, _gain(dtype), source[: len(out)], dy, out)
    return grads


def _allocate_recomputed(dy: Tensor, x: Tensor, weight: Tensor, *arguments: Any) -> Outputs:
    shapes = zip((x.shape, weight.shape, weight.shape[:1]), arguments[-3:], strict=True)
    return [empty(x, shape, x.dtype) if wanted else None for shape, wanted in shapes]


def _run_recomputed(
    dy: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    chunk_size: int | None,
    x_grad: bool,
    weight_grad: bool,
    bias_grad: bool,
) -> Outputs:
    totals = _accumulators(x, weight, x.dtype, (x_grad, weight_grad, bias_grad))
    loss, scales = Loss(ignore_index, smoothing, softcap), dy.expand(len(x)).contiguous()
    sweep((x, weight, bias, target), loss, chunk_size, empty(x, x.shape[:1], torch.float32), scales, totals)
    # Allocated only now that the logits are gone.
    grads = _allocate_recomputed(dy, x, weight, False, weight_grad, bias_grad)[1:]
    pairs = zip(grads, totals[1:], strict=True)
    return totals.x, *(None if total is None else grad.copy_(total[: len(grad)]) for grad, total in pairs)


def _save(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    summed, *made = inputs[-4:]
    needs = ctx.needs_input_grad[:3]
    # A graph that was traced with no thought of training has not made the gradients.
    ctx.recompute = not summed or any(need and not has for need, has in zip(needs, made, strict=True))
    if ctx.recompute:
        ctx.save_for_backward(*inputs[:4])
        ctx.options = (*inputs[4:8], *needs)
    else:
        ctx.save_for_backward(*(grad if need else None for grad, need in zip(outputs[1:], needs, strict=True)))
        ctx.options = inputs[1].shape[0], inputs[0].dtype


def _gradients(ctx: Any, dy: Tensor) -> Outputs:
    return (_recomputed if ctx.recompute else _rescaled)(dy, *ctx.saved_tensors, *ctx.options)


_rescaled = define_backward("linear_cross_entropy_sum", 1, _run_rescaled, _allocate_rescaled)
_recomputed = define_backward("linear_cross_entropy", 1, _run_recomputed, _allocate_recomputed)
head_loss = define_forward("linear_cross_entropy", 1, _run, _allocate, _save, _gradients)


@register_flop_formula(torch.ops.gpuopt.linear_cross_entropy)
def _forward_flops(x: torch.Size, weight: torch.Size, *arguments: Any, **_: Any) -> int:
    return 2 * x[0] * x[1] * weight[0] * (1 + sum(arguments[-3:-1]))


@register_flop_formula(torch.ops.gpuopt.linear_cross_entropy_backward)
def _backward_flops(dy: torch.Size, *arguments: Any, **_: Any) -> int:
    return _forward_flops(*arguments)
