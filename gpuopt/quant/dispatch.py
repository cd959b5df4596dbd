"""What a recipe gets on a device: the arithmetic and tensor cores of each product, and the encoding of each copy."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from gpuopt.quant.formats import E5M2, FLOAT, FORMATS, MX, Format
from gpuopt.quant.operand import Encoding
from gpuopt.quant.recipe import PRODUCTS, Recipe
from gpuopt.runtime.device import Device


@dataclass(frozen=True)
class Path:
    arithmetic: str  # "local", "folded", "exact" or "native", which is exact too
    cores: str | None  # None where the reference runs
    decoded: bool  # operands are multiplied as bfloat16 values, not as codes
    by_torch: bool = False  # `scaled_mm` multiplies, unless it refuses a shape or a dtype

    @property
    def folds(self) -> bool:
        return self.arithmetic in ("local", "folded")

    def __str__(self) -> str:
        cores = f"{self.cores} tensor cores" if self.cores else "PyTorch reference"
        return f"{self.arithmetic} ({cores}{', by scaled_mm' * self.by_torch})"


def torch_multiplies(device: Device, first: Format, second: Format, folded: bool) -> bool:
    """Whether `scaled_mm` is in use, and has this pair on this card. `folded` is a scale for each line of both."""
    if not device.scaled_mm:
        return False
    if folded:
        return device.has_fp8 and second.element is not E5M2
    if first.scale is FLOAT:
        return device.has_fp8 and device.capability == 90
    if first.element is not second.element or first.element is E5M2:
        return False
    return device.capability // 10 == 10 if first.is_mxfp4 else device.capability >= 100


def torch_writes(device: Device, first: Format, folded: bool, width: int, dtype: torch.dtype) -> bool:
    """Whether `scaled_mm` gives a result like this, from a pair that it multiplies."""
    only_bfloat16 = device.capability != 90 if folded else first.is_mxfp4
    return width % 16 == 0 and (dtype == torch.bfloat16 or not only_bfloat16)


def choose_path(device: Device, recipe: Recipe, formats: tuple[str, str]) -> Path:
    """The path of the product that `recipe` gives these formats.

    Hopper and Ada have FP8 tensor cores that take no block scales, so they fold MX unless told not to. `scaled_mm` has
    no local scales.
    """
    (first, second), is_open = (FORMATS[name] for name in formats), recipe.folded is None
    folded = first.scale is MX and (device.has_fp8 and device.capability < 100 if is_open else bool(recipe.folded))
    is_local = first.is_mxfp8 and (not device.scaled_mm if is_open else recipe.folded == "local")
    arithmetic = "exact" if not folded else "local" if is_local else "folded"
    suits_fp8 = folded or first.scale is FLOAT
    if not device.has_kernels:
        return Path(arithmetic, None, decoded=not suits_fp8)
    by_torch = arithmetic != "local" and torch_multiplies(device, first, second, folded)
    if suits_fp8 and device.has_fp8:
        return Path(arithmetic, "FP8", False, by_torch)
    # For FP8 beside FP4, Triton has no block-scaled instruction on sm_120.
    if by_torch or (not suits_fp8 and device.has_block_scaling and first.is_fp4 == second.is_fp4):
        return Path("native", "block-scaled", False, by_torch)
    # bfloat16 cannot hold a code times a free scale, so the matmul decodes the codes and scales its partial sums.
    return Path(arithmetic, "bf16", decoded=not (first.scale is FLOAT and recipe.scale_rounding == "none"))


def _path_of_result(device: Device, recipe: Recipe, formats: tuple[str, str], width: int, dtype: torch.dtype) -> Path:
    path = choose_path(device, recipe, formats)
    if not path.by_torch or torch_writes(device, FORMATS[formats[0]], path.folds, width, dtype):
        return path
    is_decoded = path.arithmetic == "native" and not device.has_block_scaling
    return Path("exact", "bf16", True) if is_decoded else replace(path, by_torch=False)


def describe_paths(
    device: Device, recipe: Recipe, shape: Sequence[int] = (0, 0), dtype: torch.dtype = torch.bfloat16
) -> str:
    """The path of a recipe's quantized products, or that of each if they differ.

    The shape and the dtype are the weight's. A float32 one is taken to run under autocast.
    """
    narrow = torch.bfloat16 if dtype == torch.float32 else dtype
    results = zip(PRODUCTS, ((shape[0], narrow), (shape[1], narrow), (shape[1], dtype)), strict=True)
    paths = {
        product: str(_path_of_result(device, recipe, formats, *result))
        for product, result in results
        if (formats := getattr(recipe, product))
    }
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
    folded, swizzled = path.folds and not local, path.arithmetic == "native"
    rounding = recipe.scale_rounding if format.scale is FLOAT else format.scale.roundings[0]
    if format.is_mxfp8:
        stored = Encoding(format, rounding, folded=folded, local=local, swizzled=swizzled)
        read = replace(stored, decoded=True) if path.decoded else stored
        return Stages(stored, read, read)
    stochastic &= format.is_fp4
    read = stored = Encoding(format, rounding, stochastic=stochastic, hadamard=hadamard, swizzled=swizzled)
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
