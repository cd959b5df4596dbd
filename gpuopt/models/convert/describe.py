"""Describing a model that has been converted."""

from collections.abc import Collection
from typing import Any

from torch import nn

from gpuopt.models.convert.fused import find_nodes
from gpuopt.models.convert.loss import FusedLossPatch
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
    for name, module in model.named_modules():
        if isinstance(module, FusedLossPatch):
            fused[name] = "output head > loss" + ", with an FP8 backward" * module._fp8_backward
    unfused, sizes = dict(unswapped), {layer: features_of(layer) for layer in converted.values()}
    for name, nodes in find_nodes(model).items():
        reasons = [reason for _, layers, _ in nodes if (reason := _node_skip_reason(layers))]
        if reasons:
            unfused[name] = reasons[0]
            continue
        described = []
        for norm, layers, activation in nodes:
            group = layers if activation is None else layers[:-1]  # they share their input, and so count as one layer
            sizes |= dict.fromkeys(group, (features_of(group[0])[0], sum(features_of(layer)[1] for layer in group)))
            first = "Linear" if len(group) == 1 else f"{len(group)} Linears"
            steps = [first, activation, "Linear"] if activation else [first]
            described.append(" > ".join(steps if norm is None else ["RMSNorm", *steps]))
        fused[name] = "; ".join(described)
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


def _node_skip_reason(layers: Collection[Any]) -> str | None:
    """Why these layers must be called one by one, or None if they need not."""
    if not all(is_fusable(layer, Quantized) for layer in layers):
        return "a layer in it is not converted, or has a hook or an adapter"
    if len({layer.recipe for layer in layers}) > 1 or not all(quantizes_all(layer.recipe) for layer in layers):
        return "its layers' recipes differ, or leave a product in high precision"
    return None
