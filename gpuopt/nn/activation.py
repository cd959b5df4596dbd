"""`GELU`, `SwiGLU` and `Softmax`."""

import torch
from torch import nn

from gpuopt.nn.deferred.value import Deferred, resolve, step
from gpuopt.ops.activation.function import APPROXIMATIONS, gelu, swiglu
from gpuopt.ops.activation.reference import ACTIVATIONS
from gpuopt.ops.softmax.function import softmax
from gpuopt.runtime.checks import check_choice


def deferring_gelu(x: torch.Tensor, approximate: str) -> torch.Tensor:
    result = step("gelu", (x,), {"approximate": approximate}) if isinstance(x, Deferred) else None
    return gelu(resolve(x), approximate) if result is None else result


class GELU(nn.GELU):
    """An `nn.GELU` that runs `gpuopt.gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        check_choice("approximate", approximate, APPROXIMATIONS)
        super().__init__(approximate)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return deferring_gelu(input, self.approximate)


class SwiGLU(nn.Module):
    """`F.silu(gate) * up` in one kernel. It has no parameters, and is called with both tensors.

    Args:
        activation: What is applied to the gate: "silu", "gelu", "gelu-tanh" or "relu".
    """

    def __init__(self, *, activation: str = "silu") -> None:
        check_choice("activation", activation, ACTIVATIONS)
        super().__init__()
        self.activation = activation

    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return swiglu(resolve(gate), resolve(up), activation=self.activation)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class Softmax(nn.Softmax):
    """An `nn.Softmax` that runs `gpuopt.softmax`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return softmax(input, self.dim, _stacklevel=5)
