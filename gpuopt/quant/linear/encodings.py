"""How each of a Linear's six copies is encoded, for a recipe on a device."""

import functools
from dataclasses import replace
from typing import NamedTuple

from gpuopt.quant.formats import FLOAT, FORMATS, Format
from gpuopt.quant.operand import Encoding
from gpuopt.quant.path import Path, choose_path
from gpuopt.quant.recipe import Recipe
from gpuopt.runtime.device import Device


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


def _stages(format: Format, path: Path, recipe: Recipe, stochastic: bool, hadamard: bool) -> Stages:
    folded = path.arithmetic == "folded"
    rounding = recipe.scale_rounding if format.scale is FLOAT else format.scale.roundings[0]
    if format.is_mxfp8:
        stored = Encoding(format, rounding, folded=folded)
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
        return _stages(first, path, recipe, stochastic, hadamard), _stages(second, path, recipe, False, hadamard)

    return Encodings(
        *product(recipe.forward, False, False),
        *product(recipe.input_grad, recipe.stochastic_rounding, False),
        *product(recipe.weight_grad, recipe.stochastic_rounding, recipe.hadamard),
    )
