"""`FrozenLinear`, which `freeze` and `load` turn a model's Linears into, and what `convert` makes of that."""

import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from gpuopt.nn.linear import Quantized
from gpuopt.nn.read_only import REFUSAL, ReadOnly
from gpuopt.quant.frozen import op
from gpuopt.quant.frozen.function import frozen_linear
from gpuopt.quant.frozen.layout import PACKINGS, ROW_MULTIPLE, Packed
from gpuopt.quant.linear.node import Projection
from gpuopt.quant.recipe import HIGH_PRECISION, Recipe, get_recipe, quantizes_none
from gpuopt.quant.weight import FROZEN_PARTS, QuantizedWeight
from gpuopt.runtime.checks import check_dequantized_dtype
from gpuopt.runtime.memory import round_up

Tensor = torch.Tensor


class Frozen(nn.Module):
    """A layer that holds its weights only as packed integer buffers."""

    format: str
    _dtype: torch.dtype  # that the weights would have by now
    _decoded: tuple[str, ...]  # the attributes that stand for them

    def _codes(self) -> Tensor:
        """Of one of its weights."""
        raise NotImplementedError

    def _count_weights(self) -> int:
        raise NotImplementedError

    def _read_only(self, shape: tuple[int, ...], decode: Callable[[torch.dtype], Tensor]) -> Tensor:
        """For code that asks a weight its dtype or device, or multiplies by it. Each use decodes it anew."""
        if torch.compiler.is_compiling():
            return decode(self._dtype)
        like = torch.empty(shape, dtype=self._dtype, device="meta")
        return ReadOnly(like, self._codes().device, lambda: decode(like.dtype))

    def __setattr__(self, name: str, value: Any) -> None:
        """Libraries call a model's `tie_weights` unasked, to share again what a frozen layer has its own copy of."""
        if name not in self._decoded:
            super().__setattr__(name, value)
        elif sys._getframe(1).f_code.co_name != "tie_weights":
            raise RuntimeError(REFUSAL)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keep_integers(tensor: Tensor) -> Tensor:
            result = fn(tensor)  # `Module.type` casts them too
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        dtype = fn(self._codes().new_empty(0, dtype=self._dtype)).dtype
        super()._apply(keep_integers, recurse)
        self._dtype = dtype
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Kernels read a part's bytes whatever its dtype, so one that a cast has spoiled must not get in."""
        for name, part in self.named_buffers(recurse=False):
            given = state_dict.get(prefix + name)
            if isinstance(given, Tensor) and given.dtype != part.dtype and not part.is_floating_point():
                raise TypeError(f"{prefix}{name} must be {part.dtype}, as a frozen layer saved it; got {given.dtype}")
        super()._load_from_state_dict(state_dict, prefix, *others)


class FrozenLinear(Frozen, nn.Linear):
    """An `nn.Linear` that holds its weight only as packed integer buffers, named as in `Packed`.

    Attributes:
        format: The name that it was frozen with.
        rounds_tokens: Whether it rounds its input to 8 bits, as the `BitLinear` that it was did.
    """

    rounds_tokens: bool
    _was_conv1d: bool
    _decoded = ("weight",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("a frozen Linear cannot be built; make one from an nn.Linear with gpuopt.freeze or gpuopt.load")

    def _parts(self) -> list[Tensor | None]:
        return [self._buffers.get(name) for name in Packed._fields]

    def _codes(self) -> Tensor:
        return Packed._make(self._parts()).codes

    def _count_weights(self) -> int:
        return self.in_features * self.out_features

    def _shape(self) -> tuple[int, int]:
        """That of its weight. Kernels trust it, so it is held against the parts first."""
        packing, parts = PACKINGS[self.format], cast("dict[str, Tensor]", self._buffers)
        if packing.is_rotated:
            rows, columns, needed = len(parts["out_signs"]), len(parts["in_signs"]), self.in_features
        else:
            (rows, columns), needed = packing.padded_shape(parts["codes"]), round_up(self.in_features, ROW_MULTIPLE)
        if (rows, columns) != (self.out_features, needed):
            raise ValueError(
                f"a frozen layer's out_features and in_features must fit its codes, which hold {rows} rows of up to "
                f"{columns}; got {self.out_features} and {self.in_features}"
            )
        return self.out_features, self.in_features

    def forward(self, input: Tensor) -> Tensor:
        return frozen_linear(input, self._parts(), self.bias, self.format, self._shape(), self.rounds_tokens)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight as a new tensor, [out_features, in_features]."""
        check_dequantized_dtype(dtype)
        return op.weight(self._parts(), self.format, list(self._shape()), dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self._read_only((self.out_features, self.in_features), self.dequantize)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={self.format}" + (", 8-bit tokens" if self.rounds_tokens else "")


class MXFrozenLinear(Quantized, FrozenLinear):
    """A frozen layer whose input and output gradient are quantized too, as its recipe says."""

    @property
    def recipe(self) -> Recipe:
        """High precision in a format that has no block scales, whatever was assigned."""
        return self._recipe if PACKINGS[self.format].block else HIGH_PRECISION

    @recipe.setter
    def recipe(self, recipe: str | Recipe) -> None:
        self._recipe = get_recipe(recipe)

    def _width(self) -> int:
        return self.out_features

    def _in_high_precision(self, x: Tensor) -> Tensor:
        return FrozenLinear.forward(self, x)

    def _is_stock(self) -> bool:
        return type(self).forward is MXFrozenLinear.forward

    def _projection(self) -> Projection:
        parts: Any = {name: self._buffers[name] for name in FROZEN_PARTS if name in self._buffers}
        weight = QuantizedWeight(parts, self._shape(), self.format)
        return Projection(None, self.bias, self.recipe, False, weight)

    def _path(self) -> str:
        return "weight-only" if quantizes_none(self.recipe) else super()._path()

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._arithmetic()}"
