"""What every module with a recipe has: that recipe, and any quantized copies of its weights that it reuses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from gpuopt.quant.dispatch import describe_paths
from gpuopt.quant.linear.products import device_for
from gpuopt.quant.recipe import Recipe, get_recipe, quantizes_all, recipe_label
from gpuopt.quant.weight import QuantizedWeight
from gpuopt.runtime.checks import is_local_float
from gpuopt.runtime.device import Device

Tensor = torch.Tensor


def _fingerprint(weight: Tensor) -> tuple[int, int]:
    """What most changes to a weight move. Fused optimizers and writes through `.data` do not."""
    return weight.data_ptr(), weight._version


def sample_of(weight: Tensor) -> Tensor:
    """The diagonal of each matrix, which shows most of the changes that the fingerprint misses."""
    return weight.detach().diagonal(0, -2, -1).flatten()


class _Copies:
    """A weight's quantized copies."""

    def __init__(self, quantized: QuantizedWeight, weight: Tensor) -> None:
        self.quantized, self.weight, self.fingerprint = quantized, weight, _fingerprint(weight)
        self.sample = sample_of(weight).clone()

    def matches(self, weight: Tensor) -> bool:
        return weight is self.weight and _fingerprint(weight) == self.fingerprint


class _Kept:
    """A module's copies, by their weights' names."""

    def __init__(self, copies: dict[str, _Copies], purpose: object) -> None:
        self.of, self.purpose = copies, purpose

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # nothing would drop them from a copy of the module


class WithRecipe(nn.Module):
    _is_fsdp_managed_module = False  # FSDP sets this on every module whose parameters it shards
    _copies: _Kept | None = None

    @property
    def recipe(self) -> Recipe:
        """The layer's recipe. Assign a name or a `Recipe` to change it."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: str | Recipe) -> None:
        self._recipe = get_recipe(recipe)
        self._drop_copies()

    def _weight_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _quantize(self, name: str) -> QuantizedWeight | None:
        """The copies of a weight, unless it has a shape that a call would refuse."""
        raise NotImplementedError

    def _purpose(self) -> object:
        """What else than the recipe decides how the copies are laid out."""
        return None

    def _can_keep_copies(self) -> bool:
        weights: list[Any] = [self._parameters.get(name) for name in self._weight_names()]  # none if parametrized
        if self._is_fsdp_managed_module or not (quantizes_all(self._recipe) and all(map(is_local_float, weights))):
            return False
        return not any(weight.is_meta or weight.is_inference() for weight in weights)

    def _keep_copies(self) -> None:
        made = {name: self._quantize(name) for name in self._weight_names()}
        self._copies = _Kept(
            {name: _Copies(each, getattr(self, name)) for name, each in made.items() if each}, self._purpose()
        )

    def _kept(self, name: str) -> QuantizedWeight | None:
        """The copies of a weight, if there are any that a call can use."""
        copies = None if self._copies is None else self._copies.of.get(name)
        if copies is None or torch.jit.is_tracing():  # a trace would keep them as constants
            return None
        if not torch.compiler.is_compiling() and not copies.matches(getattr(self, name)):
            self._drop_copies()
            return None
        return copies.quantized if copies.weight is getattr(self, name) else None

    def _drop_copies(self) -> None:
        vars(self).pop("_copies", None)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._drop_copies()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._drop_copies()
        return super()._apply(*args, **kwargs)

    def _device(self) -> torch.device:
        return getattr(self, self._weight_names()[0]).device

    def _gpu(self) -> Device:
        """What runs the layer's recipe where its weight now is."""
        return device_for(self._device(), self.recipe)

    def _features(self) -> Sequence[int]:
        """The shape of the weight that its products read, though that may be flattened or sharded just now."""
        return 0, 0

    def _path(self) -> str:
        """The arithmetic that the layer gets on the device where its weight now is."""
        weight = getattr(self, self._weight_names()[0])
        if weight.device.type == "meta":
            return "undecided (meta device)"
        return describe_paths(self._gpu(), self.recipe, self._features(), weight.dtype)

    def _arithmetic(self) -> str:
        return f"recipe={recipe_label(self._recipe)}, path={self._path()}"
