"""From a layer's figures to what should be done about it. The manual sets each limit beside a healthy model's."""

from dataclasses import replace
from typing import NamedTuple

from gpuopt.models.audit.measure import ProductAudit
from gpuopt.quant.formats import E2M1, E4M3, E5M2, FORMATS
from gpuopt.quant.recipe import PRODUCTS, Recipe

HIGH_PRECISION = Recipe(forward=None, input_grad=None, weight_grad=None)

ERROR_LIMITS = {E4M3: 0.25, E5M2: 0.5, E2M1: 0.9}  # by a product's coarser element
# On FP8 tensor cores a folded product also carries their accumulator's error, which these must stay above.
FOLDING_LIMIT = 0.01
FOLDED_LINE_LIMIT = 0.1


class Advice(NamedTuple):
    recipe: Recipe  # what the layer should run
    reason: str


def advise(figures: dict[str, ProductAudit], recipe: Recipe, is_head: bool) -> Advice | None:
    """None for a layer that can stay as it is. A recipe that folds on some device is judged as if it folded here."""
    errors = [
        f"{product} is off by {found.exact_error:.1%}"
        for product, found in figures.items()
        if found.exact_error > max(ERROR_LIMITS[FORMATS[name].element] for name in getattr(recipe, product))
    ]
    folds = [] if recipe.folded is False else [harm for item in figures.items() if (harm := _folding_harm(*item))]
    # Folding moves a head's input gradient by less than the limit, but always the same way.
    if is_head and any(getattr(recipe, product) for product in PRODUCTS):
        return Advice(HIGH_PRECISION, "; ".join(["the output head", *errors, *folds]))
    if errors:
        return Advice(HIGH_PRECISION, "; ".join(errors))
    return Advice(replace(recipe, folded=False), "; ".join(folds)) if folds else None


def _folding_harm(product: str, found: ProductAudit) -> str | None:
    for part, change, limit in (
        ("", found.folding, FOLDING_LIMIT),
        ("a row of ", found.folding_row, FOLDED_LINE_LIMIT),
        ("a column of ", found.folding_column, FOLDED_LINE_LIMIT),
    ):
        if change is not None and change > limit:
            return f"folding moves {part}{product} by {change:.1%}"
    return None
