"""`MXLinear`."""

import torch
from torch import nn

from gpuopt.quant.linear.function import checked_linear
from gpuopt.quant.path import describe_paths
from gpuopt.quant.recipe import Recipe, get_recipe, recipe_label
from gpuopt.runtime.device import describe


class MXLinear(nn.Linear):
    """An `nn.Linear` whose forward and backward products run in a block-scaled format.

    Parameters, initialisation and `state_dict` are those of `nn.Linear`, and stay in high precision.

    Args:
        recipe: "mxfp8" or "mxfp4", either with "-exact" or "-folded"; "nvfp4"; "fp8-block"; or a `Recipe`.
    """

    _is_fsdp_managed_module = False  # FSDP sets this on every module whose parameters it shards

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
        self.recipe = recipe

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

    @property
    def recipe(self) -> Recipe:
        """The layer's recipe. Assign a name or a `Recipe` to change it."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: str | Recipe) -> None:
        self._recipe = get_recipe(recipe)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return checked_linear(input, self.weight, self.bias, self._recipe, self._is_fsdp_managed_module)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={recipe_label(self._recipe)}, path={path_of(self)}"


def path_of(layer: MXLinear) -> str:
    """The arithmetic that the layer gets on the device where its weight now is."""
    if layer.weight.is_meta:
        return "undecided (meta device)"
    return describe_paths(describe(layer.weight.device), layer.recipe)
