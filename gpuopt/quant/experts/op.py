"""The experts' node as a registered op and, for plain eager calls, directly.

The op takes its tensors as a list and their names as a string, and then the spec, spelled out.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gpuopt.quant.experts.frozen import decode
from gpuopt.quant.experts.paths import Route, as_settled, choose_route
from gpuopt.quant.experts.spec import Spec, allocate_backward, allocate_forward, shapes_of
from gpuopt.quant.recipe import from_text, to_text
from gpuopt.quant.weight import FROZEN_PARTS
from gpuopt.runtime.autograd import apply_pausing
from gpuopt.runtime.compat import bare_apply
from gpuopt.runtime.library import define_op, is_plain_eager, is_training, refuse_unusual_backward
from gpuopt.runtime.plan import Later, Tensors

Tensor = torch.Tensor


def _read(tensors: Sequence[Any], names: str, recipe: str, *others: Any) -> tuple[Spec, Tensors]:
    return Spec(from_text(recipe), *others), dict(zip(names.split(), tensors, strict=True))


def _route(spec: Spec, tensors: Tensors) -> Route:
    shapes = [(tensors["ends"].shape[0], *shape) for shape in spec.features(shapes_of(tensors))]
    return choose_route(tensors["x"].device, spec.recipe, shapes, spec.dtype, "0.bias" in tensors)


def _run(which: str, spec: Spec, wanted: tuple[str, ...], tensors: Tensors, later: Later = None) -> Tensors:
    """The forward or the backward. Frozen weights are decoded for it."""
    route = _route(spec, tensors)
    if spec.format is not None:
        features, tensors = spec.features(shapes_of(tensors)), dict(tensors)
        for index, (_, width) in enumerate(features):
            parts = {part: tensors.pop(name) for part in FROZEN_PARTS if (name := f"{index}.weight.{part}") in tensors}
            tensors[f"{index}.weight"] = decode(parts, spec.format, width, spec.dtype)
        spec = spec._replace(format=None)
    return getattr(route.backend, which)(route.device, (spec, wanted), tensors, later)


def _run_op(which: str, tensors: Sequence[Tensor], names: str, wanted: str, *spelled: Any) -> list[Tensor]:
    spec, named = _read(tensors, names, *spelled)
    return list(_run(which, spec, tuple(wanted.split()), named).values())


def _fake_forward(tensors: Sequence[Tensor], names: str, scanned: str, *spelled: Any) -> list[Tensor]:
    spec, named = _read(tensors, names, *spelled)
    return list(allocate_forward(spec, scanned.split(), named, _route(spec, named).is_local).values())


def _fake_backward(tensors: Sequence[Tensor], names: str, needs: str, *spelled: Any) -> list[Tensor]:
    return list(allocate_backward(needs.split(), _read(tensors, names, *spelled)[1]).values())


_SCHEMA = (
    "(Tensor[] tensors, str names, str wanted, str recipe, ScalarType dtype, bool gathers, ScalarType? sums, "
    "str? activation, bool gated, str? format, int transposed) -> Tensor[]"
)
forward_op = define_op("mx_experts", 2, functools.partial(_run_op, "forward"), _fake_forward, _SCHEMA)
backward_op = define_op("mx_experts_backward", 2, functools.partial(_run_op, "backward"), _fake_backward, _SCHEMA)


def _flops(is_backward: bool, shapes: Sequence[torch.Size], names: str, wanted: str, *spelled: Any, **_: Any) -> int:
    """As if every row had an expert."""
    spec, named = _read(shapes, names, *spelled)
    rows, needs, total = math.prod(named["order"]) if "order" in named else named["x"][0], wanted.split(), 0  # type: ignore[arg-type]
    for index, shape in enumerate(spec.features(named)):  # type: ignore[arg-type]
        total += math.prod(shape) * ((f"{index}.weight" in needs) + spec.passes_on(index, needs) if is_backward else 1)
    return 2 * total * int(rows)


register_flop_formula(forward_op.overloadpacket)(functools.partial(_flops, False))
register_flop_formula(backward_op.overloadpacket)(functools.partial(_flops, True))


def _through(op: Any, spec: Spec, wanted: Sequence[str], tensors: Tensors) -> list[Tensor]:
    recipe = as_settled(tensors["x"].device, to_text(spec.recipe))
    return op(list(tensors.values()), " ".join(tensors.keys()), " ".join(wanted), recipe, *spec[1:])


def _save(ctx: Any, spec: Spec, inputs: Tensors, made: Tensors) -> None:
    """`made` is without y."""
    ctx.spec, ctx.inputs, ctx.saved_names = spec, list(inputs), [*inputs, *made]
    ctx.needs = tuple([name for name, tensor in inputs.items() if tensor.requires_grad])
    ctx.save_for_backward(*inputs.values(), *made.values())
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dy: Tensor | None) -> list[Tensor | None]:
    if dy is None:
        return [None] * len(ctx.inputs)
    refuse_unusual_backward("mx_grouped_linear", dy)
    tensors = {"dy": dy, **dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))}
    if is_plain_eager(*tensors.values()):
        grads = _run("backward", ctx.spec, ctx.needs, tensors)
    else:
        grads = dict(zip(ctx.needs, _through(backward_op, ctx.spec, ctx.needs, tensors), strict=True))
    return list(map(grads.get, ctx.inputs))


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, names, scanned, *spelled = inputs
    spec, named = _read(tensors, names, *spelled)
    _save(ctx, spec, named, dict(zip(["0.y"] * spec.last + scanned.split(), output[1:], strict=True)))
    ctx.mark_non_differentiable(*output[1:])


def _op_backward(ctx: Any, dys: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return _gradients(ctx, dys[0]), *[None] * (len(ctx.needs_input_grad) - 1)


torch.library.register_autograd(forward_op, _op_backward, setup_context=_setup_context)


class MXExpertsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor) -> Tensor:
        """`call` is what `_run` takes. The inputs follow, for autograd to see."""
        made = _run("forward", *call)
        _save(ctx, call[0], call[2], {name: tensor for name, tensor in made.items() if name != "y"})
        return made["y"]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *_gradients(ctx, dy)


_apply = bare_apply(MXExpertsFunction)


def run_node(spec: Spec, inputs: Tensors) -> Tensor:
    """y, from the inputs that `spec.py` names."""
    needs = [name for name, tensor in inputs.items() if tensor.requires_grad] if is_training() else []
    scanned = []
    for index in range(spec.last + 1):
        scanned += [f"{index}.amax"] * (f"{index}.weight" in needs)
        is_cast_again = spec.passes_on(index, needs) and f"{index}.weight.rows" not in inputs
        scanned += [f"{index}.weight.amax"] * (is_cast_again and not spec.transposed >> index & 1)
    if not is_plain_eager(*inputs.values()):
        return _through(forward_op, spec, scanned, inputs)[0]
    if not needs:
        return _run("forward", spec, (), inputs)["y"]
    return apply_pausing(_apply, (spec, tuple(scanned), inputs), *inputs.values())
