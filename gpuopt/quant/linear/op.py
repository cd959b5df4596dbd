"""The Linear's autograd node, reached two ways: as a registered op, and directly for plain eager calls.

Both run the same products and the same backward. The direct way spares the dispatcher's host time.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gpuopt.quant.cast import draw_seed
from gpuopt.quant.linear import products
from gpuopt.quant.linear.encodings import choose_encodings
from gpuopt.quant.linear.products import Saved
from gpuopt.quant.operand import Operand, allocate, parts_of
from gpuopt.quant.recipe import Recipe, from_text, to_text
from gpuopt.runtime.autograd import placeholders
from gpuopt.runtime.device import describe
from gpuopt.runtime.library import bare_apply, define_op, is_plain_eager, is_training, refuse_unusual_backward
from gpuopt.runtime.memory import as_matrix

Tensor = torch.Tensor


def _flatten(y: Tensor, *copies: Operand | None) -> tuple[Tensor, ...]:
    return y, *placeholders(y, parts_of(copies))


def _run_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    dtype: torch.dtype,
    copy_x: bool,
    copy_weight: bool,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`seed` is for backward, which rounds dY by it."""
    outputs = products.forward(x, weight, bias, from_text(recipe), dtype, copy_x, copy_weight)
    return _flatten(*outputs)  # type: ignore[return-value]


def _fake_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    recipe: str,
    dtype: torch.dtype,
    copy_x: bool,
    copy_weight: bool,
    *_: Any,
) -> tuple[Tensor, ...]:
    encodings = choose_encodings(describe(x.device), from_text(recipe))
    sources = ((as_matrix(x), encodings.x_columns.stored, copy_x), (weight, encodings.w_columns.stored, copy_weight))
    copies = [allocate(matrix, saved, columns=True) if saved and wanted else None for matrix, saved, wanted in sources]
    return _flatten(x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype), *copies)


def _run_backward(
    dy: Tensor,
    x_data: Tensor | None,
    x_scale: Tensor | None,
    w_data: Tensor | None,
    w_scale: Tensor | None,
    recipe: str,
    in_features: int,
    x_dtype: torch.dtype | None,
    w_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    seed: Tensor | None = None,
) -> list[Tensor]:
    x, weight, dtypes = Saved(x_data, x_scale), Saved(w_data, w_scale), (x_dtype, w_dtype, bias_dtype)
    grads = products.backward(dy, x, weight, from_text(recipe), in_features, dtypes, seed)
    return [grad for grad in grads if grad is not None]


def _fake_backward(dy: Tensor, *arguments: Any) -> list[Tensor]:
    in_features, *dtypes = arguments[5:9]
    shapes = ((*dy.shape[:-1], in_features), (dy.shape[-1], in_features), (dy.shape[-1],))
    return [dy.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True) if dtype is not None]


forward_op = define_op("mx_linear", 1, _run_forward, _fake_forward)
backward_op = define_op("mx_linear_backward", 1, _run_backward, _fake_backward)


@register_flop_formula(forward_op.overloadpacket)
def _forward_flops(x: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x) * weight[0]


@register_flop_formula(backward_op.overloadpacket)
def _backward_flops(dy: torch.Size, *arguments: Any, **_: Any) -> int:
    in_features, x_dtype, w_dtype, _ = arguments[5:9]
    return 2 * math.prod(dy) * in_features * ((x_dtype is not None) + (w_dtype is not None))


def _save(
    ctx: Any,
    inputs: Sequence[Any],
    recipe: Recipe,
    x_copy: Sequence[Any] | None,
    w_copy: Sequence[Any] | None,
    seed: Tensor | None,
) -> None:
    """Keep what backward needs of X and of W: its column copy if one was made, or else the tensor itself."""
    x, weight, _ = inputs
    needs = ctx.needs_input_grad
    x_parts = x_copy[:2] if x_copy else (x if needs[1] else None, None)
    w_parts = w_copy[:2] if w_copy else (weight if needs[0] else None, None)
    ctx.save_for_backward(*x_parts, *w_parts, seed)
    ctx.recipe, ctx.in_features = recipe, weight.shape[1]
    ctx.dtypes = [tensor.dtype if needed else None for tensor, needed in zip(inputs, needs, strict=False)]


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *tensors, recipe, _, copy_x, copy_weight, seed = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or each copy would be handed a full-size gradient of zeros
    _save(ctx, tensors, from_text(recipe), output[1:3] if copy_x else None, output[3:] if copy_weight else None, seed)


def _backward(ctx: Any, dy: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    unused = (None,) * (len(ctx.needs_input_grad) - 3)
    if dy is None:
        return None, None, None, *unused
    refuse_unusual_backward("mx_linear", dy)
    *saved, seed = ctx.saved_tensors
    if is_plain_eager(dy, *saved, seed):
        x, weight = Saved(*saved[:2]), Saved(*saved[2:])
        grads = products.backward(dy, x, weight, ctx.recipe, ctx.in_features, ctx.dtypes, seed)
    else:
        made = iter(backward_op(dy, *saved, to_text(ctx.recipe), ctx.in_features, *ctx.dtypes, seed))
        grads = tuple(None if dtype is None else next(made) for dtype in ctx.dtypes)  # type: ignore[assignment]
    return *grads, *unused


torch.library.register_autograd(forward_op, _backward, setup_context=_setup_context)


class MXLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, *rest: Any) -> Tensor:
        *options, seed = rest
        y, x_copy, w_copy = products.forward(x, weight, bias, recipe, *options)
        _save(ctx, (x, weight, bias), recipe, x_copy, w_copy, seed)
        return y

    backward = staticmethod(_backward)


_apply = bare_apply(MXLinearFunction)


def seed_for(x: Tensor) -> Tensor | None:
    """Drawn under no_grad too, or a reentrant checkpoint's two passes would give a later dropout different masks."""
    return draw_seed(x.device) if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled() else None


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe, dtype: torch.dtype, requantize: bool
) -> Tensor:
    """Y in `dtype`, from checked arguments, making only the column copies that some gradient will read."""
    training = is_training()
    copy_x = training and weight.requires_grad and recipe.weight_grad is not None
    copy_weight = training and x.requires_grad and recipe.input_grad is not None and not requantize
    seed = seed_for(x) if recipe.stochastic_rounding else None
    if not is_plain_eager(x, weight, bias):
        return forward_op(x, weight, bias, to_text(recipe), dtype, copy_x, copy_weight, seed)[0]
    if not training:
        return products.forward(x, weight, bias, recipe, dtype, False, False)[0]
    return _apply(x, weight, bias, recipe, dtype, copy_x, copy_weight, seed)
