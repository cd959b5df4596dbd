"""`BitLinear`, and what it shares with other layers whose weight is rounded to three values."""

from typing import Any

import torch
from torch import nn

from gpuopt.quant.bitnet import choose_path
from gpuopt.quant.bitnet.function import bit_linear
from gpuopt.runtime.device import describe


class Ternary(nn.Module):
    """A layer with a `weight` and a `bias` that multiplies as BitNet b1.58 does."""

    weight: torch.Tensor
    bias: Any

    def _matrix(self) -> torch.Tensor:
        """The weight as [out_features, in_features]."""
        return self.weight

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        return bit_linear(x, self._matrix(), self.bias)

    def _path(self) -> str:
        """The arithmetic that the layer gets on the device where its weight now is."""
        return "undecided (meta device)" if self.weight.is_meta else str(choose_path(describe(self.weight.device)))

    def _arithmetic(self) -> str:
        return f"path={self._path()}"


class BitLinear(Ternary, nn.Linear):
    """An `nn.Linear` that trains as BitNet b1.58: ternary weights, 8-bit tokens, and their product in int8.

    Each call rounds the weight to -1, 0 or 1 times its mean magnitude, and each token to 127 steps of its largest.
    Gradients pass straight through both. Parameters, initialisation and `state_dict` are those of `nn.Linear`, and stay
    in high precision. There is no norm inside.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._multiply(input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._arithmetic()}"
