"""Telling whether anything watches a module's calls, in which case nothing may run in its place."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from gpuopt.runtime.library import is_in_backward


def is_bound(value: Any, function: Callable[..., Any], module: nn.Module) -> bool:
    return isinstance(value, types.MethodType) and value.__func__ is function and value.__self__ is module


def has_own_forward(module: nn.Module) -> bool:
    """Whether the module's forward has been replaced by something that its class does not have."""
    return "forward" in module.__dict__ and not is_bound(module.__dict__["forward"], type(module).forward, module)


def _is_observed(module: nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_backward_pre_hooks
        or modules._global_backward_hooks
        or module._compiled_call_impl is not None
        or has_own_forward(module)
    )


_observed_last: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling the module would run its class's forward and nothing else.

    A checkpoint's repeat must save what its forward did. So during backward, a hook that has gone since still counts.
    """
    if torch.compiler.is_compiling():
        return not _is_observed(module)
    if _is_observed(module):
        _observed_last.add(module)
        return False
    if module in _observed_last:
        if is_in_backward():
            return False
        if torch.is_grad_enabled():
            _observed_last.discard(module)
    return True
