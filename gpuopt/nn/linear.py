"""`MXLinear`, and what it shares with other layers that multiply in a block-scaled format."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from gpuopt.nn.deferred.value import Deferred
from gpuopt.nn.recipe import WithRecipe
from gpuopt.quant.linear.function import checked_linear
from gpuopt.quant.linear.node import Projection
from gpuopt.quant.recipe import Recipe, get_recipe, quantizes_none
from gpuopt.quant.weight import QuantizedWeight, quantize_weight


class Projecting(nn.Module):
    """A layer that can be a projection of a node."""

    _adapts = False  # it wraps another, its `base_layer`

    def _projection(self) -> Projection | None:
        """None if it must be called by itself just now."""
        raise NotImplementedError

    def _width(self) -> int:
        """That of its output."""
        raise NotImplementedError

    def _held(self) -> tuple[Any, ...]:
        """The parameters that a call reads."""
        return tuple(self._parameters.values())

    def _settings(self) -> tuple[Any, ...]:
        """What else decides a call's result, and may be switched during a forward."""
        return ()


class Quantized(WithRecipe, Projecting):
    """A layer with a `weight`, a `bias` and a recipe."""

    weight: torch.Tensor
    bias: Any

    def _weight_names(self) -> tuple[str, ...]:
        return ("weight",)

    def _quantize(self, name: str) -> QuantizedWeight | None:
        return quantize_weight(self._gpu(), self._matrix(), self._recipe) if self.weight.dim() == 2 else None

    def _matrix(self) -> torch.Tensor:
        """The weight as [out_features, in_features]."""
        return self.weight

    def _width(self) -> int:
        return self._matrix().shape[0]

    def _features(self) -> tuple[int, int]:
        layer: Any = self
        return layer.out_features, layer.in_features

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, Deferred):
            return x.project(self) if x.is_open() and self._is_stock() else self._multiply(x.realize())
        return self._in_high_precision(x) if quantizes_none(self.recipe) else checked_linear(x, self._projection())

    def _in_high_precision(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self._matrix(), self.bias)

    def _is_stock(self) -> bool:
        """Whether its class has gpuopt's own forward."""
        return type(self).forward is MXLinear.forward

    def _projection(self) -> Projection:
        kept, computed = None if self._copies is None else self._kept("weight"), "weight" not in self._parameters
        return Projection(self._matrix(), self.bias, self._recipe, self._is_fsdp_managed_module, kept, computed)


class MXLinear(Quantized, nn.Linear):
    """An `nn.Linear` whose forward and backward products run in a block-scaled format.

    Parameters, initialisation and `state_dict` are those of `nn.Linear`, and stay in high precision.

    Args:
        recipe: "mxfp8" or "mxfp4", either with "-exact" or "-folded"; "mxfp8-local"; "nvfp4"; "fp8-block"; or a
            `Recipe`.
    """

    _was_built = False  # by its constructor, and not by `convert`

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | Recipe = "mxfp8",
    ) -> None:
        recipe = get_recipe(recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe, self._was_built = recipe, True

    @classmethod
    def from_linear(cls, linear: nn.Linear, recipe: str | Recipe = "mxfp8") -> "MXLinear":
        """A new layer that shares `linear`'s Parameter objects and has its training mode, but not its hooks."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear; got {type(linear).__name__}")
        if nn.parameter.is_lazy(linear.weight) or not isinstance(linear.weight, nn.Parameter):
            raise TypeError("linear.weight must be an initialised Parameter; got a lazy or a computed weight")
        layer = cls(linear.in_features, linear.out_features, bias=False, device="meta", recipe=recipe)
        layer.weight, layer.bias = linear.weight, linear.bias
        return layer.train(linear.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._multiply(input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._arithmetic()}"
