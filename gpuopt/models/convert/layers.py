"""Patched layers: the patches that give other libraries' norms, activations and `Conv1D` gpuopt's kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gpuopt.models.convert.patching import Patch, patch
from gpuopt.models.discover import activation_of
from gpuopt.nn.activation import deferring_gelu
from gpuopt.nn.bit import BitLinear, Ternary
from gpuopt.nn.linear import Quantized
from gpuopt.nn.norm import FusableNorm
from gpuopt.ops.norm.function import normalize_last, result_dtype
from gpuopt.ops.norm.reference import Form, Norm
from gpuopt.runtime.checks import FLOAT_DTYPES

Tensor = torch.Tensor
_FULL = torch.float32


def _is_readable(args: tuple[Any, ...]) -> bool:
    return len(args) == 1 and args[0].dtype in FLOAT_DTYPES and not args[0].is_nested


class _Conv1D(Patch):
    """Its weight stays [in, out], and is read transposed."""

    weight: Tensor
    _multiply: Callable[..., Tensor]
    _arithmetic: Callable[..., str]

    def _matrix(self) -> Tensor:
        return self.weight.t()

    def forward(self, x: Tensor) -> Tensor:
        return self._multiply(x)

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix(')')}, {self._arithmetic()})"


class Conv1DPatch(_Conv1D, Quantized):
    """A `Conv1D` that multiplies as an `MXLinear` does."""

    def _features(self) -> Any:
        return self.nf, self.nx


class BitConv1DPatch(_Conv1D, Ternary):
    """A `Conv1D` that multiplies as a `BitLinear` does."""


def make_ternary(linear: torch.nn.Module) -> None:
    patch(linear, BitLinear if isinstance(linear, torch.nn.Linear) else BitConv1DPatch)


class GELUPatch(Patch):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not _is_readable(args):
            return self._original.forward(self, *args, **kwargs)
        return deferring_gelu(args[0], "none" if activation_of(self) == "gelu" else "tanh")


class NormRule(NamedTuple):
    """How a norm's own forward behaves. Pickles hold these, so a new field goes last and has a default."""

    eps: str | float  # the attribute that holds it, or its value where the forward spells that out
    round_first: bool
    offset: float
    mixes_dtypes: bool = True  # as gpuopt's norms do, where the input's differs from a parameter's
    weight: str | None = "weight"  # the parameter's name
    bias: str | None = None
    centered: bool = False
    widens: bool = False  # to float32 under autocast, wherever `F.layer_norm` does

    def read(self, module: Any) -> tuple[Any, Any, float]:
        """The module's weight, bias and eps."""
        weight, bias = [None if name is None else getattr(module, name) for name in (self.weight, self.bias)]
        return weight, bias, float(getattr(module, self.eps) if isinstance(self.eps, str) else self.eps)


LAYER_NORM = NormRule("eps", False, 0.0, bias="bias", centered=True, widens=True)  # that of `nn.LayerNorm`


class NormPatch(Patch, FusableNorm):
    _rule: NormRule
    normalized_shape: tuple[int, ...]  # read only where there is no parameter

    @property
    def _norm_name(self) -> str:
        return "LayerNorm" if self._rule.centered else "RMSNorm"

    def _fused_form(self, x: Tensor) -> Form | None:
        rule = self._rule
        weight, bias, eps = rule.read(self)
        given = [each for each in (weight, bias) if each is not None]
        dtypes = FLOAT_DTYPES if rule.mixes_dtypes else (x.dtype,)
        if not _is_readable((x,)) or any([each.dtype not in dtypes for each in given]):
            return None
        if tuple(given[0].shape if given else self.normalized_shape) != tuple(x.shape[-1:]):
            return None
        dtype = x.dtype
        if rule.round_first or rule.widens:
            dtype = result_dtype(x, dtype, weight, rule.round_first, rule.centered)
        return Form(weight, Norm(dtype, eps, rule.offset, rule.round_first, rule.centered), bias)

    def _normalize(self, x: Tensor) -> Tensor:
        form = self._fused_form(x)
        if form is None:
            return self._original.forward(self, x)
        # A LayerNorm that widens its input saves that copy, so its caller is free to add to x in place.
        widened = form.norm.centered and x.dtype != _FULL and (form.norm.dtype == _FULL or not self._rule.widens)
        return normalize_last(x.clone() if widened and x.requires_grad else x, form)[0]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs:
            return self._original.forward(self, *args, **kwargs)
        return self._forward(args[0])
