"""Deciding whether Linears can run as one fused node, and running them so."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gpuopt.quant.fused.op import fused
from gpuopt.quant.fused.plan import Layer, Norm, Plan
from gpuopt.quant.linear.op import seed_for
from gpuopt.quant.recipe import Recipe, quantizes_all, requantizes
from gpuopt.runtime.autocast import autocast_dtype
from gpuopt.runtime.checks import is_local_float
from gpuopt.runtime.library import refuse_transforms

Tensor = torch.Tensor


class Member(NamedTuple):
    """A Linear that is offered to a fused node."""

    weight: Tensor
    bias: Tensor | None
    recipe: Recipe
    sharded: bool
    reused: tuple[Tensor, ...]


def _reads(member: Member, x: Tensor, features: int, dtype: torch.dtype | None) -> bool:
    """Whether `mx_linear` would take an input of this width on x's device, and of `dtype` if that is given."""
    weight, bias = member[:2]
    for tensor in (weight,) if bias is None else (weight, bias):
        if not is_local_float(tensor) or tensor.device != x.device or dtype not in (None, tensor.dtype):
            return False
    return weight.dim() == 2 and weight.shape[1] == features and (bias is None or bias.shape == weight.shape[:1])


def try_fused(
    x: Tensor,
    members: Sequence[Member],
    activation: str | None = None,
    norm: tuple[Tensor | None, Norm] | None = None,
) -> Sequence[Tensor] | None:
    """The outputs that `Plan` describes, given any norm's weight and options.

    None if the layers do not fit together or do not fit x. Called one by one they then run, or say what is wrong.
    """
    recipe = members[0].recipe
    if not (quantizes_all(recipe) and is_local_float(x) and x.dim() > 0) or torch.jit.is_tracing():
        return None
    norm_weight, options = norm or (None, None)
    if norm_weight is not None and not (
        is_local_float(norm_weight) and norm_weight.device == x.device and norm_weight.shape == x.shape[-1:]
    ):
        return None
    autocast, dtype = autocast_dtype(x), x.dtype if options is None else options.dtype
    plan = Plan(recipe, autocast or dtype, options, activation)
    readers = plan.readers(len(members))
    for index, member in enumerate(members):
        features = x.shape[-1] if index < readers else members[0].weight.shape[0]
        if not _reads(member, x, features, None if autocast else dtype):
            return None
        if member.recipe is not recipe and member.recipe != recipe:
            return None
    if activation is not None and members[0].weight.shape != members[readers - 1].weight.shape:
        return None

    refuse_transforms("MXLinear")
    reusing = all([len(member.reused) > 0 for member in members])
    layers = [
        Layer(*member[:2], seed_for(x) if recipe.stochastic_rounding else None, member.reused if reusing else ())
        for member in members
    ]
    requantize = [requantizes(recipe, member.sharded, member.weight.requires_grad) for member in members]
    return fused(x, norm_weight, layers, plan, requantize)
