"""Putting a node together from its layers, and deciding which copies its forward makes."""

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from gpuopt.ops.norm.reference import Form
from gpuopt.quant.cast import draw_seed
from gpuopt.quant.linear.op import Node, make_node, run_directly, run_forward
from gpuopt.quant.linear.spec import Scaling, Spec, needed
from gpuopt.quant.recipe import Recipe, may_scan, requantizes
from gpuopt.quant.weight import QuantizedWeight
from gpuopt.runtime.autocast import autocast_dtype
from gpuopt.runtime.library import is_plain_eager, is_training
from gpuopt.runtime.plan import PLANS_KEPT, Tensors

Tensor = torch.Tensor
_signature = attrgetter("dtype", "device", "layout", "shape", "requires_grad")


class Adapter(NamedTuple):
    """A low-rank pair: a [rank, in_features] and b [out_features, rank]."""

    a: Tensor
    b: Tensor
    scaling: Scaling


class Projection(NamedTuple):
    """A Linear that is offered to a node."""

    weight: Tensor | None  # None if it is frozen
    bias: Tensor | None
    recipe: Recipe
    sharded: bool = False  # the weight has been gathered from shards
    quantized: QuantizedWeight | None = None
    computed: bool = False  # the weight is made for each call, as by a parametrization
    adapter: Adapter | None = None

    @property
    def shape(self) -> Sequence[int]:
        """That of the weight."""
        return self.quantized.shape if self.weight is None and self.quantized is not None else self.weight.shape  # type: ignore[union-attr]

    def halves(self) -> "list[Projection] | None":
        """Of a packed layer, if it can be cut. They are cut together, so autograd joins their gradients in one copy."""
        weights, biases, bs = [
            (None, None) if whole is None else whole.chunk(2)
            for whole in (self.weight, self.bias, None if self.adapter is None else self.adapter.b)
        ]
        halves = []
        for side in (0, 1):
            quantized, adapter = None if self.quantized is None else self.quantized.half(side), self.adapter
            if self.weight is None and quantized is None:
                return None
            if adapter is not None:
                adapter = adapter._replace(b=bs[side])  # type: ignore[arg-type]
            halves.append(self._replace(weight=weights[side], bias=biases[side], quantized=quantized, adapter=adapter))
        return halves

    def sharing_mask(self) -> "Projection":
        """As the second of a layer's halves to be read."""
        if self.adapter is None:
            return self
        return self._replace(adapter=self.adapter._replace(scaling=self.adapter.scaling._replace(shares_mask=True)))


class Residual(NamedTuple):
    """What a node does with the input of its norm, besides normalizing it."""

    use: str | None = None  # as `Spec.residual`
    addend: Tensor | None = None  # that input is its sum with x


NO_RESIDUAL = Residual()


def _copied(spec: Spec, projections: Sequence[Projection], inputs: Tensors) -> tuple[str, ...]:
    """For each column copy that some gradient will read, the input to copy, or the amax that backward casts by.

    And each adapter's low that its dB will read.
    """
    recipe, needs = spec.recipe, needed(inputs) if is_training() else {}
    copied, scans_inputs = [], may_scan(recipe, recipe.weight_grad)
    if recipe.weight_grad is not None and spec.trains_reader(needs):
        copied += ["x"] if spec.norm is None else ["x.amax"] * scans_inputs
    if spec.activation is not None and f"{spec.projections - 1}.weight" in needs and scans_inputs:
        copied.append("hidden.amax")
    for index, (_, _, _, sharded, quantized, computed, _) in enumerate(projections):
        copied += [f"{index}.low"] * (f"{index}.B" in needs)
        if recipe.input_grad is not None and quantized is None and spec.passes_on(index, needs):
            if not requantizes(recipe, sharded, f"{index}.weight" in needs, computed):
                copied.append(f"{index}.weight")
            elif may_scan(recipe, recipe.input_grad):
                copied.append(f"{index}.weight.amax")
    return tuple(copied)


@functools.lru_cache(PLANS_KEPT)
def _known(*key: Hashable) -> list[Node]:
    """The node of the eager calls that have this key, once one has passed its checks."""
    return []


def project(
    check: Callable[..., Spec | None],
    x: Tensor,
    projections: Sequence[Projection],
    activation: str | None = None,
    form: Form | None = None,
    residual: Residual = NO_RESIDUAL,
) -> Any:
    """The outputs of the `Spec` that `check` makes of the other arguments, or None if it makes none."""
    inputs, key, known = {"x": x}, [check, activation], []  # type: tuple[Tensors, list[Any], list[Node]]
    if form is not None:
        given = ("addend", residual.addend), ("norm.weight", form.weight), ("norm.bias", form.bias)
        inputs.update({name: tensor for name, tensor in given if tensor is not None})
        key += [form.norm, residual.use]
    for index, (weight, bias, recipe, sharded, quantized, computed, adapter) in enumerate(projections):
        key += [recipe, sharded, computed]
        if weight is not None or quantized is None:
            inputs[f"{index}.weight"] = weight  # type: ignore[assignment]
        if bias is not None:
            inputs[f"{index}.bias"] = bias
        if quantized is not None:
            inputs.update({f"{index}.weight.{name}": part for name, part in quantized.parts.items()})
            key += [quantized.shape, quantized.format]
        if adapter is not None:
            inputs[f"{index}.A"], inputs[f"{index}.B"] = adapter.a, adapter.b
            key.append(adapter.scaling)
    if direct := is_plain_eager(*inputs.values()):
        try:
            modes = autocast_dtype(x), torch.is_grad_enabled(), torch.is_inference_mode_enabled()
            known = _known(*key, *modes, *inputs, *map(_signature, inputs.values()))
        except (AttributeError, RuntimeError):
            pass  # None or a nested tensor, which `check` refuses
    spec = known[0].spec if known else check(x, projections, activation, form, residual)
    if spec is None:
        return None
    # Drawn under no_grad too, or a reentrant checkpoint's two passes would give a later dropout different masks.
    if spec.recipe.stochastic_rounding and (torch.compiler.is_compiling() or not torch.is_inference_mode_enabled()):
        inputs.update({f"{index}.seed": draw_seed(x.device) for index in range(spec.projections)})
    if spec.adapters and any([adapter is not None and adapter.dropout > 0 for adapter in spec.adapters]):
        inputs["dropout.seed"] = draw_seed(x.device)
    if not direct:
        made = run_forward(spec, _copied(spec, projections, inputs), inputs)
        return [made[name] for name in spec.outputs]
    if not known:
        known.append(make_node(spec, _copied(spec, projections, inputs), inputs))
    return run_directly(known[0], inputs)
