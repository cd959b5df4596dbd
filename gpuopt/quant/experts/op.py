"""The experts' node as a registered op, and the choice of its path.

The op takes its tensors as a list and their names as a string, and then the spec, spelled out.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gpuopt.quant.experts import reference
from gpuopt.quant.experts.frozen import decode
from gpuopt.quant.experts.spec import Spec, allocate_backward, allocate_forward, shapes_of
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.recipe import PRODUCTS, Recipe, from_text, to_text
from gpuopt.quant.weight import FROZEN_PARTS
from gpuopt.runtime.device import Device, backend_of, describe
from gpuopt.runtime.library import define_op, is_training, refuse_unusual_backward
from gpuopt.runtime.plan import Tensors

Tensor = torch.Tensor
_backend = backend_of(__package__)


def has_grouped_kernels(device: Device, recipe: Recipe) -> bool:
    """They take MXFP8 in local arithmetic. A recipe that leaves the arithmetic open gets that on every card."""
    pairs = [getattr(recipe, product) for product in PRODUCTS]
    is_mxfp8 = all(pair is not None and all(FORMATS[name].is_mxfp8 for name in pair) for pair in pairs)
    return device.has_kernels and is_mxfp8 and recipe.folded in (None, "local")


def arithmetic_of(device: Device, recipe: Recipe) -> Recipe:
    """The recipe by which a Linear would multiply as each expert does."""
    return replace(recipe, folded="local") if has_grouped_kernels(device, recipe) else recipe


def backend(device: Device, recipe: Recipe, features: Sequence[Sequence[int]]) -> Any:
    """The launcher or the reference, for weights of these shapes."""
    is_grouped = has_grouped_kernels(device, recipe) and all(size > 0 for shape in features for size in shape)
    return _backend(device) if is_grouped else reference


def _read(tensors: Sequence[Any], names: str, recipe: str, *others: Any) -> tuple[Spec, Tensors]:
    return Spec(from_text(recipe), *others), dict(zip(names.split(), tensors, strict=True))


def _backend_of(spec: Spec, tensors: Tensors) -> Any:
    return backend(describe(tensors["x"].device), spec.recipe, spec.features(shapes_of(tensors)))


def _run(which: str, tensors: Sequence[Tensor], names: str, wanted: str, *spelled: Any) -> list[Tensor]:
    spec, named = _read(tensors, names, *spelled)
    function = getattr(_backend_of(spec, named), which)
    if spec.format is not None:
        for index, (_, width) in enumerate(spec.features(shapes_of(named))):
            parts = {part: named.pop(name) for part in FROZEN_PARTS if (name := f"{index}.weight.{part}") in named}
            named[f"{index}.weight"] = decode(parts, spec.format, width, spec.dtype)
    options = spec._replace(format=None), tuple(wanted.split())
    return list(function(describe(tensors[0].device), options, named).values())


def _fake_forward(tensors: Sequence[Tensor], names: str, scanned: str, *spelled: Any) -> list[Tensor]:
    spec, named = _read(tensors, names, *spelled)
    return list(allocate_forward(spec, scanned.split(), named, _backend_of(spec, named) is not reference).values())


def _fake_backward(tensors: Sequence[Tensor], names: str, needs: str, *spelled: Any) -> list[Tensor]:
    return list(allocate_backward(needs.split(), _read(tensors, names, *spelled)[1]).values())


_SCHEMA = (
    "(Tensor[] tensors, str names, str wanted, str recipe, ScalarType dtype, bool gathers, ScalarType? sums, "
    "str? activation, bool gated, str? format) -> Tensor[]"
)
forward_op = define_op("mx_experts", 1, functools.partial(_run, "forward"), _fake_forward, _SCHEMA)
backward_op = define_op("mx_experts_backward", 1, functools.partial(_run, "backward"), _fake_backward, _SCHEMA)


def _flops(is_backward: bool, shapes: Sequence[torch.Size], names: str, wanted: str, *spelled: Any, **_: Any) -> int:
    """As if every row had an expert."""
    spec, named = _read(shapes, names, *spelled)
    rows, needs, total = math.prod(named["order"]) if "order" in named else named["x"][0], wanted.split(), 0  # type: ignore[arg-type]
    for index, shape in enumerate(spec.features(named)):  # type: ignore[arg-type]
        total += math.prod(shape) * ((f"{index}.weight" in needs) + spec.passes_on(index, needs) if is_backward else 1)
    return 2 * total * int(rows)


register_flop_formula(forward_op.overloadpacket)(functools.partial(_flops, False))
register_flop_formula(backward_op.overloadpacket)(functools.partial(_flops, True))


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, names, scanned, *ctx.spelled = inputs
    spec, named = _read(tensors, names, *ctx.spelled)
    ctx.needs = [name for name, tensor in named.items() if tensor.requires_grad]
    ctx.inputs, ctx.saved_names = list(named), [*named, *["0.y"] * spec.last, *scanned.split()]
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, dys: Sequence[Tensor | None]) -> tuple[Any, ...]:
    grads = {}
    if dys[0] is not None:
        refuse_unusual_backward("mx_grouped_linear", dys[0])
        names, needs = " ".join(["dy", *ctx.saved_names]), " ".join(ctx.needs)
        grads = dict(zip(ctx.needs, backward_op([dys[0], *ctx.saved_tensors], names, needs, *ctx.spelled), strict=True))
    return [grads.get(name) for name in ctx.inputs], *[None] * (len(ctx.needs_input_grad) - 1)


torch.library.register_autograd(forward_op, _gradients, setup_context=_setup_context)


def run_node(spec: Spec, inputs: Tensors) -> Tensor:
    """y, from the inputs that `spec.py` names."""
    needs = [name for name, tensor in inputs.items() if tensor.requires_grad] if is_training() else []
    scanned = []
    for index in range(spec.last + 1):
        scanned += [f"{index}.amax"] * (f"{index}.weight" in needs)
        scanned += [f"{index}.weight.amax"] * (spec.passes_on(index, needs) and f"{index}.weight.rows" not in inputs)
    names = " ".join(inputs.keys())
    return forward_op(list(inputs.values()), names, " ".join(scanned), to_text(spec.recipe), *spec[1:])[0]
