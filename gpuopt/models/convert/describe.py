"""Describing a model that has been converted."""

from collections.abc import Collection
from typing import Any

from torch import nn

from gpuopt.models.convert.choose import Node, _runs
from gpuopt.models.convert.fused import (
    BlockPatch,
    ProjectionGroupPatch,
    SequentialPatch,
    deferred_norms,
    projections_of,
)
from gpuopt.models.convert.loss import has_fused_loss
from gpuopt.models.discover import features_of
from gpuopt.models.report import Report, count_parameters
from gpuopt.nn.fusion import is_fusable
from gpuopt.nn.linear import Quantized
from gpuopt.nn.norm import FusableNorm
from gpuopt.quant.recipe import quantizes_all

# The width of the square layer that breaks even with bf16 on an H100, given many tokens and no wait for the host.
# Casts grow with the sum of a layer's sizes and products with their product, so others go by their harmonic mean.
_BREAK_EVEN_WIDTH = 1600


def make_report(
    model: nn.Module,
    converted: dict[str, Any],
    skipped: dict[str, str],
    heads: list[str],
    swapped: list[str],
    unswapped: dict[str, str],
) -> Report:
    """Of a model that has just been converted. `swapped` and `unswapped` name norms and activations."""
    fused = {name: "RMSNorm" if isinstance(model.get_submodule(name), FusableNorm) else "GELU" for name in swapped}
    fused |= {name: "output head > loss" for name, module in model.named_modules() if has_fused_loss(module)}
    unfused, sizes = dict(unswapped), {layer: features_of(layer) for layer in converted.values()}
    for name, nodes in find_nodes(model).items():
        reasons = [reason for _, layers, _ in nodes if (reason := node_skip_reason(layers))]
        if reasons:
            unfused[name] = reasons[0]
            continue
        fused[name] = "; ".join(map(describe_node, nodes))
        for _, layers, activation in nodes:  # layers that share their input count as one
            projections = layers if activation is None else layers[:-1]
            sizes |= dict.fromkeys(
                projections, (features_of(projections[0])[0], sum(features_of(r)[1] for r in projections))
            )
    return Report(
        converted={name: layer._path() for name, layer in converted.items()},
        skipped=skipped,
        heads=tuple(heads),
        converted_parameters=count_parameters(nn.ModuleList(converted.values())),
        total_parameters=count_parameters(model),
        fused=fused,
        unfused=unfused,
        too_small=tuple(name for name, layer in converted.items() if _is_too_small(*sizes[layer])),
    )


def _is_too_small(in_features: int, out_features: int) -> bool:
    return 2 * in_features * out_features <= _BREAK_EVEN_WIDTH * (in_features + out_features)


def find_nodes(model: nn.Module) -> dict[str, list[Node]]:
    """What each fused module would run as one node now, if its layers allow."""
    norms = {
        getattr(module, group): getattr(module, norm)
        for module in model.modules()
        if isinstance(module, BlockPatch)
        for norm, group in deferred_norms(module).items()
    }
    nodes = {}
    for name, module in model.named_modules():
        if isinstance(module, ProjectionGroupPatch):
            children, activation = projections_of(module)
            nodes[name] = [(norms.get(module), [getattr(module, child) for child in children], activation)]
        elif isinstance(module, SequentialPatch) or vars(module).get("_gpuopt_inner") is SequentialPatch:
            nodes[name] = _runs(module)
    return nodes


def node_skip_reason(layers: Collection[Any]) -> str | None:
    """Why these layers must be called one by one, or None if they need not."""
    if not all(is_fusable(layer, Quantized) for layer in layers):
        return "a layer in it is not converted, or has a hook or an adapter"
    if len({layer.recipe for layer in layers}) > 1 or not all(quantizes_all(layer.recipe) for layer in layers):
        return "its layers' recipes differ, or leave a product in high precision"
    return None


def describe_node(node: Node) -> str:
    norm, layers, activation = node
    projections = len(layers) - (activation is not None)
    steps = [] if norm is None else ["RMSNorm"]
    steps += [
        "Linear" if projections == 1 else f"{projections} Linears",
        *([activation, "Linear"] if activation else []),
    ]
    return " > ".join(steps)
