"""The fused nodes that a converted model would run now."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from gpuopt.models.convert.fused import SequentialPatch, find_runs
from gpuopt.nn.deferred.scope import JOINS, Dataflow, Fusion, allows, find
from gpuopt.nn.fusion import is_fusable
from gpuopt.nn.linear import Projecting
from gpuopt.nn.observers import has_own_forward
from gpuopt.quant.recipe import quantizes_all, quantizes_none


class Recorded(NamedTuple):
    """A fusion in the dataflow of the module with this name."""

    module: str
    layers: list[Any]
    kind: str
    is_deferred: bool  # a call would get as far as it now


class Node(NamedTuple):
    module: str
    layers: list[Any]
    activation: str | None
    joins: list[str]  # those of `JOINS` that it has
    obstacle: str | None  # why its layers are called one by one, if they are

    @property
    def readers(self) -> list[Any]:
        """They share their input, and so count as one layer."""
        return list(dict.fromkeys(self.layers if self.activation is None else self.layers[:-1]))


def find_fusions(model: nn.Module) -> list[Recorded]:
    return [
        Recorded(name, [find(module, path) for path in fusion.layers], fusion.kind, _is_deferred(module, flow, fusion))
        for name, module in model.named_modules()
        if (flow := vars(module).get("_dataflow")) is not None
        for fusion in flow.fusions
    ]


def find_nodes(model: nn.Module, fusions: list[Recorded]) -> Iterator[Node]:
    """Those among the model's `fusions`, and then those of its Sequentials."""
    joined = {(layers[0], kind) for _, layers, kind, is_deferred in fusions if kind in JOINS and is_deferred}
    recorded = set()
    for name, layers, kind, is_deferred in fusions:
        if layers and kind not in JOINS:
            recorded.add(layers[0])
            activation = None if kind == "projections" else kind
            joins = [join for join in JOINS if (layers[0], join) in joined]
            yield Node(name, layers, activation, joins, _obstacle(layers, is_deferred))
    for name, module in model.named_modules():
        if isinstance(module, SequentialPatch) or vars(module).get("_gpuopt_inner") is SequentialPatch:
            for norm, layers, activation in find_runs(module):
                if layers[0] not in recorded:
                    yield Node(
                        name, layers, activation, [] if norm is None else [norm._norm_name], _obstacle(layers, True)
                    )


def _is_deferred(module: nn.Module, flow: Dataflow, fusion: Fusion) -> bool:
    steps = [step for key, step in flow.steps.items() if any(f"{last}/".startswith(f"{key}/") for last in fusion.keys)]
    return not has_own_forward(module) and all(allows(module, step) for step in steps)


def _obstacle(layers: list[Any], is_deferred: bool) -> str | None:
    if not is_deferred or not all(is_fusable(layer, Projecting) and layer._projection() for layer in layers):
        return "a layer in it is not converted, or has a hook or an adapter that does not fuse"
    recipes = {layer.recipe for layer in layers}
    if len(recipes) > 1 or not all(quantizes_all(recipe) or quantizes_none(recipe) for recipe in recipes):
        return "its layers' recipes differ, or leave a product in high precision"
    return None
