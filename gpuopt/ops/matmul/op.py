"""The matmul op and its backward. a is [..., M, K] and b [..., K, N], with the same leading dimensions or none."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gpuopt.ops.activation import op as activations
from gpuopt.ops.matmul import multiply
from gpuopt.runtime.autograd import Outputs, define_backward, define_forward
from gpuopt.runtime.device import Device, describe
from gpuopt.runtime.memory import as_matrix, empty

Tensor = torch.Tensor


def _beside(a: Tensor, b: Tensor) -> Tensor:
    return a.expand(*b.shape[:-2], -1, -1) if a.dim() < b.dim() else a


def _allocate(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, keep: bool) -> Outputs:
    shape = (*(a.shape[:-2] or b.shape[:-2]), a.shape[-2], b.shape[-1])
    return empty(a, shape, a.dtype), empty(a, shape, a.dtype) if keep else None


def _run(a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, keep: bool) -> Outputs:
    """The result, and the activation's input if that is to be kept."""
    out, linear = outputs = _allocate(a, b, bias, activation, keep)
    multiply(describe(a.device), _beside(a, b), b, out, bias, activation, linear)
    return outputs


def _allocate_backward(dy: Tensor, *arguments: Any) -> Outputs:
    inner, a_dims, b_dims, a_grad, b_grad, bias_grad, b_transposed = arguments[-7:]
    a_shape = (*dy.shape[: a_dims - 2], dy.shape[-2], inner)
    b_shape = (*dy.shape[: b_dims - 2], *((dy.shape[-1], inner) if b_transposed else (inner, dy.shape[-1])))
    shapes = zip((a_shape, b_shape, dy.shape[-1:]), (a_grad, b_grad, bias_grad), strict=True)
    return [empty(dy, shape, dy.dtype) if wanted else None for shape, wanted in shapes]


def _run_backward(
    dy: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    linear: Tensor | None,
    activation: str | None,
    inner: int,
    a_dims: int,
    b_dims: int,
    a_grad: bool,
    b_grad: bool,
    bias_grad: bool,
    b_transposed: bool,
) -> Outputs:
    """The gradients that are asked for. b's is transposed if `b_transposed`."""
    da, db, dbias = grads = _allocate_backward(dy, inner, a_dims, b_dims, a_grad, b_grad, bias_grad, b_transposed)
    device = describe(dy.device)
    dy = _through_epilogue(device, dy, linear, activation, dbias)
    if da is not None and b is not None:
        if a_dims < b_dims:  # the batch joins the dimension that is summed over
            multiply(device, as_matrix(dy.mT).T, as_matrix(b.mT), da)
        else:
            multiply(device, dy, b.mT, da)
    if db is not None and a is not None:
        if b_dims == 2:
            a, dy = as_matrix(a), as_matrix(dy)
        a = _beside(a, dy)
        multiply(device, *((dy.mT, a) if b_transposed else (a.mT, dy)), db)
    return grads


def _through_epilogue(
    device: Device, dy: Tensor, linear: Tensor | None, activation: str | None, dbias: Tensor | None
) -> Tensor:
    """The gradient of the product itself. The same pass writes the bias's."""
    dlinear = None if activation is None else empty(dy, dy.shape, dy.dtype)
    if dlinear is not None or dbias is not None:
        activations.backend(device).backward(device, activation, dy, linear, None, None, dlinear, None, dbias)
    return dy if dlinear is None else dlinear


def _save(ctx: Any, inputs: Sequence[Any], outputs: Outputs) -> None:
    a, b, bias, activation, keep = inputs
    # A graph that was traced with no thought of training has not kept the activation's input.
    ctx.recompute = activation is not None and not keep
    if ctx.recompute:
        ctx.save_for_backward(a, b, bias)
    else:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(a if needs[1] else None, b if needs[0] else None, outputs[1] if keep else None)
    ctx.options = activation, a.shape[-1], a.dim(), b.dim()
    # A gradient laid out as its tensor is, such as that of `weight.T`, is accumulated without a copy.
    ctx.b_transposed = bool(b.stride(-2) == 1 and b.stride(-1) != 1)


def _gradients(ctx: Any, dy: Tensor) -> Outputs:
    a, b, last = ctx.saved_tensors
    linear = product(a, b, last, None, False)[0] if ctx.recompute else last
    da, db, dbias = _backward(dy, a, b, linear, *ctx.options, *ctx.needs_input_grad[:3], ctx.b_transposed)
    return da, db.mT if ctx.b_transposed and ctx.needs_input_grad[1] else db, dbias


_backward = define_backward("matmul", 1, _run_backward, _allocate_backward)
product = define_forward("matmul", 1, _run, _allocate, _save, _gradients)


@register_flop_formula(torch.ops.gpuopt.matmul)
def _forward_flops(a: torch.Size, b: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(a[:-2] or b[:-2]) * math.prod(a[-2:]) * b[-1]


@register_flop_formula(torch.ops.gpuopt.matmul_backward)
def _backward_flops(dy: torch.Size, *arguments: Any, **_: Any) -> int:
    inner, _a_dims, _b_dims, a_grad, b_grad = arguments[-7:-2]
    return 2 * math.prod(dy) * inner * (a_grad + b_grad)
