"""The autograd node, reached two ways: as a registered op, and directly for plain eager calls.

Both run the same plans. The direct way spares the dispatcher's host time. The op takes its tensors as a list and their
names as a string, and then the spec, spelled out.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import register_flop_formula

from gpuopt.ops.norm.reference import Norm
from gpuopt.quant.first_use import with_verdict
from gpuopt.quant.linear import passes
from gpuopt.quant.linear.products import device_for
from gpuopt.quant.linear.spec import Gradients, Scaling, Spec, needed
from gpuopt.quant.recipe import from_text, to_text
from gpuopt.runtime.autograd import apply_pausing
from gpuopt.runtime.compat import bare_apply
from gpuopt.runtime.library import define_op, is_plain_eager, refuse_unusual_backward
from gpuopt.runtime.plan import Tensors

Tensor = torch.Tensor


def _spell(spec: Spec) -> tuple[Any, ...]:
    """A projection with no adapter has a negative dropout. Autograd would take an empty list for one of tensors."""
    norm, formats = spec.norm or (None, 0.0, 0.0, False, False), ",".join([name or "" for name in spec.formats])
    adapters = [float(number) for adapter in spec.adapters or [None] for number in adapter or (0.0, -1.0, 0.0)]
    rest = spec.residual, spec.summed, formats, adapters
    return to_text(spec.recipe), spec.dtype, spec.projections, spec.activation, *norm, *rest


def read_spec(*spelled: Any) -> Spec:
    """The released ops stop after `OPTIONS`."""
    return _read_spec(*[tuple(value) if isinstance(value, list) else value for value in spelled])


@functools.lru_cache(1024)
def _read_spec(recipe: str, dtype: torch.dtype, count: int, activation: str | None, *rest: Any) -> Spec:
    spec = Spec(from_text(recipe), dtype, count, None if rest[0] is None else Norm(*rest[:5]), activation, *rest[5:7])
    formats, numbers = rest[7:] or ("", ())
    scalings = map(Scaling, numbers[::3], numbers[1::3], map(bool, numbers[2::3]))
    adapters = tuple([None if scaling.dropout < 0 else scaling for scaling in scalings])
    return spec._replace(
        formats=tuple([name or None for name in formats.split(",")]) if formats else (),
        adapters=adapters if any(adapters) else (),
    )


@functools.lru_cache(1024)
def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _named(tensors: Sequence[Any], names: str) -> Tensors:
    return dict(zip(_words(names), tensors, strict=True))


def _forward_by(function: Any, tensors: Sequence[Tensor], names: str, copied: str, *spec: Any) -> list[Tensor]:
    x, read = tensors[0], read_spec(*spec)
    made = list(function(device_for(x.device, read.recipe), (read, _words(copied)), _named(tensors, names)).values())
    if read.passes_x:  # an op may not return its input, so this only stands where the gradient comes in
        made.append(x.new_zeros(()).expand(x.shape))
    return made


def _backward_by(
    function: Any, tensors: Sequence[Tensor], names: str, features: Sequence[int], wanted: str, dtypes: str, *spec: Any
) -> list[Tensor]:
    shapes, kinds = zip(features[::2], features[1::2], strict=True), [getattr(torch, name) for name in _words(dtypes)]
    options = read_spec(*spec), Gradients(tuple(shapes), tuple(zip(_words(wanted), kinds, strict=True)))
    return list(function(device_for(tensors[0].device, options[0].recipe), options, _named(tensors, names)).values())


OPTIONS = "str? activation, ScalarType? norm_dtype, float eps, float offset, bool round_first"
_SPEC = (
    f"str recipe, ScalarType dtype, int count, {OPTIONS}, bool centered, str? residual, bool summed, str formats, "
    "float[] adapters"
)
forward_op = define_op(
    "mx_node",
    5,
    functools.partial(_forward_by, passes.forward),
    functools.partial(_forward_by, passes.allocate_forward),
    f"(Tensor[] tensors, str names, str copied, {_SPEC}) -> Tensor[]",
)
backward_op = define_op(
    "mx_node_backward",
    5,
    functools.partial(_backward_by, passes.backward),
    functools.partial(_backward_by, passes.allocate_backward),
    f"(Tensor[] tensors, str names, SymInt[] features, str wanted, str dtypes, {_SPEC}) -> Tensor[]",
)


@register_flop_formula(forward_op.overloadpacket)
def _forward_flops(shapes: Sequence[torch.Size], names: str, _: str, *spelled: Any, **__: Any) -> int:
    named: Any = _named(shapes, names)
    factors = [shape for name, shape in named.items() if name.endswith((".A", ".B"))]
    return 2 * math.prod(named["x"][:-1]) * sum(map(math.prod, [*read_spec(*spelled).features(named), *factors]))


@register_flop_formula(backward_op.overloadpacket)
def _backward_flops(
    shapes: Sequence[torch.Size], names: str, features: Sequence[int], wanted: str, _: str, *spelled: Any, **__: Any
) -> int:
    spec, needs, named, total = read_spec(*spelled), _words(wanted), dict(zip(_words(names), shapes, strict=True)), 0
    for i, (rows, columns) in enumerate(zip(features[::2], features[1::2], strict=True)):
        if i not in spec.results or f"{i}.dy" in named:
            passes_on, trains_a, rank = spec.passes_on(i, needs), f"{i}.A" in needs, named.get(f"{i}.B", (0, 0))[1]
            total += rows * columns * ((f"{i}.weight" in needs) + passes_on)
            total += rank * (rows * ((f"{i}.B" in needs) + (passes_on or trains_a)) + columns * (trains_a + passes_on))
    return 2 * math.prod(shapes[0][:-1]) * total


class _Rerouted(torch.autograd.Function):
    """x, whose gradient goes to the node that made the `inlet`. That adds it to its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inlet: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


