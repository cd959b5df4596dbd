"""The fused autograd node, reached two ways: as a registered op, and directly for plain eager calls.

Autograd follows only lists that hold no None, so in the op's lists an empty uint8 tensor stands for one.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gpuopt.quant.fused import passes
from gpuopt.quant.fused.passes import Kept, Made
from gpuopt.quant.fused.plan import Layer, Norm, Plan
from gpuopt.quant.linear.encodings import choose_encodings
from gpuopt.quant.linear.products import Saved
from gpuopt.quant.operand import allocate, parts_of
from gpuopt.quant.recipe import from_text, to_text
from gpuopt.runtime.autograd import Outputs, placeholders
from gpuopt.runtime.device import describe
from gpuopt.runtime.library import bare_apply, define_op, is_plain_eager, is_training, refuse_unusual_backward
from gpuopt.runtime.memory import as_matrix

Tensor = torch.Tensor
Grads = Sequence[Tensor | None]


def _spell(plan: Plan) -> tuple[Any, ...]:
    """The plan as an op's last arguments."""
    return to_text(plan.recipe), plan.dtype, plan.activation, *(plan.norm or (None, 0.0, 0.0, False))


def _read(recipe: str, dtype: torch.dtype, activation: str | None, *norm: Any) -> Plan:
    return Plan(from_text(recipe), dtype, None if norm[0] is None else Norm(*norm), activation)


def _layers(weights: Outputs, biases: Outputs, seeds: Outputs, reused: Outputs) -> list[Layer]:
    layers = []
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        seed, copies = seeds[i] if seeds else None, tuple(reused[4 * i : 4 * i + 4])
        layers.append(Layer(weight, bias if bias.is_floating_point() else None, seed, copies))
    return layers


def _run_forward(
    x: Tensor,
    norm_weight: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    seeds: Sequence[Tensor],
    reused: Sequence[Tensor],
    copied: Sequence[bool],
    recipe: str,
    dtype: torch.dtype,
    activation: str | None,
    norm_dtype: torch.dtype | None,
    eps: float,
    offset: float,
    round_first: bool,
) -> list[Tensor]:
    plan = _read(recipe, dtype, activation, norm_dtype, eps, offset, round_first)
    outputs, made = passes.forward(x, norm_weight, _layers(weights, biases, seeds, reused), plan, copied)
    return placeholders(x, [*outputs, *made[:3], *made.copies])


def _fake_forward(x: Tensor, _: Tensor | None, weights: Sequence[Tensor], *arguments: Any) -> list[Tensor]:
    copied, plan, matrix = arguments[3], _read(*arguments[4:]), as_matrix(x)
    encodings = choose_encodings(describe(x.device), plan.recipe)
    last, inner = (weights, []) if plan.activation is None else (weights[-1:], weights[:-1])
    outputs = [x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=plan.dtype) for weight in last]
    rstd = None if plan.norm is None else x.new_empty(matrix.shape[0], dtype=torch.float32)
    hidden = [x.new_empty((matrix.shape[0], weight.shape[0]), dtype=plan.dtype) for weight in inner]
    sources = [(matrix, encodings.x_columns.stored), *((weight, encodings.w_columns.stored) for weight in weights)]
    copies = [
        allocate(source, stored, columns=True) if stored and wanted else None
        for (source, stored), wanted in zip(sources, copied, strict=True)
    ]
    return placeholders(x, [*outputs, rstd, *[*hidden, None, None][:2], *parts_of(copies)])


def _gradients(dys: Grads, saved: Grads, plan: Plan, in_features: int, dtypes: Sequence[torch.dtype | None]) -> Grads:
    """`saved` is as `_save` lays it out."""
    weights = [Saved(data, scale) for data, scale in zip(saved[6::3], saved[7::3], strict=True)]
    return passes.backward(dys, Kept(*saved[:6]), weights, saved[8::3], plan, in_features, dtypes)


