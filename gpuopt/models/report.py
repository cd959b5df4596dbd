"""What `convert` or `freeze` did."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from torch import nn

from gpuopt.nn.frozen import Frozen
from gpuopt.nn.recipe import WithRecipe
from gpuopt.runtime import compat
from gpuopt.runtime.device import describe


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The outcome of `convert` or `freeze`. Print it for a summary.

    Attributes:
        converted: Each converted layer's path on its present device, or its frozen format, by qualified name.
        skipped: The reason why each other layer was left alone, by qualified name.
        heads: The qualified names of the output heads: one for most models.
        converted_parameters: Elements in the converted layers' parameters.
        total_parameters: Elements in all the model's parameters.
        fused: What each swapped norm or activation, and each fused module, now runs.
        unfused: The reason for each norm that was not swapped, and each block or module that does not fuse.
        too_small: The converted layers that are too narrow to run faster than in bfloat16 at any token count.
        head_is_guess: Nothing was recorded or declared, so the last Linear was taken for the head.
        left_alone: What each large weight that is not a Linear's is, by qualified name.
        experts: The names in `converted` and `skipped` that hold experts. The others are Linears.
        slowdowns: What costs speed on a GPU, if anything: a release, the card, or a path that failed its check.
    """

    converted: dict[str, str]
    skipped: dict[str, str]
    heads: tuple[str, ...]
    converted_parameters: int
    total_parameters: int
    fused: dict[str, str] = field(default_factory=dict)
    unfused: dict[str, str] = field(default_factory=dict)
    too_small: tuple[str, ...] = ()
    head_is_guess: bool = False
    left_alone: dict[str, str] = field(default_factory=dict)
    experts: tuple[str, ...] = ()
    slowdowns: tuple[str, ...] = field(default_factory=compat.slowdowns)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle lacks these."""
        vars(self).update({"fused": {}, "unfused": {}, "left_alone": {}, "slowdowns": ()} | state)

    def __repr__(self) -> str:
        share = self.converted_parameters / max(self.total_parameters, 1)
        experts = sum(name in self.converted for name in self.experts)
        linears = len(self.converted) + len(self.skipped) - len(self.experts)
        count = f"{len(self.converted) - experts} of {linears} Linear layers"
        count += f" and {experts} layer{'s' * (experts != 1)} of experts" * bool(self.experts)
        lines = [f"Converted {count}, holding {share:.1%} of the parameters."]
        lines += summarize(self.converted, "converted, ") + summarize(self.skipped, "skipped, ")
        lines += summarize(self.fused, "fused, ") + summarize(self.unfused, "not fused, ")
        lines += summarize(dict.fromkeys(self.too_small, "too small to gain speed"))
        lines += summarize(self.left_alone, "left alone, ")
        guess = " (a guess: it is the last Linear)" * self.head_is_guess
        lines.append(f"  output head: {', '.join(map(shown, self.heads)) or 'none found'}{guess}")
        return "\n".join(lines + [f"  slower than it could be: {slowdown}" for slowdown in self.slowdowns])


def count_parameters(module: nn.Module) -> int:
    """Frozen weights count too."""
    frozen = sum(each._count_weights() for each in module.modules() if isinstance(each, Frozen))
    return frozen + sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def slowdowns_of(layers: Iterable[nn.Module]) -> tuple[str, ...]:
    found = list(compat.slowdowns())
    for layer in layers:
        if isinstance(layer, WithRecipe):
            found += layer._gpu().slowdowns
        else:
            found += describe(next(chain(layer.buffers(), layer.parameters())).device).slowdowns
    return tuple(dict.fromkeys(found))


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
