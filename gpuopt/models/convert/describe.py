"""Describing a model that has been converted."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from gpuopt.models import discover
from gpuopt.models.convert.break_even import too_small
from gpuopt.models.convert.lora import base_of, describe_adapter
from gpuopt.models.convert.loss import FusedLossPatch
from gpuopt.models.convert.nodes import Node, find_fusions, find_nodes
from gpuopt.models.convert.patching import NOTES, UNDO
from gpuopt.models.report import Report, count_parameters, slowdowns_of
from gpuopt.nn.bit import Ternary
from gpuopt.nn.frozen import Frozen, FrozenLinear
from gpuopt.nn.linear import Quantized
from gpuopt.nn.mlp import MXMLP
from gpuopt.nn.norm import FusableNorm
from gpuopt.nn.observers import has_own_forward
from gpuopt.quant.head.backward import QuantizedBackward
from gpuopt.quant.recipe import quantizes_none

_LARGE = 0.01  # of the parameters, in the weights whose names differ only by an index


class Notes(NamedTuple):
    """What a call of `convert` found, by qualified name."""

    skipped: dict[str, str]
    unfused: dict[str, str]
    heads: tuple[str, ...]
    head_is_guess: bool
    fuses: bool


def _described(node: Node) -> str | None:
    """None if it comes to no more than its layers do alone."""
    count = len(node.layers) - (node.activation is not None)
    if quantizes_none(node.layers[0].recipe):
        return f"gated {node.activation}" if node.activation and count == 2 else None
    if count == 1 and node.activation is None and not node.joins:
        return None
    first = "Linear" if len(node.readers) == 1 else f"{count} Linears"
    steps = (
        [first, ("gated " * (len(node.readers) < count)) + node.activation, "Linear"] if node.activation else [first]
    )
    last = ["residual"] * ("residual" in node.joins)
    return " > ".join([join for join in node.joins if join not in last] + steps + last)


def _left_alone(model: nn.Module) -> dict[str, str]:
    linears, groups = discover.find_layers(model), dict[tuple[str, ...], list[tuple[str, int, str]]]()
    uncovered = discover.uncovered_experts(model)
    for name, parameter in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if owner not in linears and not nn.parameter.is_lazy(parameter) and parameter.dim() > 1:
            kind = "experts in a layout that is not covered" if name in uncovered else "not a Linear's weight"
            kind = "an embedding" if isinstance(owner, nn.Embedding) else f"{kind} ({type(owner).__name__})"
            key = tuple(part for part in name.split(".") if not part.isdecimal())
            groups.setdefault(key, []).append((name, parameter.numel(), kind))
    least = _LARGE * count_parameters(model)
    return {
        name: kind for group in groups.values() if sum(size for _, size, _ in group) >= least for name, _, kind in group
    }


def _idle_blocks(model: nn.Module, named: Collection[str], skipped: dict[str, str]) -> dict[str, str]:
    """The reason for each block in which no node is `named`."""
    blocks, reasons = {block for stack in discover.find_stacks(model) for block in stack}, {}
    for name, block in model.named_modules():
        inside = {each for each, _ in block.named_modules(prefix=name)} if block in blocks else None
        if inside is None or not inside.isdisjoint(named) or any(isinstance(each, MXMLP) for each in block.modules()):
            continue
        if not any(isinstance(each, Quantized) for each in block.modules()):
            reasons[name] = next(
                (reason for each, reason in skipped.items() if each in inside), "no layer is converted"
            )
        elif has_own_forward(block):
            reasons[name] = discover.REPLACED
        else:
            reasons[name] = "no recording found a node in it (a model that is not of transformers needs example_inputs)"
    return reasons


def _outcome(layer: Any) -> str:
    frozen = [f"frozen to {layer.format}"] if isinstance(layer, Frozen) else []
    return ", ".join(frozen + ([layer._path()] if discover.is_converted(layer) else []))


def make_report(model: nn.Module, converted: dict[str, Any], notes: Notes) -> Report:
    fused, unfused, steps = {}, dict(notes.unfused), dict[str, list[str]]()
    slowdowns = slowdowns_of(converted.values())
    for name, module in model.named_modules():
        if UNDO in vars(module) and (isinstance(module, FusableNorm) or discover.activation_of(module)):
            fused[name] = module._norm_name if isinstance(module, FusableNorm) else "GELU"
        if isinstance(module, FusedLossPatch):
            fused[name] = "output head > loss" + ", with an FP8 backward" * module._fp8_backward
            if module._fp8_backward:
                slowdowns += QuantizedBackward.describe(next(module.parameters()).device).slowdowns
        if base_of(module) is not module and isinstance(base_of(module), Quantized | FrozenLinear):
            added, reason = describe_adapter(module)
            fused, unfused = fused | ({name: added} if added else {}), unfused | ({name: reason} if reason else {})
    fusions = find_fusions(model)
    nodes = list(find_nodes(model, fusions))
    for node in nodes:
        if node.obstacle:
            unfused[node.module] = node.obstacle
        else:
            steps.setdefault(node.module, []).extend(filter(None, [_described(node)]))
    for name, _, kind, is_deferred in fusions:
        text = {"rotary": "rotary", "normed rotary": "RMSNorm > rotary"}.get(kind)
        if text and is_deferred and text not in steps.setdefault(name, []):
            steps[name].append(text)
    fused |= {name: "; ".join(found) for name, found in steps.items() if found}
    if notes.fuses:
        unfused = _idle_blocks(model, {node.module for node in nodes} | steps.keys(), notes.skipped) | unfused
    quantized = [
        layer for layer in converted.values() if not (isinstance(layer, Quantized) and quantizes_none(layer.recipe))
    ]
    small = too_small(nodes, [layer for layer in quantized if isinstance(layer, Quantized | Ternary)], whole=False)
    return Report(
        converted={name: _outcome(layer) for name, layer in converted.items()},
        skipped=notes.skipped,
        heads=notes.heads,
        converted_parameters=count_parameters(nn.ModuleList(converted.values())),
        total_parameters=count_parameters(model),
        fused=fused,
        unfused=unfused,
        too_small=tuple(name for name, layer in converted.items() if layer in small),
        head_is_guess=notes.head_is_guess,
        left_alone=_left_alone(model),
        experts=discover.experts_in(model),
        slowdowns=tuple(dict.fromkeys(slowdowns)),
    )


def report(model: nn.Module) -> Report:
    """What is converted and fused in the model now, and why the rest is not. Nothing is changed."""
    discover.check_model(model)
    linears, skipped, unfused = discover.find_layers(model), dict[str, str](), dict[str, str]()
    heads, is_guess, fuses = [], False, False
    for prefix, module in model.named_modules():
        if NOTES in vars(module):
            notes, start = Notes(*vars(module)[NOTES]), f"{prefix}." * bool(prefix)
            skipped |= {start + name: reason for name, reason in notes.skipped.items()}
            unfused |= {(start + name).rstrip("."): reason for name, reason in notes.unfused.items()}
            heads += [start + name for name in notes.heads]
            is_guess, fuses = is_guess or notes.head_is_guess, fuses or notes.fuses
    changed = {
        names[0]: layer for layer, names in linears.items() if discover.is_converted(layer) or isinstance(layer, Frozen)
    }
    reasons = {
        names[0]: discover.skip_reason(layer, names) or skipped.get(names[0], "not converted")
        for layer, names in linears.items()
        if names[0] not in changed
    }
    return make_report(model, changed, Notes(reasons, unfused, tuple(dict.fromkeys(heads)), is_guess, fuses))
