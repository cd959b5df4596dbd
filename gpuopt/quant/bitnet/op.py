"""The ternary Linear's op and its backward, and the op that only rounds tokens. Gradients pass straight through.

Y  = X' W'^T    int8 codes of both, with the token's scale times gamma in the epilogue
dX = dY W'      W is rounded again, so that no copy of it is saved
dW = dY^T X'    from X's saved codes
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gpuopt.ops.activation.op import sum_columns
from gpuopt.ops.matmul import multiply
from gpuopt.quant.bitnet import backend
from gpuopt.runtime.autograd import Outputs, define_backward, define_forward
from gpuopt.runtime.device import describe
from gpuopt.runtime.memory import as_matrix, empty, round_up

Tensor = torch.Tensor
_PADDING = 32  # rows of codes are a multiple of this long, so that any width is read with aligned loads
_LONGEST_SUM = 2**24  # of products of codes, which int32 is sure to hold


def _allocate(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Outputs:
    tokens, pitch = math.prod(x.shape[:-1]), round_up(x.shape[-1], _PADDING)
    y, codes = empty(x, (*x.shape[:-1], weight.shape[0]), dtype), empty(x, (tokens, pitch), torch.int8)
    return y, codes, empty(x, (tokens, 1), torch.float32), empty(x, (1,), torch.float32)


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Outputs:
    """Y in `dtype`; then X's codes and scales, and gamma."""
    y, codes, scales, gamma = outputs = _allocate(x, weight, bias, dtype)
    device = describe(x.device)
    cast, ternary = backend(device), empty(x, (weight.shape[0], codes.shape[1]), torch.int8)
    cast.cast_tokens(device, as_matrix(x), codes, scales)  # first: the host launches the short ones behind it
    cast.find_gamma(device, weight, gamma)
    cast.cast_weight(device, weight, gamma, ternary)
    if codes.shape[1] > _LONGEST_SUM:
        codes, ternary = codes.bfloat16(), ternary.bfloat16()
    multiply(device, codes, ternary.t(), y, bias, factors=(scales, gamma))
    return outputs


def _allocate_backward(dy: Tensor, *arguments: Any) -> Outputs:
    in_features, *dtypes = arguments[-4:]
    shapes = ((*dy.shape[:-1], in_features), (dy.shape[-1], in_features), (dy.shape[-1],))
    return [None if dtype is None else empty(dy, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _run_backward(
    dy: Tensor,
    codes: Tensor | None,
    scales: Tensor | None,
    weight: Tensor | None,
    gamma: Tensor | None,
    in_features: int,
    x_dtype: torch.dtype | None,
    w_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> Outputs:
    """The gradients that are given a dtype. Both products run in that of dY."""
    dx, dw, dbias = grads = _allocate_backward(dy, in_features, x_dtype, w_dtype, bias_dtype)
    device, dy = describe(dy.device), as_matrix(dy)
    if dx is not None and weight is not None:
        ternary = empty(dy, weight.shape, dy.dtype)
        backend(device).cast_weight(device, weight, gamma, ternary)
        multiply(device, dy, ternary, dx, factors=(None, gamma))
        del ternary  # lowers the peak
    if dw is not None and codes is not None and scales is not None:
        rounded = empty(dy, (dy.shape[0], in_features), dy.dtype)
        # A saved-tensor hook may hand these back with other strides.
        backend(device).decode_tokens(device, codes.contiguous(), scales.contiguous(), rounded)
        multiply(device, dy.t(), rounded, dw)
    if dbias is not None:
        sum_columns(device, dy, dbias)
    return grads


def _save(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    needs, weight, (_, codes, scales, gamma) = ctx.needs_input_grad, inputs[1], outputs
    for_dw, for_dx = (codes, scales) if needs[1] else (None, None), (weight, gamma) if needs[0] else (None, None)
    ctx.save_for_backward(*for_dw, *for_dx)
    dtypes = [tensor.dtype if needed else None for tensor, needed in zip(inputs[:3], needs, strict=False)]
    ctx.options = weight.shape[1], *dtypes


def _gradients(ctx: Any, dy: Tensor) -> Outputs:
    return _backward(dy, *ctx.saved_tensors, *ctx.options)


_backward = define_backward("bit_linear", 1, _run_backward, _allocate_backward)
linear = define_forward("bit_linear", 1, _run, _allocate, _save, _gradients)


@register_flop_formula(torch.ops.gpuopt.bit_linear)
def _forward_flops(x: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x) * weight[0]


@register_flop_formula(torch.ops.gpuopt.bit_linear_backward)
def _backward_flops(dy: torch.Size, *arguments: Any, **_: Any) -> int:
    return 2 * math.prod(dy) * arguments[-4] * sum(dtype is not None for dtype in arguments[-3:-1])


def _allocate_rounded(x: Tensor) -> Outputs:
    return (empty(x, x.shape, x.dtype),)


def _run_rounding(x: Tensor) -> Outputs:
    outputs, device = _allocate_rounded(x), describe(x.device)
    backend(device).cast_tokens(device, as_matrix(x), *outputs, None)
    return outputs


rounding = define_forward("round_tokens", 1, _run_rounding, _allocate_rounded, lambda *_: None, lambda _, dy: (dy,))
