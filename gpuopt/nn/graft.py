"""Giving a module of another library's class a new forward, in place, and taking it away again.

The module keeps its identity, attributes and hooks, and is still an instance of a class with its old name. Libraries
go by that name: transformers writes it into a checkpoint, and picks the layers to shard or initialise by it.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from gpuopt.runtime.library import is_in_backward


class Graft(nn.Module):
    """The base of the mixins that `graft` takes. Each defines `forward`."""

    _original: type[nn.Module]
    _mixin: type["Graft"]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A module that is built from a grafted one's class has not been converted, so it is of the original."""
        return cls._original(*args, **kwargs) if args or kwargs else super().__new__(cls)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._original, self._mixin), self.__getstate__()


@functools.cache
def _grafted(original: Any, mixin: Any) -> type[Graft]:
    def shared(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A wrapper may keep this forward after the graft has gone.
        return (mixin.forward if isinstance(self, mixin) else original.forward)(self, *args, **kwargs)

    # Code of its own, since torch.compile limits how many graphs one piece of code may have.
    forward: Any = types.FunctionType(shared.__code__.replace(), globals(), "forward", closure=shared.__closure__)
    forward.__signature__ = inspect.signature(original.forward)
    members = {"forward": forward, "_original": original, "_mixin": mixin, "__module__": original.__module__}
    return type(original.__name__, (mixin, original), members)


def _blank(original: Any, mixin: Any) -> nn.Module:
    return object.__new__(_grafted(original, mixin))


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, or the one under it if FSDP has made a class for this module alone."""
    bases = type(module).__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else type(module)


def set_class(module: nn.Module, new: type[nn.Module]) -> None:
    """Replace `own_class(module)`."""
    if own_class(module) is not type(module):
        members = {name: value for name, value in vars(type(module)).items() if name != "forward"}
        new = type(f"FSDP{new.__name__}", (type(module).__bases__[0], new), members)
    old = type(module).forward
    module.__class__ = new
    for name, value in vars(module).items():  # accelerate's hooks keep the forward that they wrap, bound
        if is_bound(value, old, module):
            vars(module)[name] = types.MethodType(new.forward, module)


def is_bound(value: Any, function: Callable[..., Any], module: nn.Module) -> bool:
    return isinstance(value, types.MethodType) and value.__func__ is function and value.__self__ is module


def has_own_forward(module: nn.Module) -> bool:
    """Whether the module's forward has been replaced by something that its class does not have."""
    return "forward" in module.__dict__ and not is_bound(module.__dict__["forward"], type(module).forward, module)


def graft(module: nn.Module, mixin: type[Graft]) -> None:
    """Put `mixin` in front of the module's class. Its forward shows the old signature."""
    set_class(module, _grafted(own_class(module), mixin))  # type: ignore[arg-type]


def ungraft(module: nn.Module) -> None:
    assert isinstance(module, Graft)
    set_class(module, module._original)


def original_forward(module: Any) -> Callable[..., Any]:
    """The forward that a grafted module had, as a function of `self` and the arguments."""
    return module._original.forward


class StandIn:
    """A module with some attributes replaced, to pass as `self` to its original forward."""

    forward = None  # transformers' checkpointing wrapper looks this up on the class, to see whether it is the outermost

    def __init__(self, module: nn.Module, **replaced: Any) -> None:
        self._module, self._replaced = module, replaced

    def __getattr__(self, name: str) -> Any:
        return self._replaced[name] if name in self._replaced else getattr(self._module, name)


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
