"""Running a module's children as one fused node, unless that would bypass something."""

import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from gpuopt.nn.linear import MXLinear, Quantized
from gpuopt.nn.norm import FusableNorm, RMSNorm
from gpuopt.quant.linear.function import try_fused
from gpuopt.runtime.checks import is_local_float
from gpuopt.runtime.compat import has_hooks
from gpuopt.runtime.library import is_in_backward


class Patched(nn.Module):
    """A module of another library's class, `_original`, to which `convert` has given a forward of gpuopt's."""

    _original: type[nn.Module]


def is_bound(value: Any, function: Callable[..., Any], module: nn.Module) -> bool:
    return isinstance(value, types.MethodType) and value.__func__ is function and value.__self__ is module


def has_own_forward(module: nn.Module) -> bool:
    """Whether the module's forward has been replaced by something that its class does not have."""
    return "forward" in module.__dict__ and not is_bound(module.__dict__["forward"], type(module).forward, module)


_observed_last: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling the module would run its class's forward and nothing else.

    A checkpoint's repeat must save what its forward did. So during backward, a hook that has gone since still counts.
    """
    observed = has_hooks(module) or has_own_forward(module)
    if torch.compiler.is_compiling():
        return not observed
    if observed:
        _observed_last.add(module)
        return False
    if module in _observed_last:
        if is_in_backward():
            return False
        if torch.is_grad_enabled():
            _observed_last.discard(module)
    return True


def is_fusable(module: Any, kind: type) -> bool:
    """Whether the module is of this kind, with gpuopt's own forward and nothing that watches it."""
    if not isinstance(module, kind):
        return False
    forward = type(module).forward  # type: ignore[attr-defined]
    ours = isinstance(module, Patched) or forward is MXLinear.forward or forward is RMSNorm.forward
    return ours and is_unobserved(module)  # type: ignore[arg-type]


def fuse(
    x: torch.Tensor, norm: Any, layers: Sequence[Any], activation: str | None = None
) -> tuple[torch.Tensor, Sequence[torch.Tensor] | None]:
    """Apply `norm` and the layers to x, in one node as far as they allow.

    Without an activation each layer reads the normalized x and gives an output. With one, the layers are an MLP: gate,
    any up, and down. Returns x and the outputs; or the layers' input and None, if the caller must call them itself.
    """
    projections = [layer._projection() for layer in layers if is_fusable(layer, Quantized)]
    whole = len(projections) == len(layers)
    if norm is not None:
        options = norm._fused_form(x) if whole and is_local_float(x) and is_fusable(norm, FusableNorm) else None
        outputs = None if options is None else try_fused(x, projections, activation, options)
        if outputs is not None:
            return x, outputs
        x = norm(x)
    return x, try_fused(x, projections, activation) if whole else None