def _read_dtypes(names: str) -> list[torch.dtype | None]:
    return [getattr(torch, name, None) for name in names.replace("torch.", "").split()]


def _run_backward(
    dys: Sequence[Tensor | None],
    saved: Sequence[Tensor | None],
    features: Sequence[int],
    dtypes: str,
    recipe: str,
    dtype: torch.dtype,
    activation: str | None,
    norm_dtype: torch.dtype | None,
    eps: float,
    offset: float,
    round_first: bool,
) -> list[Tensor]:
    """`features` are the weights' sizes, one pair after another."""
    plan = _read(recipe, dtype, activation, norm_dtype, eps, offset, round_first)
    return [grad for grad in _gradients(dys, saved, plan, features[1], _read_dtypes(dtypes)) if grad is not None]


def _fake_backward(dys: Grads, _: Grads, features: Sequence[int], dtypes: str, *__: Any) -> list[Tensor]:
    dy, weights = next(grad for grad in dys if grad is not None), list(zip(features[::2], features[1::2], strict=True))
    shapes = [(*dy.shape[:-1], features[1]), (features[1],), *weights, *(shape[:1] for shape in weights)]
    return [
        dy.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, _read_dtypes(dtypes), strict=True) if dtype
    ]


forward_op = define_op("mx_fused", 1, _run_forward, _fake_forward)
backward_op = define_op("mx_fused_backward", 1, _run_backward, _fake_backward)


@register_flop_formula(forward_op.overloadpacket)
def _forward_flops(x: torch.Size, _: Any, weights: Sequence[torch.Size], *__: Any, **___: Any) -> int:
    return 2 * math.prod(x[:-1]) * sum(map(math.prod, weights))


@register_flop_formula(backward_op.overloadpacket)
def _backward_flops(
    dys: Sequence[torch.Size | None], saved: Any, features: Sequence[int], dtypes: str, *_: Any, **__: Any
) -> int:
    """A layer's dX is computed wherever its W was kept."""
    wanted, tokens = _read_dtypes(dtypes)[2:], math.prod(next(dy for dy in dys if dy is not None)[:-1])
    sizes = [rows * columns for rows, columns in zip(features[::2], features[1::2], strict=True)]
    return 2 * tokens * sum(size * (bool(wanted[i]) + (saved[6 + 3 * i] is not None)) for i, size in enumerate(sizes))


def _passes_on(x: Tensor, norm_weight: Tensor | None, layers: Sequence[Layer], plan: Plan) -> list[bool]:
    """Whether each layer's input needs a gradient."""
    readers = plan.readers(len(layers))
    first = x.requires_grad or (norm_weight is not None and norm_weight.requires_grad)
    trained = [part is not None and part.requires_grad for layer in layers[:readers] for part in layer[:2]]
    return [first] * readers + [first or any(trained)] * (len(layers) - readers)


def _trains_reader(layers: Sequence[Layer], plan: Plan) -> bool:
    return any([layer.weight.requires_grad for layer in layers[: plan.readers(len(layers))]])


def _save(
    ctx: Any, x: Tensor, norm_weight: Tensor | None, layers: Sequence[Layer], plan: Plan, copied: Outputs, made: Made
) -> None:
    """What is saved is the six fields of a `Kept`, and then for each layer the two of a `Saved` and its seed."""
    ctx.set_materialize_grads(False)
    saved: list[Tensor | None]
    if copied[0]:
        saved = [*made.copies[:2]]
    else:
        saved = [x if plan.norm is not None or _trains_reader(layers, plan) else None, None]
    saved += [norm_weight, None if plan.norm is None else made.rstd]
    saved += [None, None] if plan.activation is None else [made.gate, made.up if len(layers) == 3 else None]
    for i, (layer, needed) in enumerate(zip(layers, _passes_on(x, norm_weight, layers, plan), strict=True), 1):
        source = made.copies[2 * i : 2 * i + 2] if copied[i] else layer.reused[2:] or (layer.weight, None)
        saved += [*(source if needed else (None, None)), layer.seed]
    ctx.save_for_backward(*saved)
    leaves = [x, norm_weight, *(layer.weight for layer in layers), *(layer.bias for layer in layers)]
    ctx.dtypes = [leaf.dtype if leaf is not None and leaf.requires_grad else None for leaf in leaves]
    ctx.plan, ctx.features = plan, [size for layer in layers for size in layer.weight.shape]


