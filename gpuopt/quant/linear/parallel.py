"""The Linear on DTensors. Each process quantizes its own shards, so no scale is ever communicated."""

from collections.abc import Callable
from typing import Any

import torch

from gpuopt.quant.linear.node import Projection
from gpuopt.runtime.dtensor import choose_split, from_local, guarded, place, to_local


def parallel_linear(multiply: Callable[..., torch.Tensor], x: Any, layer: Projection) -> torch.Tensor:
    """The weight stays where it is, and the input moves to meet it."""
    weight, bias, recipe = layer[:3]
    assert weight is not None
    mesh, tokens = x.device_mesh, tuple(range(x.dim() - 1))
    inner, outer = x.dim() - 1, x.dim()  # the axes of the in-features and the out-features
    x_axes, w_axes, y_axes = (*tokens, inner), (outer, inner), (*tokens, outer)
    split = chosen = choose_split([(weight, w_axes), (x, x_axes)])
    # Replicas that each rounded dY by their own seed would drift apart, so they share the work instead.
    shared = recipe.stochastic_rounding and None in chosen
    if shared:
        split = [outer if axis is None else axis for axis in chosen]

    if bias is not None:
        # Where the in-features are split, every process sees all of dY and so finds the bias's whole gradient.
        bias = to_local(bias, (outer,), [None if axis == inner else axis for axis in split])
        if any(axis == inner and rank != 0 for axis, rank in zip(split, mesh.get_coordinate(), strict=True)):
            bias = bias - bias.detach()  # only the first adds it to its partial sum

    local = multiply(to_local(x, x_axes, split), layer._replace(weight=to_local(weight, w_axes, split), bias=bias))
    y = from_local(local, mesh, (*x.shape[:-1], weight.shape[0]), y_axes, split)
    y = place(y, y_axes, chosen) if shared else y
    return guarded(y, weight, x if recipe.weight_grad is None else None)
