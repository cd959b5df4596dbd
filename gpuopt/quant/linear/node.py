"""Putting a node together from its layers, and deciding which copies its forward makes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gpuopt.quant.cast import cast, draw_seed
from gpuopt.quant.dispatch import choose_encodings
from gpuopt.quant.linear.op import run_node
from gpuopt.quant.linear.spec import Spec
from gpuopt.quant.operand import name_copy
from gpuopt.quant.recipe import Recipe, requantizes
from gpuopt.runtime.device import describe
from gpuopt.runtime.library import is_training
from gpuopt.runtime.plan import Tensors

Tensor = torch.Tensor


class Projection(NamedTuple):
    """A Linear that is offered to a node."""

    weight: Tensor
    bias: Tensor | None
    recipe: Recipe
    sharded: bool = False  # the weight has been gathered from shards
    copies: Tensors | None = None  # of the weight, if `quantize_weight` has made them beforehand


def quantize_weight(weight: Tensor, recipe: Recipe) -> Tensors:
    device = describe(weight.device)
    encodings = choose_encodings(device, recipe)
    copies = cast(device, weight.detach(), encodings.w_rows.stored, encodings.w_columns.stored)
    return name_copy("rows", copies.rows) | name_copy("columns", copies.columns)


def project(
    spec: Spec, x: Tensor, projections: Sequence[Projection], norm_weight: Tensor | None = None
) -> Sequence[Tensor]:
    """The results, from checked arguments, making only the column copies that some gradient will read."""
    recipe, inputs = spec.recipe, {"x": x} if norm_weight is None else {"x": x, "norm.weight": norm_weight}
    # Drawn under no_grad too, or a reentrant checkpoint's two passes would give a later dropout different masks.
    draws = recipe.stochastic_rounding and (torch.compiler.is_compiling() or not torch.is_inference_mode_enabled())
    for index, (weight, bias, _, _, copies) in enumerate(projections):
        inputs[f"{index}.weight"] = weight
        if bias is not None:
            inputs[f"{index}.bias"] = bias
        if draws:
            inputs[f"{index}.seed"] = draw_seed(x.device)
        if copies is not None:
            inputs.update({f"{index}.weight.{name}": part for name, part in copies.items()})

    copied = []
    if is_training():
        needs = [name for name, tensor in inputs.items() if tensor.requires_grad]
        if recipe.weight_grad is not None and spec.norm is None and spec.trains_reader(needs):
            copied.append("x")
        for index, (weight, _, _, sharded, copies) in enumerate(projections):
            saves = recipe.input_grad is not None and not requantizes(recipe, sharded, weight.requires_grad)
            if saves and copies is None and spec.passes_on(index, needs):
                copied.append(f"{index}.weight")
    return run_node(spec, tuple(copied), inputs)
