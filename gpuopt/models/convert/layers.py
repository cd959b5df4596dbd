"""Patched layers: the patches that give other libraries' norms, activations and `Conv1D` gpuopt's kernels."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuopt.models.convert.patching import Patch, Proxy
from gpuopt.models.discover import activation_of
from gpuopt.nn.activation import deferring_gelu
from gpuopt.nn.bit import Ternary
from gpuopt.nn.deferred.value import Deferred
from gpuopt.nn.linear import Quantized
from gpuopt.nn.norm import FusableNorm
from gpuopt.ops.norm.function import normalize_last, result_dtype, rms_norm
from gpuopt.ops.norm.reference import Form, Norm
from gpuopt.runtime.checks import FLOAT_DTYPES

Tensor = torch.Tensor
_HALF, _FULL = torch.bfloat16, torch.float32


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


class BitConv1DPatch(_Conv1D, Ternary):
    """A `Conv1D` that multiplies as a `BitLinear` does."""


class GELUPatch(Patch):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not _is_readable(args):
            return self._original.forward(self, *args, **kwargs)
        return deferring_gelu(args[0], "none" if activation_of(self) == "gelu" else "tanh")


class NormRule(NamedTuple):
    """How a norm's own forward behaves."""

    eps: str  # the attribute that holds it
    round_first: bool
    offset: float
    mixes_dtypes: bool = True  # as `rms_norm` does, where the input's differs from the weight's
    weight: str = "weight"  # the parameter's name


class NormPatch(Patch, FusableNorm):
    _rule: NormRule

    def _fused_form(self, x: Tensor) -> Form | None:
        rule = self._rule
        weight = getattr(self, rule.weight)
        if (
            not _is_readable((x,))
            or weight.dtype not in FLOAT_DTYPES
            or (x.dtype != weight.dtype and not rule.mixes_dtypes)
        ):
            return None
        dtype = result_dtype(x, x.dtype, weight, True) if rule.round_first else x.dtype
        return Form(weight, Norm(dtype, float(getattr(self, rule.eps)), rule.offset, rule.round_first))

    def _normalize(self, x: Tensor) -> Tensor:
        form = self._fused_form(x)
        return self._original.forward(self, x) if form is None else normalize_last(x, form)[0]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) != 1 or kwargs:
            return self._original.forward(self, *args, **kwargs)
        return self._defer(args[0]) if isinstance(args[0], Deferred) else self._normalize(args[0])


def _behaves(module: Any, rule: NormRule, dtypes: tuple[torch.dtype, torch.dtype]) -> bool:
    """Whether the module's forward gives the rule's values and dtype, for an input and a weight of these dtypes."""
    eps, width = getattr(module, rule.eps), len(getattr(module, rule.weight))
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=_FULL, device="cpu")
    x, weight = draw(2, 2048 // width + 1, width), draw(width).to(dtypes[1])
    x = ((x + 0.5) * x.new_tensor([1, eps**0.5 or 1])[:, None, None]).to(dtypes[0])  # so that a mean and eps both show
    found = type(module).forward(Proxy(module, training=dtypes[0] == _FULL, **{rule.weight: weight}), x)
    expected = rms_norm(x, (width,), weight, eps, round_before_weight=rule.round_first, weight_offset=rule.offset)
    if not isinstance(found, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    # Another order of summing moves a few roundings. Rounding at another point moves a quarter of them.
    same = torch.isclose(found, expected, rtol=1e-5, atol=0).float().mean().item()
    return same > 0.98 and torch.allclose(found, expected, rtol=0.02, atol=0)


@torch.no_grad()
def find_rule(module: nn.Module) -> NormRule | None:
    """The rule by which a module is an RMSNorm, found by running its forward. Names do not tell."""
    parameters = dict(module.named_parameters())
    eps = next((name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)), None)
    if eps is None or len(parameters) != 1 or any(module.children()) or next(module.buffers(), None) is not None:
        return None
    ((name, weight),) = parameters.items()
    if weight.dim() != 1 or len(weight) == 0 or len(inspect.signature(module.forward).parameters) != 1:
        return None
    with torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        for round_first, offset in ((True, 0.0), (False, 0.0), (False, 1.0)):
            rule = NormRule(eps, round_first, offset, weight=name)
            try:
                if all(_behaves(module, rule, pair) for pair in ((_FULL, _FULL), (_HALF, _HALF))):
                    mixes = all(_behaves(module, rule, pair) for pair in ((_FULL, _HALF), (_HALF, _FULL)))
                    return rule._replace(mixes_dtypes=mixes)
            except Exception:  # it wants another shape, a GPU, or its own weight
                return None
    return None
