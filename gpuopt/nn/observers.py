"""Telling whether anything would notice if a module were not called."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gpuopt.runtime.compat import has_hooks
from gpuopt.runtime.library import is_in_backward

HARMLESS = "_gpuopt_harmless"  # on a module: a replaced forward that `convert` has found to change no value


class Patched(nn.Module):
    """A module of another library's class, `_original`, to which `convert` has given a forward of gpuopt's."""

    _original: type[nn.Module]
    _known_forward: Any  # the one that that class had then
    _known_functions: tuple[tuple[Any, str, Any], ...]  # the Python module, name and value of each that it called

    def _is_stock(self) -> bool:
        """Whether the original class still has the forward that was examined, which calls the same functions."""
        kind = type(self)
        same = [getattr(home, name, None) is function for home, name, function in kind._known_functions]
        return kind._original.forward is kind._known_forward and all(same)


def plain_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, or the one under a patch of gpuopt's."""
    return module._original if isinstance(module, Patched) else type(module)


def child_of(module: nn.Module, name: str) -> Any:
    """Its child of this name, or None. A scripted module's children are in a mapping that has no `get`."""
    return module._modules[name] if name in module._modules else None  # noqa: SIM401


def is_bound(value: Any, function: Callable[..., Any] | None, module: nn.Module) -> bool:
    return isinstance(value, types.MethodType) and value.__func__ is function and value.__self__ is module


def has_own_forward(module: nn.Module) -> bool:
    """Whether the module's forward has been replaced by something that its class does not have."""
    if "forward" not in module.__dict__ or module.__dict__["forward"] is module.__dict__.get(HARMLESS):
        return False
    return not is_bound(module.__dict__["forward"], getattr(type(module), "forward", None), module)  # none if scripted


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


def runs_as_stock(module: Any) -> bool:
    """Whether a module of gpuopt's still has gpuopt's own forward, and nothing that watches it."""
    return module._is_stock() and is_unobserved(module)
