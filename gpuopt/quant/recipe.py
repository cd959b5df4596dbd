"""Recipes: which formats each product of a Linear uses."""

import functools
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpuopt.quant.formats import FLOAT, FORMATS, Format, get_format
from gpuopt.runtime.checks import check_choice, check_flag

PRODUCTS = ("forward", "input_grad", "weight_grad")
BITNET = "bitnet"  # a name that only `convert` takes: it stands for another layer, and for no `Recipe`
BF16, AUTO = "bf16", "auto"  # names that only `convert` takes
PATHS = ("scaled_mm", "triton", "bf16", "reference")  # each steps down to the next
_FP4_OPTIONS = ("stochastic_rounding", "hadamard")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a Linear quantizes. A product takes its two operands' formats, or None to stay in high precision.

    The two are of one family: MX, NVFP4 or block FP8. Products may differ.

    Attributes:
        forward: Formats of X and W in Y = X W^T.
        input_grad: Formats of dY and W in dX = dY W.
        weight_grad: Formats of dY and X in dW = dY^T X.
        folded: For MX products, True keeps one scale per line, which FP8 tensor cores can use; False keeps every
            block's own. "local" folds too, but keeps a scale for every 256 elements of a first operand in MXFP8.
            None is "local" on Hopper and Ada, and False elsewhere.
        requantize_weight: True quantizes W again in backward, to the same bits, and saves no copy of it.
            None saves one only of a trained, unsharded weight that is parametrized or whose copy is FP4.
        stochastic_rounding: Round dY stochastically wherever it is FP4.
        hadamard: Rotate each block of tokens in dW's operands, if both are FP4.
        scale_rounding: For block FP8, "up" gives power-of-two scales and "none" free ones.
        path: What multiplies: PyTorch's "scaled_mm", gpuopt's "triton" kernels, those on "bf16" tensor cores, or the
            plain PyTorch "reference". A product that this one cannot take gets the next that can. None is "scaled_mm"
            on Blackwell, and "triton" elsewhere.
    """

    forward: tuple[str, str] | None = ("mxfp8", "mxfp8")
    input_grad: tuple[str, str] | None = ("mxfp8", "mxfp8")
    weight_grad: tuple[str, str] | None = ("mxfp8", "mxfp8")
    folded: bool | Literal["local"] | None = None
    requantize_weight: bool | None = None
    stochastic_rounding: bool = False
    hadamard: bool = False
    scale_rounding: str = "up"
    path: str | None = None

    def __post_init__(self) -> None:
        formats: list[Format] = []
        for product in PRODUCTS:
            pair = _checked_formats(product, getattr(self, product))
            object.__setattr__(self, product, tuple([format.name for format in pair]) or None)  # and not an alias
            formats += pair
        if not (isinstance(self.folded, bool | None) or self.folded == "local"):
            raise TypeError(f"folded must be True, False, 'local' or None; got {self.folded!r}")
        if not isinstance(self.requantize_weight, bool | None):
            raise TypeError(f"requantize_weight must be True, False or None; got {self.requantize_weight!r}")
        for option in _FP4_OPTIONS:
            value = getattr(self, option)
            check_flag(option, value)
            if value and not any(format.is_fp4 for format in formats):
                raise ValueError(f"{option} must be False in a recipe with no FP4 format; got True")
        check_choice("scale_rounding", self.scale_rounding, FLOAT.roundings)
        if self.scale_rounding != "up" and not any(format.scale is FLOAT for format in formats):
            raise ValueError(f"scale_rounding must be 'up' in a recipe with no block FP8; got {self.scale_rounding!r}")
        if self.path is not None:
            check_choice("path, unless it is None,", self.path, PATHS)

    @staticmethod
    def named(name: str, **changes: Any) -> "Recipe":
        """The recipe that a name stands for, with some of its fields changed."""
        check_choice("name", name, RECIPES)
        return replace(RECIPES[name], **changes)


def _checked_formats(product: str, names: object) -> list[Format]:
    if names is None:
        return []
    if not (isinstance(names, tuple) and len(names) == 2):
        raise TypeError(f"{product} must be a tuple of two format names, or None; got {names!r}")
    first, second = (get_format(name, f"each format in {product}") for name in names)
    if first.scale is not second.scale:
        partners = ", ".join(repr(name) for name, format in FORMATS.items() if format.scale is first.scale)
        raise ValueError(f"{product} must pair {first.name!r} with one of {partners}; got {second.name!r}")
    return [first, second]


def _with_square_weights(lines: str, squares: str, **options: Any) -> Recipe:
    """W has square blocks, so that forward and backward see the same values of it."""
    return Recipe(forward=(lines, squares), input_grad=(lines, squares), weight_grad=(lines, lines), **options)


_MXFP4 = _with_square_weights("mxfp4", "mxfp4-32x32", stochastic_rounding=True, hadamard=True)
HIGH_PRECISION = Recipe(forward=None, input_grad=None, weight_grad=None)
RECIPES = {
    "mxfp8": Recipe(),
    "mxfp8-exact": Recipe(folded=False),
    "mxfp8-folded": Recipe(folded=True),
    "mxfp8-local": Recipe(folded="local"),
    "mxfp4": _MXFP4,
    "mxfp4-exact": replace(_MXFP4, folded=False),
    "mxfp4-folded": replace(_MXFP4, folded=True),
    "nvfp4": _with_square_weights("nvfp4", "nvfp4-16x16", stochastic_rounding=True, hadamard=True),
    "fp8-block": _with_square_weights("fp8-1x128", "fp8-128x128"),
}


def get_recipe(recipe: str | Recipe, others: tuple[str, ...] = ()) -> Recipe:
    """`others` are names that the caller has dealt with, and that an error should list."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str) and recipe == BITNET:
        raise ValueError(
            f"recipe must be a block-scaled one here; got {BITNET!r}. Use gpuopt.BitLinear, or gpuopt.convert on a "
            "model that is not converted"
        )
    check_choice("recipe, unless it is a gpuopt.Recipe,", recipe, (*RECIPES, *others))
    return RECIPES[recipe]


