"""Which way a call of the experts' node runs: by `scaled_grouped_mm`, by our grouped kernels, or one at a time."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from gpuopt.quant.dispatch import describe_paths
from gpuopt.quant.experts import reference
from gpuopt.quant.experts.spec import Spec
from gpuopt.quant.first_use import REFERENCE, FirstUse, random_values, with_verdict
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.linear.products import device_for
from gpuopt.quant.matmul.scaled_mm import MOST_GROUPS
from gpuopt.quant.operand import SWIZZLE_LINES
from gpuopt.quant.recipe import PRODUCTS, Recipe
from gpuopt.runtime.device import Device, backend_of, variant
from gpuopt.runtime.plan import Tensors

_backend = backend_of(__package__)
_ENDS, _SHAPE = (301, 301, 378, 518), (4, 256, 384)  # of the first-use check. One expert is idle


class Route(NamedTuple):
    backend: Any  # the launcher or the reference
    device: Device

    @property
    def is_grouped(self) -> bool:
        return self.backend is not reference

    @property
    def is_local(self) -> bool:
        return self.is_grouped and not self.device.scaled_mm

    def arithmetic(self, recipe: Recipe) -> Recipe:
        """The recipe by which a Linear would multiply as each expert does."""
        return replace(recipe, folded="local" if self.is_local else False) if self.is_grouped else recipe


def _formats(recipe: Recipe) -> set[str | None]:
    return {name for product in PRODUCTS for name in getattr(recipe, product) or [None]}


@functools.cache
def _is_mxfp8(recipe: Recipe) -> bool:
    return all(name is not None and FORMATS[name].is_mxfp8 for name in _formats(recipe))


def _has_own_kernels(device: Device, recipe: Recipe) -> bool:
    """They take MXFP8 in local arithmetic. A recipe that leaves the arithmetic open gets that on every card."""
    return device.has_kernels and _is_mxfp8(recipe) and recipe.folded in (None, "local")


def _has_torchs(device: Device, recipe: Recipe) -> bool:
    return device.scaled_mm and device.capability // 10 == 10 and not recipe.folded and _formats(recipe) == {"mxfp8"}


def _grouped(device: Device, recipe: Recipe) -> Route | None:
    if _has_torchs(device, recipe):
        return Route(_backend(device), device)
    return Route(_backend(device), variant(device, scaled_mm=False)) if _has_own_kernels(device, recipe) else None


def describe_route(device: Device, recipe: Recipe) -> str:
    if _has_torchs(device, recipe):
        return "native (block-scaled tensor cores, by scaled_mm), grouped"
    if _has_own_kernels(device, recipe):
        return f"{describe_paths(variant(device, scaled_mm=False), replace(recipe, folded='local'))}, grouped"
    return "one expert at a time"


def _problem(device: Device, where: torch.device, recipe: Recipe) -> Tensors:
    """A way with no grouped kernels runs Linears, which have a check of their own."""
    backend, device = _grouped(device, recipe) or Route(reference, REFERENCE)
    where = where if device.has_kernels else torch.device("cpu")
    generator, spec = torch.Generator().manual_seed(0), Spec(recipe, torch.bfloat16)
    shapes = {"x": (_ENDS[-1], _SHAPE[2]), "0.weight": _SHAPE, "dy": (_ENDS[-1], _SHAPE[1])}
    tensors = {name: random_values(generator, *shape).to(where) for name, shape in shapes.items()}
    tensors["ends"] = torch.tensor(_ENDS, device=where)
    tensors |= backend.forward(device, (spec, ("0.amax", "0.weight.amax")), tensors)
    grads = backend.backward(device, (spec, ("x", "0.weight")), tensors)
    return {"Y": tensors["y"], "dX": grads["x"], "dW": grads["0.weight"].flatten(0, 1)}


_device_for = FirstUse("Experts", _problem, describe_route)


def _settled(where: torch.device, recipe: Recipe) -> Device:
    return _device_for(where, recipe) if _is_mxfp8(recipe) else REFERENCE


as_settled = with_verdict(_settled)


def choose_route(
    where: torch.device, recipe: Recipe, shapes: Sequence[Sequence[int]], dtype: torch.dtype, has_bias: bool
) -> Route:
    """For a node with stacks of these shapes. PyTorch's kernel needs each expert's scales to be whole tiles."""
    device = _settled(where, recipe)
    if device.scaled_mm:
        is_tiled = all(size % SWIZZLE_LINES == 0 for shape in shapes for size in shape[1:])
        suits = is_tiled and shapes[0][0] <= MOST_GROUPS and dtype == torch.bfloat16 and not has_bias
        device = variant(device, scaled_mm=suits)
    if all(size > 0 for shape in shapes for size in shape) and (route := _grouped(device, recipe)):
        return route
    linears = device_for(where, recipe)
    return Route(reference, variant(linears, slowdowns=tuple(dict.fromkeys(device.slowdowns + linears.slowdowns))))
