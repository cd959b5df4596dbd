"""`MXMLP`."""

from functools import partial

import torch
from torch import nn

from gpuopt.nn.fusion import fuse
from gpuopt.nn.linear import MXLinear
from gpuopt.ops.activation.function import swiglu
from gpuopt.ops.activation.reference import ACTIVATIONS
from gpuopt.quant.recipe import Recipe
from gpuopt.runtime.checks import check_choice, check_flag, check_switch


class MXMLP(nn.Module):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, or ungated `down_proj(activation(up_proj(x)))`, in one node.

    The three are `MXLinear`s, named as in Llama. If one has a hook or has been replaced, each is called in turn.

    Args:
        activation: "silu", "gelu", "gelu-tanh" or "relu".
        norm: A module to apply to x first, kept as `self.norm`. A `gpuopt.RMSNorm` or `LayerNorm` joins the node.
        recipe: As for `MXLinear`.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        gated: bool = True,
        activation: str = "silu",
        norm: nn.Module | None = None,
        recipe: str | Recipe = "mxfp8",
    ) -> None:
        check_switch("bias", bias)
        check_flag("gated", gated)
        check_choice("activation", activation, ACTIVATIONS)
        if norm is not None and not isinstance(norm, nn.Module):
            raise TypeError(f"norm must be an nn.Module or None; got {type(norm).__name__}")
        super().__init__()
        linear = partial(MXLinear, bias=bias, device=device, dtype=dtype, recipe=recipe)
        self.activation, self.norm = activation, norm
        self.gate_proj = linear(features, hidden_features) if gated else None
        self.up_proj = linear(features, hidden_features)
        self.down_proj = linear(hidden_features, features)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        layers = [layer for layer in (self.gate_proj, self.up_proj, self.down_proj) if layer is not None]
        x, outputs = fuse(x, self.norm, layers, self.activation)
        if outputs is not None:
            return outputs[0]
        if self.gate_proj is None:
            return self.down_proj(ACTIVATIONS[self.activation][0](self.up_proj(x)))
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x), activation=self.activation))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
