"""The attention op and its backward, on [batch, head, token, width] tensors of one dtype.

k and v have the same heads, whose number divides q's. `scale` is positive, or None for 1 / sqrt(width). The
logsumexp is divided by it, which puts it in the units of the unscaled scores.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gpuopt.runtime.autograd import Outputs, define_backward, define_forward
from gpuopt.runtime.device import backend_of, describe
from gpuopt.runtime.memory import empty

Tensor = torch.Tensor
backend = backend_of(__package__)


def _like(x: Tensor, width: int) -> Tensor:
    """Where x is a transposed [batch, token, head, width], so is the result, and transposing it back makes no copy."""
    batches, heads, tokens, _ = x.shape
    if 0 < x.stride(1) < x.stride(2):
        strides = (tokens * heads * width, width, heads * width, 1)
        return x.new_empty_strided((batches, heads, tokens, width), strides)
    return empty(x, (batches, heads, tokens, width), x.dtype)


def _allocate(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Outputs:
    return _like(q, v.shape[3]), empty(q, q.shape[:3], torch.float32)


def _allocate_backward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Outputs:
    return [_like(x, x.shape[3]) for x in (q, k, v)]


def _fill(outputs: Outputs, name: str, inputs: Sequence[Tensor], causal: bool, scale: float | None) -> Outputs:
    q, k = inputs[:2]
    if q.numel() == 0 or k.numel() == 0:
        return tuple(output.zero_() for output in outputs)
    device = describe(q.device)
    run = getattr(backend(device), name)
    run(device, causal, q.shape[3] ** -0.5 if scale is None else scale, inputs, outputs)
    return outputs


def _run(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> Outputs:
    return _fill(_allocate(q, k, v), "forward", (q, k, v), causal, scale)


def _run_backward(
    q: Tensor, k: Tensor, v: Tensor, dy: Tensor, out: Tensor, logsumexp: Tensor, causal: bool, scale: float | None
) -> Outputs:
    return _fill(_allocate_backward(q, k, v), "backward", (q, k, v, dy, out, logsumexp), causal, scale)


def _save(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    ctx.save_for_backward(*inputs[:3], *outputs)
    ctx.options = inputs[3:]


def _gradients(ctx: Any, dy: Tensor) -> Outputs:
    q, k, v, out, logsumexp = ctx.saved_tensors
    return _backward(q, k, v, dy, out, logsumexp, *ctx.options)


_backward = define_backward("attention", 1, _run_backward, _allocate_backward)
attend = define_forward("attention", 1, _run, _allocate, _save, _gradients)


# Counted as PyTorch counts its own fused attention: with no saving for causality, and five products in backward.
@register_flop_formula(torch.ops.gpuopt.attention)
def _forward_flops(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * q[0] * q[1] * q[2] * k[2] * (k[3] + v[3])


@register_flop_formula(torch.ops.gpuopt.attention_backward)
def _backward_flops(q: torch.Size, k: torch.Size, v: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * q[0] * q[1] * q[2] * k[2] * (3 * k[3] + 2 * v[3])
