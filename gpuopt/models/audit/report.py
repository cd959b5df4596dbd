"""What `audit` found."""

import glob
import statistics
from dataclasses import dataclass

from gpuopt.models.audit.advice import HIGH_PRECISION, Advice
from gpuopt.models.audit.measure import ProductAudit
from gpuopt.models.report import shown, summarize
from gpuopt.quant.recipe import PRODUCTS, Recipe, recipe_label

_WORST_SHOWN = 3
_ADVICE_SHOWN = 10


@dataclass(frozen=True, kw_only=True, repr=False)
class AuditReport:
    """The outcome of `audit`. Print it for a summary.

    Attributes:
        layers: By qualified name and then by product ("forward", "input_grad", "weight_grad"), the figures. A product
            is absent if the recipe leaves it in high precision, if no gradient needs it, or if it is in `unmeasured`.
        unmeasured: By qualified name, why some or all of a layer's products have no figures.
    """

    layers: dict[str, dict[str, ProductAudit]]
    unmeasured: dict[str, str]
    _advice: dict[str, Advice]
    _converted: frozenset[str]
    _measured_under: tuple[Recipe, ...]

    @property
    def skip(self) -> tuple[str, ...]:
        """Patterns for `convert(skip=...)`: the unconverted layers that should stay so."""
        return tuple(glob.escape(name) for name in self._advice if self._stays_unconverted(name))

    @property
    def recipes(self) -> dict[str, Recipe]:
        """By qualified name, the recipe to assign to each other flagged layer once it is converted."""
        return {name: advice.recipe for name, advice in self._advice.items() if not self._stays_unconverted(name)}

    @property
    def reasons(self) -> dict[str, str]:
        """By qualified name, why each layer in `skip` or `recipes` was flagged."""
        return {name: advice.reason for name, advice in self._advice.items()}

    def _stays_unconverted(self, name: str) -> bool:
        return self._advice[name].recipe == HIGH_PRECISION and name not in self._converted

    def __repr__(self) -> str:
        recipes = self._measured_under
        under = recipe_label(recipes[0]) if len(recipes) == 1 else f"{len(recipes)} recipes"
        count = f"{len(self.layers)} layer{'s' * (len(self.layers) != 1)}"
        lines = [f"Audited {count} under {under}.", *self._table(), *self._worst()]
        if self.unmeasured:
            lines += ["Not measured:", *summarize(self.unmeasured)]
        return "\n".join(lines + self._advice_lines())

    def _table(self) -> list[str]:
        rows = [["median / worst", "error", "flushed", "clipped", "folding", "folding, worst line"]]
        for product in PRODUCTS:
            found = [figures[product] for figures in self.layers.values() if product in figures]
            lines = [max(one.folding_row or 0, one.folding_column or 0) for one in found if one.folding is not None]
            columns = (
                _spread([one.error for one in found], ".1%"),
                _spread([max(one.flushed) for one in found], ".1%"),
                _spread([max(one.clipped) for one in found], ".1%"),
                _spread([one.folding for one in found if one.folding is not None], ".0e"),
                _spread(lines, ".0e"),
            )
            rows += [[product, *columns]] if found else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if self.layers else []

    def _worst(self) -> list[str]:
        errors = [
            max((found.error, product, name) for product, found in figures.items())
            for name, figures in self.layers.items()
        ]
        worst = sorted(errors, reverse=True)[:_WORST_SHOWN]
        lines = [f"  {shown(name)}: {product} {error:.1%}" for error, product, name in worst]
        return ["Largest errors:", *lines] if lines else []

    def _advice_lines(self) -> list[str]:
        if not self._advice:
            return ["Advice: nothing that was measured needs a change."]
        lines = ["Advice (in .skip and .recipes):"]
        for name, advice in sorted(self._advice.items(), key=lambda item: item[1].recipe != HIGH_PRECISION):
            action = "stop quantizing" if advice.recipe == HIGH_PRECISION else "run exact"
            lines.append(f"  {'skip' if self._stays_unconverted(name) else action} {shown(name)}: {advice.reason}")
        hidden = len(self._advice) - _ADVICE_SHOWN
        return lines if hidden <= 0 else [*lines[:-hidden], f"  and {hidden} more, in .reasons"]


def _spread(values: list[float], style: str) -> str:
    return f"{statistics.median(values):{style}} / {max(values):{style}}" if values else "-"
