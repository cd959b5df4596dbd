"""What `convert` did."""

import re
from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, repr=False)
class Report:
    """The outcome of `convert`. Print it for a summary.

    Attributes:
        converted: The path that each converted layer takes on its present device, by qualified name.
        skipped: The reason why each other Linear was left alone, by qualified name.
        heads: The qualified names of the output heads: one for most models.
        converted_parameters: Elements in the converted layers' parameters.
        total_parameters: Elements in all the model's parameters.
    """

    converted: dict[str, str]
    skipped: dict[str, str]
    heads: tuple[str, ...]
    converted_parameters: int
    total_parameters: int

    def __repr__(self) -> str:
        share = self.converted_parameters / max(self.total_parameters, 1)
        count = f"{len(self.converted)} of {len(self.converted) + len(self.skipped)}"
        lines = [f"Converted {count} Linear layers, holding {share:.1%} of the parameters."]
        lines += summarize(self.converted, "converted, ") + summarize(self.skipped, "skipped, ")
        lines.append(f"  output head: {', '.join(map(_shown, self.heads)) or 'none found'}")
        return "\n".join(lines)


def _shown(name: str) -> str:
    return name or "(the model itself)"


def summarize(outcomes: dict[str, str], prefix: str = "") -> list[str]:
    """A line for each outcome, with names that differ only in their indices merged into one."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, outcome in outcomes.items():
        groups[outcome][re.sub(r"(?<![^.])\d+(?![^.])", "*", name)].append(name)
    return [
        f"  {prefix}{outcome}: "
        + ", ".join(
            _shown(names[0]) if len(names) == 1 else f"{pattern} (x{len(names)})" for pattern, names in group.items()
        )
        for outcome, group in groups.items()
    ]