def quantizes_all(recipe: Recipe) -> bool:
    return recipe.forward is not None and recipe.input_grad is not None and recipe.weight_grad is not None


def quantizes_none(recipe: Recipe) -> bool:
    return recipe.forward is None and recipe.input_grad is None and recipe.weight_grad is None


def requantizes(recipe: Recipe, sharded: bool, trained: bool, computed: bool) -> bool:
    """Saved FP8 copies would add half to the weights' memory, and any would outlive every layer's gathered weight.

    A computed weight is itself new memory, and larger than its copy.
    """
    if recipe.requantize_weight is not None:
        return recipe.requantize_weight
    return sharded or not trained or not (computed or (recipe.input_grad and FORMATS[recipe.input_grad[1]].is_fp4))


def may_scan(recipe: Recipe, formats: tuple[str, str] | None) -> bool:
    """Whether on some device the second of a product's operands has line scales, and so needs its lines' amax."""
    return formats is not None and recipe.folded is not False and FORMATS[formats[1]].is_mxfp8


def recipe_label(recipe: Recipe) -> str:
    """The recipe as a user would write it: its name if it has one."""
    return next((repr(name) for name, named in RECIPES.items() if named == recipe), repr(recipe))


def to_text(recipe: Recipe) -> str:
    """The recipe's arithmetic as a string, since an op's schema cannot hold a dataclass.

    Exported programs keep this string, so an option is written only where it differs from its default.
    """
    products = ["*".join(getattr(recipe, product) or ()) for product in PRODUCTS]
    options = [option for option in _FP4_OPTIONS if getattr(recipe, option)]
    options += ["free"] * (recipe.scale_rounding == "none") + ([recipe.path] if recipe.path else [])
    return ",".join([*products, str(recipe.folded), *options])


@functools.cache
def from_text(text: str) -> Recipe:
    parts = text.split(",")
    fields: dict[str, Any] = {option: option in parts for option in _FP4_OPTIONS}
    for product, names in zip(PRODUCTS, parts, strict=False):
        fields[product] = tuple(names.split("*")) if names else None
    fields["folded"] = {"True": True, "False": False, "None": None, "local": "local"}[parts[3]]
    fields["path"] = next((path for path in PATHS if path in parts), None)
    return Recipe(**fields, scale_rounding="none" if "free" in parts else "up")
