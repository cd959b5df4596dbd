"""`mx_linear`: checking the arguments and settling the output dtype."""

import torch

from gpuopt.quant.linear.op import linear
from gpuopt.quant.linear.parallel import parallel_linear
from gpuopt.quant.recipe import Recipe, get_recipe, requantizes
from gpuopt.runtime.autocast import autocast_dtype
from gpuopt.runtime.checks import check_companion, check_dtype, check_float_or_dtensor
from gpuopt.runtime.library import refuse_transforms


def mx_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *, recipe: str | Recipe = "mxfp8"
) -> torch.Tensor:
    """`F.linear` with the operands of its forward and backward products quantized as `recipe` says.

    The tensors are all local, or all DTensors on one mesh.

    Args:
        x: Input, [..., in_features].
        weight: [out_features, in_features], in high precision. It is quantized afresh on every call.
        bias: [out_features], added in float32.
        recipe: "mxfp8" or "mxfp4", either with "-exact" or "-folded"; "nvfp4"; "fp8-block"; or a `Recipe`.
    """
    return checked_linear(x, weight, bias, get_recipe(recipe), sharded=False)


def checked_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, recipe: Recipe, sharded: bool
) -> torch.Tensor:
    """`mx_linear`, for a caller that knows whether the weight has been gathered from shards."""
    refuse_transforms("mx_linear")
    run = parallel_linear if check_float_or_dtensor("x", x) else linear
    dtype = check_linear(x, weight, bias)
    return run(x, weight, bias, recipe, dtype, requantizes(recipe, sharded, weight.requires_grad))


def check_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.dtype:
    """Require a weight and a bias that fit x. Returns the dtype of the output."""
    autocast = autocast_dtype(x)
    _check_parameter("weight", weight, x, autocast)
    if weight.dim() != 2:
        raise ValueError(f"weight must have shape [out_features, in_features]; got {list(weight.shape)}")
    out_features, in_features = weight.shape
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise ValueError(f"x must have shape [..., {in_features}] to match the weight; got {list(x.shape)}")
    if bias is not None:
        _check_parameter("bias", bias, x, autocast)
        if bias.shape != (out_features,):
            raise ValueError(f"bias must have shape [{out_features}] to match the weight; got {list(bias.shape)}")
    # Under autocast the operands are quantized as they are: rounding them to 16 bits first would only lose.
    return autocast or x.dtype


def _check_parameter(argument: str, value: torch.Tensor, x: torch.Tensor, autocast: torch.dtype | None) -> None:
    check_companion(argument, value, "x", x)
    if autocast is None:
        check_dtype(argument, value, "x", x, ", outside autocast")
