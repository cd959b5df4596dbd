"""`MXLinear`, and what it shares with other layers that multiply in a block-scaled format."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from gpuopt.nn.deferred.value import Deferred
from gpuopt.quant.dispatch import describe_paths
from gpuopt.quant.linear.function import checked_linear
from gpuopt.quant.linear.node import Projection
from gpuopt.quant.recipe import Recipe, get_recipe, quantizes_all, quantizes_none, recipe_label
from gpuopt.quant.weight import QuantizedWeight, quantize_weight
from gpuopt.runtime.checks import is_local_float
from gpuopt.runtime.device import describe


def _fingerprint(weight: torch.Tensor) -> tuple[int, int]:
    """What most changes to a weight move. Fused optimizers and writes through `.data` do not."""
    return weight.data_ptr(), weight._version


class _Copies:
    """A weight's quantized copies."""

    def __init__(self, quantized: QuantizedWeight, weight: torch.Tensor) -> None:
        self.quantized, self.weight, self.fingerprint = quantized, weight, _fingerprint(weight)
        self.diagonal = weight.detach().diagonal().clone()  # shows most of the changes that the fingerprint misses

    def matches(self, weight: torch.Tensor) -> bool:
        return weight is self.weight and _fingerprint(weight) == self.fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # nothing would drop them from a copy of the layer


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


class Quantized(Projecting):
    """A layer with a `weight`, a `bias` and a recipe."""

    weight: torch.Tensor
    bias: Any
    _is_fsdp_managed_module = False  # FSDP sets this on every module whose parameters it shards
    _copies: _Copies | None = None

    @property
    def recipe(self) -> Recipe:
        """The layer's recipe. Assign a name or a `Recipe` to change it."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: str | Recipe) -> None:
        self._recipe = get_recipe(recipe)
        self._drop_copies()

    def _matrix(self) -> torch.Tensor:
        """The weight as [out_features, in_features]."""
        return self.weight

    def _width(self) -> int:
        return self._matrix().shape[0]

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
        if self._copies is not None and not torch.compiler.is_compiling() and not self._copies.matches(self.weight):
            self._drop_copies()
        copies = self._copies  # a trace would keep them as constants
        kept = (
            None if copies is None or copies.weight is not self.weight or torch.jit.is_tracing() else copies.quantized
        )
        computed = "weight" not in self._parameters
        return Projection(self._matrix(), self.bias, self._recipe, self._is_fsdp_managed_module, kept, computed)

    def _can_keep_copies(self) -> bool:
        weight = self._parameters.get("weight")  # a parametrized one is computed anew for each call
        if weight is None or self._is_fsdp_managed_module or not is_local_float(weight):
            return False
        return quantizes_all(self._recipe) and weight.dim() == 2 and not (weight.is_meta or weight.is_inference())

    def _keep_copies(self) -> None:
        self._copies = _Copies(quantize_weight(self._matrix(), self._recipe), self.weight)

    def _drop_copies(self) -> None:
        vars(self).pop("_copies", None)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._drop_copies()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._drop_copies()
        return super()._apply(*args, **kwargs)

    def _path(self) -> str:
        """The arithmetic that the layer gets on the device where its weight now is."""
        if self.weight.is_meta:
            return "undecided (meta device)"
        return describe_paths(describe(self.weight.device), self.recipe)

    def _arithmetic(self) -> str:
        return f"recipe={recipe_label(self._recipe)}, path={self._path()}"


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
