"""What a fused node is made of."""

from typing import NamedTuple

import torch

from gpuopt.quant.operand import Encoding
from gpuopt.quant.recipe import Recipe

Tensor = torch.Tensor


class Norm(NamedTuple):
    """An RMSNorm over the last dimension, as `rms_norm` takes it. Its result has `dtype`."""

    dtype: torch.dtype
    eps: float
    offset: float
    round_first: bool


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    seed: Tensor | None = None  # rounds this layer's dY
    reused: tuple[Tensor, ...] = ()  # codes and scales of W's row copy, then of its column copy, if made beforehand


class Plan(NamedTuple):
    """With an activation, the last layer reads it. It is taken of the first one's output, times any second one's."""

    recipe: Recipe  # it quantizes all three products
    dtype: torch.dtype  # of every layer's output
    norm: Norm | None
    activation: str | None

    def readers(self, layers: int) -> int:
        """How many of the layers read the node's input."""
        return layers - (self.activation is not None)


class Request(NamedTuple):
    """What to make of a layer's dY."""

    rows: Encoding | None = None
    columns: Encoding | None = None
    sum_dtype: torch.dtype | None = None
