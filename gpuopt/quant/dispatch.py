"""What a recipe gets on a device: the arithmetic and tensor cores of each product, and the encoding of each copy."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuopt.quant.formats import FLOAT, FORMATS, MX, Format
from gpuopt.quant.operand import Encoding
from gpuopt.quant.recipe import PRODUCTS, Recipe
from gpuopt.runtime.device import Device


@dataclass(frozen=True)
class Path:
    arithmetic: str  # "local", "folded", "exact" or "native", which is exact too
    cores: str | None  # None where the reference runs
    decoded: bool  # operands are multiplied as bfloat16 values, not as codes

    @property
    def folds(self) -> bool:
        return self.arithmetic in ("local", "folded")

    def __str__(self) -> str:
        return f"{self.arithmetic} ({f'{self.cores} tensor cores' if self.cores else 'PyTorch reference'})"


def choose_path(device: Device, recipe: Recipe, formats: tuple[str, str]) -> Path:
    """The path of the product that `recipe` gives these formats.

    Hopper and Ada have FP8 tensor cores that take no block scales, so they fold MX unless told not to.
    """
    first, second = (FORMATS[name] for name in formats)
    folded = first.scale is MX and (device.capability in (89, 90) if recipe.folded is None else recipe.folded)
    arithmetic = "exact" if not folded else "local" if first.is_mxfp8 and recipe.folded is not True else "folded"
    suits_fp8 = bool(folded) or first.scale is FLOAT
    if not device.has_kernels:
        return Path(arithmetic, None, decoded=not suits_fp8)
    if suits_fp8 and device.has_fp8:
        return Path(arithmetic, "FP8", decoded=False)
    # For FP8 beside FP4, Triton has no block-scaled instruction on sm_120.
    if not suits_fp8 and device.has_block_scaling and first.is_fp4 == second.is_fp4:
        return Path("native", "block-scaled", decoded=False)
    # bfloat16 cannot hold a code times a free scale, so the matmul decodes the codes and scales its partial sums.
    return Path(arithmetic, "bf16", decoded=not (first.scale is FLOAT and recipe.scale_rounding == "none"))


def describe_paths(device: Device, recipe: Recipe) -> str:
    """The path of a recipe's quantized products, or that of each if they differ."""
    formats = {product: getattr(recipe, product) for product in PRODUCTS}
    paths = {product: str(choose_path(device, recipe, pair)) for product, pair in formats.items() if pair}
    if len(set(paths.values())) > 1:
        return "; ".join(f"{product} {path}" for product, path in paths.items())
    return next(iter(paths.values()), "high precision")


class Stages(NamedTuple):
    """The encodings of one copy, or None in a high-precision product. Two that agree are the same object."""

    stored: Encoding | None = None  # if it is saved for backward
    cast: Encoding | None = None  # if it is multiplied at once
    read: Encoding | None = None  # by the matmul


class Encodings(NamedTuple):
    x_rows: Stages
    w_rows: Stages
    dy_rows: Stages
    w_columns: Stages
    dy_columns: Stages
    x_columns: Stages


def _stages(format: Format, path: Path, recipe: Recipe, is_first: bool, stochastic: bool, hadamard: bool) -> Stages:
    local = is_first and path.arithmetic == "local"
    folded = path.folds and not local
    rounding = recipe.scale_rounding if format.scale is FLOAT else format.scale.roundings[0]
    if format.is_mxfp8:
        stored = Encoding(format, rounding, folded=folded, local=local)
        read = replace(stored, decoded=True) if path.decoded else stored
        return Stages(stored, read, read)
    read = stored = Encoding(format, rounding, stochastic=stochastic and format.is_fp4, hadamard=hadamard)
    if folded or path.decoded:
        read = Encoding(FORMATS["mxfp8"] if folded else format, rounding, folded=folded, decoded=path.decoded)
    return Stages(stored, stored, read)


@functools.cache
def choose_encodings(device: Device, recipe: Recipe) -> Encodings:
    def product(names: tuple[str, str] | None, stochastic: bool, hadamard: bool) -> tuple[Stages, Stages]:
        if names is None:
            return Stages(), Stages()
        path, (first, second) = choose_path(device, recipe, names), (FORMATS[name] for name in names)
        hadamard = hadamard and first.is_fp4 and second.is_fp4  # it cancels only if both have it
        left = _stages(first, path, recipe, True, stochastic, hadamard)
        return left, _stages(second, path, recipe, False, False, hadamard)

    return Encodings(
        *product(recipe.forward, False, False),
        *product(recipe.input_grad, recipe.stochastic_rounding, False),
        *product(recipe.weight_grad, recipe.stochastic_rounding, recipe.hadamard),
    )
