"""What to run a model on while it is recorded."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from gpuopt.models import discover, hf
from gpuopt.models.trace.twin import Inputs


def given_inputs(example_inputs: Any) -> Inputs | None:
    if example_inputs is None:
        return None
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    if isinstance(example_inputs, tuple | torch.Tensor):
        return example_inputs if isinstance(example_inputs, tuple) else (example_inputs,), {}
    raise TypeError(
        "example_inputs must be a tensor, a tuple of the forward's arguments or a mapping of its keywords; "
        f"got {type(example_inputs).__name__}"
    )


def runs_of(model: nn.Module, inputs: Inputs | None, labels: bool = False) -> dict[nn.Module, Inputs]:
    """The model with the inputs given, or else each model of transformers in it, with inputs that are made up."""
    if inputs is not None:
        return {model: inputs}
    return {found: ((), hf.sample_inputs(found, labels)) for found in hf.pretrained_models(model)}


def guessed_inputs(module: nn.Module) -> Inputs:
    """For a part of a model: hidden states as wide as its first Linear reads, and None for all else that it needs."""
    linear = next(iter(discover.find_linears(module)))
    hidden = torch.empty(2, 8, discover.features_of(linear)[0], dtype=linear.weight.dtype, device="meta")
    _, *others = inspect.signature(module.forward).parameters.values()
    needed = [each for each in others if each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD]
    return (hidden, *[None] * len(needed)), {}
