"""The op, and its two backwards. x is [tokens, features], and the result is each token's loss or their sum.

A sum's gradients are known up to one factor, so the forward makes them while it has the logits and the backward only
rescales them. Otherwise the backward makes the logits again.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gpuopt.ops.cross_entropy.reference import Loss
from gpuopt.ops.cross_entropy.sweep import Backward, backend, sweep
from gpuopt.runtime.autograd import Function, Outputs, define_backward, define_forward
from gpuopt.runtime.device import describe
from gpuopt.runtime.memory import empty

Tensor = torch.Tensor


def _gain(dtype: torch.dtype) -> float:
    """What the logits' gradient, which is at most 1, is multiplied by until a gradient scaler's factor is known."""
    return 2.0**15 if dtype == torch.float16 else 1.0


def _held(dtype: torch.dtype) -> torch.dtype:
    """What holds a gradient times the gain."""
    return dtype if _gain(dtype) == 1 else torch.float32


def _allocate(kind: type[Backward], x: Tensor, weight: Tensor, *arguments: Any) -> Outputs:
    summed, *wanted = arguments[-4:]
    kind.describe(x.device)  # so that any first-use check runs while a graph is traced, and not inside it
    return empty(x, () if summed else x.shape[:1], torch.float32), *kind.allocate(x, weight, _held(x.dtype), wanted)


def _run(
    kind: type[Backward],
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
    losses, wanted = empty(x, x.shape[:1], torch.float32), (x_grad, weight_grad, bias_grad)
    scales = torch.full_like(losses, _gain(x.dtype)) if any(wanted) else None
    loss = Loss(ignore_index, smoothing, softcap)
    grads = sweep(kind, (x, weight, bias, target), loss, chunk_size, losses, scales, _held(x.dtype), wanted)
    return losses.sum() if summed else losses, *grads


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
    kind: type[Backward],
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
    losses, wanted = empty(x, x.shape[:1], torch.float32), (x_grad, weight_grad, bias_grad)
    loss, scales = Loss(ignore_index, smoothing, softcap), dy.expand(len(x)).contiguous()
    totals = sweep(kind, (x, weight, bias, target), loss, chunk_size, losses, scales, x.dtype, wanted)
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


def _forward_flops(x: torch.Size, weight: torch.Size, *arguments: Any, **_: Any) -> int:
    return 2 * x[0] * x[1] * weight[0] * (1 + sum(arguments[-3:-1]))


def _backward_flops(dy: torch.Size, *arguments: Any, **_: Any) -> int:
    return _forward_flops(*arguments)


def define_head(name: str, kind: type[Backward]) -> Function:
    """Register the op whose gradients this `kind` of backward makes."""
    recomputed = define_backward(name, 1, partial(_run_recomputed, kind), _allocate_recomputed)

    def gradients(ctx: Any, dy: Tensor) -> Outputs:
        return (recomputed if ctx.recompute else _rescaled)(dy, *ctx.saved_tensors, *ctx.options)

    call = define_forward(name, 1, partial(_run, kind), partial(_allocate, kind), _save, gradients)
    register_flop_formula(getattr(torch.ops.gpuopt, name))(_forward_flops)
    register_flop_formula(getattr(torch.ops.gpuopt, f"{name}_backward"))(_backward_flops)
    return call


_rescaled = define_backward("linear_cross_entropy_sum", 1, _run_rescaled, _allocate_rescaled)
head_loss = define_head("linear_cross_entropy", Backward)
