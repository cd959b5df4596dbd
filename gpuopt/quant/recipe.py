"""Recipes: which formats each product of a Linear uses."""

import functools
from dataclasses import dataclass

from gpuopt.quant.formats import get_format
from gpuopt.runtime.checks import check_choice

_PRODUCTS = ("forward", "input_grad", "weight_grad")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a Linear quantizes. A product takes its two operands' formats, or None to stay in high precision.

    Attributes:
        forward: Formats of X and W in Y = X W^T.
        input_grad: Formats of dY and W in dX = dY W.
        weight_grad: Formats of dY and X in dW = dY^T X.
        folded: True keeps one scale per line, which FP8 tensor cores can use; False keeps every block's own.
            None folds on Hopper and Ada only.
        requantize_weight: True quantizes W again in backward, to the same bits, and saves no copy of it.
            None does so for frozen weights and under FSDP.
    """

    forward: tuple[str, str] | None = ("mxfp8", "mxfp8")
    input_grad: tuple[str, str] | None = ("mxfp8", "mxfp8")
    weight_grad: tuple[str, str] | None = ("mxfp8", "mxfp8")
    folded: bool | None = None
    requantize_weight: bool | None = None

    def __post_init__(self) -> None:
        for product in _PRODUCTS:
            formats = getattr(self, product)
            if formats is not None and not (isinstance(formats, tuple) and len(formats) == 2):
                raise TypeError(f"{product} must be a tuple of two format names, or None; got {formats!r}")
            for name in formats or ():
                get_format(name, f"each format in {product}")
        for option in ("folded", "requantize_weight"):
            value = getattr(self, option)
            if value is not None and not isinstance(value, bool):
                raise TypeError(f"{option} must be True, False or None; got {value!r}")


RECIPES = {"mxfp8": Recipe(), "mxfp8-exact": Recipe(folded=False), "mxfp8-folded": Recipe(folded=True)}


def get_recipe(recipe: str | Recipe) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    check_choice("recipe, unless it is a gpuopt.Recipe,", recipe, RECIPES)
    return RECIPES[recipe]


def recipe_label(recipe: Recipe) -> str:
    """The recipe as a user would write it: its name if it has one."""
    return next((repr(name) for name, named in RECIPES.items() if named == recipe), repr(recipe))


def to_text(recipe: Recipe) -> str:
    """The recipe's arithmetic as a string, since an op's schema cannot hold a dataclass."""
    products = ["*".join(getattr(recipe, product) or ()) for product in _PRODUCTS]
    return ",".join([*products, str(recipe.folded)])


@functools.cache
def from_text(text: str) -> Recipe:
    *products, folded = text.split(",")
    forward, input_grad, weight_grad = (product.partition("*")[::2] if product else None for product in products)
    fold = {"True": True, "False": False, "None": None}[folded]
    return Recipe(forward=forward, input_grad=input_grad, weight_grad=weight_grad, folded=fold)
