"""What `convert` or `freeze` did."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gpuopt.models.fusing import describe_node, find_nodes, node_obstacle
from gpuopt.models.loss import has_fused_loss
from gpuopt.models.survey import features_of
from gpuopt.nn.norm import FusableNorm

# The width of the square layer that breaks even with bf16 on an H100, given many tokens and no wait for the host.
# Casts grow with the sum of a layer's sizes and products with their product, so others go by their harmonic mean.
_BREAK_EVEN_WIDTH = 1600


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The outcome of `convert` or `freeze`. Print it for a summary.

    Attributes:
        converted: Each converted layer's path on its present device, or its frozen format, by qualified name.
        skipped: The reason why each other Linear was left alone, by qualified name.
        heads: The qualified names of the output heads: one for most models.
        converted_parameters: Elements in the converted layers' parameters.
        total_parameters: Elements in all the model's parameters.
        fused: What each swapped norm or activation, and each parent that fuses its children, now runs.
        unfused: The reason for each RMSNorm that was not swapped, and each known parent that cannot fuse at present.
        too_small: The converted layers that are too narrow to run faster than in bfloat16 at any token count.
    """

    converted: dict[str, str]
    skipped: dict[str, str]
    heads: tuple[str, ...]
    converted_parameters: int
    total_parameters: int
    fused: dict[str, str] = field(default_factory=dict)
    unfused: dict[str, str] = field(default_factory=dict)
    too_small: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"fused": {}, "unfused": {}} | state)  # an earlier release's pickle lacks them

    def __repr__(self) -> str:
        share = self.converted_parameters / max(self.total_parameters, 1)
        count = f"{len(self.converted)} of {len(self.converted) + len(self.skipped)}"
        lines = [f"Converted {count} Linear layers, holding {share:.1%} of the parameters."]
        lines += summarize(self.converted, "converted, ") + summarize(self.skipped, "skipped, ")
        lines += summarize(self.fused, "fused, ") + summarize(self.unfused, "not fused, ")
        lines += summarize(dict.fromkeys(self.too_small, "too small to gain speed"))
        lines.append(f"  output head: {', '.join(map(shown, self.heads)) or 'none found'}")
        return "\n".join(lines)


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
        reasons = [reason for _, layers, _ in nodes if (reason := node_obstacle(layers))]
        if reasons:
            unfused[name] = reasons[0]
            continue
        fused[name] = "; ".join(map(describe_node, nodes))
        for _, layers, activation in nodes:  # layers that share their input count as one
            readers = layers if activation is None else layers[:-1]
            sizes |= dict.fromkeys(readers, (features_of(readers[0])[0], sum(features_of(r)[1] for r in readers)))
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


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def shown(name: str) -> str:
    return name or "(the model itself)"


def summarize(outcomes: dict[str, str], prefix: str = "") -> list[str]:
    """A line for each outcome, with names that differ only in their indices merged into one."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, outcome in outcomes.items():
        groups[outcome][re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    lines = []
    for outcome, group in groups.items():
        merged = [shown(names[0]) if len(names) == 1 else f"{key} (x{len(names)})" for key, names in group.items()]
        lines.append(f"  {prefix}{outcome}: {', '.join(merged)}")
    return lines