def _backward(ctx: Any, dys: Grads) -> Grads:
    """The gradients of x, the norm's weight, each W and each bias."""
    dtypes, count, given = list(ctx.dtypes), len(ctx.features) // 2, [dy for dy in dys if dy is not None]
    if not given:
        return [None] * len(dtypes)
    for dy in given:
        refuse_unusual_backward("A fused MXLinear", dy)
    for index, grad in enumerate(dys):
        if grad is None:
            dtypes[2 + index] = dtypes[2 + count + index] = None
    saved = ctx.saved_tensors
    if is_plain_eager(*given, *saved):
        return _gradients(dys, saved, ctx.plan, ctx.features[1], dtypes)
    made = iter(backward_op(dys, saved, ctx.features, " ".join(map(str, dtypes)), *_spell(ctx.plan)))
    return [None if dtype is None else next(made) for dtype in dtypes]


def _results(layers: int, plan: Plan) -> int:
    return layers if plan.activation is None else 1


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    layers, plan = _layers(*inputs[2:6]), _read(*inputs[7:])
    rstd, gate, up, *copies = made = output[_results(len(layers), plan) :]
    ctx.mark_non_differentiable(*made)
    ctx.constants = len(inputs[4]), len(inputs[5])
    _save(ctx, inputs[0], inputs[1], layers, plan, inputs[6], Made(rstd, gate, up, copies))


def _op_backward(ctx: Any, dys: Grads) -> tuple[Any, ...]:
    count = len(ctx.features) // 2
    dx, dnorm, *grads = _backward(ctx, dys[: _results(count, ctx.plan)])
    unused = [None] * (len(ctx.needs_input_grad) - 6)
    return dx, dnorm, grads[:count], grads[count:], *([None] * size for size in ctx.constants), *unused


torch.library.register_autograd(forward_op, _op_backward, setup_context=_setup_context)


class MXFusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x: Tensor, norm_weight: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
        """`call` is the layers, the plan and `copied`. The layers' parameters follow, for autograd to see."""
        outputs, made = passes.forward(x, norm_weight, *call)
        _save(ctx, x, norm_weight, *call, made)  # type: ignore[call-arg]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, dys)


_apply = bare_apply(MXFusedFunction)


def fused(
    x: Tensor,
    norm_weight: Tensor | None,
    layers: Sequence[Layer],
    plan: Plan,
    requantize: Sequence[bool],
) -> Sequence[Tensor]:
    """The outputs, from checked arguments. Either all the layers have a seed or none has, and so for reused copies."""
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    copy_x = plan.norm is None and _trains_reader(layers, plan)
    needed = _passes_on(x, norm_weight, layers, plan)
    training = is_training()
    saving = training and len(layers[0].reused) == 0
    copied = [training and copy_x, *(saving and needed[i] and not requantize[i] for i in range(len(layers)))]
    if not is_plain_eager(x, norm_weight, *weights, *biases):
        seeds = [layer.seed for layer in layers if layer.seed is not None]
        reused = [part for layer in layers for part in layer.reused]
        outputs = forward_op(x, norm_weight, weights, placeholders(x, biases), seeds, reused, copied, *_spell(plan))
        return outputs[: _results(len(layers), plan)]
    if not training:
        return passes.forward(x, norm_weight, layers, plan, copied)[0]
    return _apply((layers, plan, copied), x, norm_weight, *weights, *biases)