_as_settled = with_verdict(device_for)


def run_forward(spec: Spec, copied: Sequence[str], inputs: Tensors) -> Tensors:
    """Through the op."""
    recipe, *rest = _spell(spec)
    recipe = _as_settled(inputs["x"].device, recipe)
    made = forward_op(list(inputs.values()), " ".join(inputs.keys()), " ".join(copied), recipe, *rest)
    total = {"total": _Rerouted.apply(inputs["x"], made[-1])} if spec.passes_x else {}
    return dict(zip(spec.made(copied), made, strict=False)) | total


def run_backward(spec: Spec, gradients: Gradients, tensors: Tensors) -> Tensors:
    """The dYs come first among the tensors."""
    if is_plain_eager(*tensors.values()):
        return passes.backward(device_for(next(iter(tensors.values())).device, spec.recipe), (spec, gradients), tensors)
    features, wanted = [size for shape in gradients.features for size in shape], dict(gradients.dtypes)
    dtypes = " ".join(map(str, wanted.values())).replace("torch.", "")
    grads = backward_op(list(tensors.values()), " ".join(tensors), features, " ".join(wanted), dtypes, *_spell(spec))
    return dict(zip(wanted, grads, strict=True))


class Node(NamedTuple):
    """What a call's arguments decide, whatever their values."""

    spec: Spec
    copied: tuple[str, ...]  # as `Spec.made` takes it
    inputs: tuple[str, ...]  # by the names of their gradients
    outputs: list[str]
    saved: list[str]
    gradients: Gradients


def make_node(spec: Spec, copied: tuple[str, ...], inputs: Tensors) -> Node:
    dtypes = needed(inputs)
    gradients = Gradients(spec.features({name: each.shape for name, each in inputs.items()}), tuple(dtypes.items()))
    names = tuple(["x" if name == "addend" else name for name in inputs])
    return Node(spec, copied, names, spec.outputs, spec.saved([*inputs, *spec.made(copied)], dtypes), gradients)


def _save(ctx: Any, node: Node, tensors: Tensors, *constants: Tensor) -> None:
    ctx.node = node
    ctx.save_for_backward(*map(tensors.get, node.saved))
    if node.spec.summed and not (tensors["x"].requires_grad or tensors["addend"].requires_grad):
        constants += (tensors["total"],)
    ctx.mark_non_differentiable(*constants)
    ctx.set_materialize_grads(False)  # or each copy would be handed a full-size gradient of zeros


def _gradients(ctx: Any, dys: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Of each input, from those of the node's outputs."""
    (spec, _, inputs, outputs, saved, gradients), tensors = ctx.node, {}
    dtotal = dys[-1] if outputs[-1] == "total" else None
    for index, dy in zip(spec.results, dys, strict=False):
        if dy is None:
            dtypes = tuple([pair for pair in gradients.dtypes if not pair[0].startswith(f"{index}.")])
            gradients = gradients._replace(dtypes=dtypes)
        else:
            refuse_unusual_backward("mx_linear", dy)
            tensors[f"{index}.dy"] = dy
    if not (tensors and gradients.dtypes):
        return [dtotal if name == "x" else None for name in inputs]
    if dtotal is not None:
        tensors["dtotal"] = dtotal
    try:
        tensors.update(zip(saved, ctx.saved_tensors, strict=True))
    except RuntimeError as error:
        if "inplace operation" in str(error):
            ddp = " If it is a frozen weight's codes, DDP needs broadcast_buffers=False." * any(spec.formats)
            error.args = (f"{error} If that is a weight, its recipe needs requantize_weight=False.{ddp}",)
        raise
    return list(map(run_backward(spec, gradients, tensors).get, inputs))


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, names, copied, *spelled = inputs
    spec, named = read_spec(*spelled), _named(tensors, names)
    node = make_node(spec, _words(copied), named)
    made = dict(zip(spec.made(node.copied), output, strict=False))
    _save(ctx, node, named | made, *[tensor for name, tensor in made.items() if name not in node.outputs])


def _op_backward(ctx: Any, dys: Sequence[Tensor | None]) -> tuple[Any, ...]:
    if ctx.node.spec.passes_x:
        dys = [*dys[: len(ctx.node.outputs) - 1], dys[-1]]
    return _gradients(ctx, dys[: len(ctx.node.outputs)]), *[None] * (len(ctx.needs_input_grad) - 1)


torch.library.register_autograd(forward_op, _op_backward, setup_context=_setup_context)


class MXLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], x: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
        """`call` is the node, the named inputs and the plan's `later`. The inputs follow, for autograd to see."""
        node, inputs, later = call
        device = device_for(x.device, node.spec.recipe)
        tensors = {"total": x, **inputs, **passes.forward(device, node[:2], inputs, later)}
        _save(ctx, node, tensors)
        return tuple(map(tensors.__getitem__, node.outputs))

    @staticmethod
    def backward(ctx: Any, *dys: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, dys)


_apply = bare_apply(MXLinearFunction)


def run_directly(node: Node, inputs: Tensors) -> Sequence[Tensor]:
    """The outputs, from plain tensors of which x is the first."""
    if not torch.is_grad_enabled():
        x = inputs["x"]
        made = {"total": x, **passes.forward(device_for(x.device, node.spec.recipe), node[:2], inputs)}
        return [made[name] for name in node.outputs]
    return apply_pausing(_apply, (node, inputs), *inputs.values())
