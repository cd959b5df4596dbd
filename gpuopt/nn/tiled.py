"""`TiledLinear`."""

import torch
from torch import nn

from gpuopt.ops.matmul.function import check_activation, checked_matmul


class TiledLinear(nn.Linear):
    """An `nn.Linear` whose three products run in `gpuopt.matmul`, in the parameters' or autocast's precision.

    Args:
        activation: Fused into the forward product: None, "relu", "gelu", "gelu-tanh" or "silu".
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        check_activation(activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return checked_matmul(input, self.weight.t(), self.bias, self.activation, ("input", "weight.T"))

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.activation is None else f", activation={self.activation!r}")
