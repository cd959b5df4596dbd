"""Patching a module in place, so that `revert` can undo it.

A module of another library's class gets a subclass with a new forward. It keeps its identity, attributes and hooks,
and its class keeps the old name. Libraries go by that name: transformers writes it into a checkpoint, and picks the
layers to shard or initialise by it.
"""

import inspect
import sys
import types
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from gpuopt.models.discover import check_model, own_class
from gpuopt.nn.linear import MXLinear
from gpuopt.nn.observers import HARMLESS, Patched, is_bound
from gpuopt.nn.recipe import WithRecipe

UNDO = "_gpuopt_undo"  # on a changed module: functions of it, the last first. They are pickled with it
NOTES = "_gpuopt_notes"  # on a converted model: what `report` cannot tell from its modules
UNFUSED = "_gpuopt_unfused"  # on a layer that was converted with fuse=False


class Patch(Patched):
    """The base of the mixins that `patch` takes. Each defines `forward`."""

    _mixin: type["Patch"]
    _wraps = False  # it calls the original forward, and so need not know what that computes
    _eager_only = False  # nothing near is quantized, and the compiler fuses the rest better

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A module that is built from a patched one's class has not been converted, so it is of the original."""
        return cls._original(*args, **kwargs) if args or kwargs else super().__new__(cls)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._original, self._mixin), self.__getstate__()


def _patched_class(original: Any, mixin: Any) -> type[Patch]:
    """The functions that a forward calls by name are noted too, since other libraries replace them."""
    forward = inspect.unwrap(original.forward)
    home, names = sys.modules.get(forward.__module__), getattr(getattr(forward, "__code__", None), "co_names", ())
    called = [(name, vars(home).get(name)) for name in (names if home else ())]
    functions = [(home, name, each) for name, each in called if isinstance(each, types.FunctionType | nn.Module)]
    return _make_class(original, mixin, original.forward, tuple(functions))


@cache
def _make_class(original: Any, mixin: Any, known: Any, functions: tuple[Any, ...]) -> type[Patch]:
    """`mixin` in front of the original class. Its forward shows the old signature."""

    def shared(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A wrapper may keep this forward after the patch has gone.
        is_patched = isinstance(self, mixin) and not (self._eager_only and torch.compiler.is_compiling())
        if is_patched and (mixin._wraps or self._is_stock()):
            return mixin.forward(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

    # Code of its own, since torch.compile limits how many graphs one piece of code may have.
    forward: Any = types.FunctionType(shared.__code__.replace(), globals(), "forward", closure=shared.__closure__)
    forward.__signature__ = inspect.signature(original.forward)
    members = {"forward": forward, "_original": original, "_mixin": mixin, "__module__": original.__module__}
    return type(
        original.__name__, (mixin, original), members | {"_known_forward": known, "_known_functions": functions}
    )


def _blank(original: Any, mixin: Any) -> nn.Module:
    return object.__new__(_patched_class(original, mixin))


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


def unpatch(module: nn.Module) -> None:
    assert isinstance(module, Patch)
    set_class(module, module._original)


def on_revert(module: nn.Module, undo: Callable[[Any], object]) -> None:
    vars(module)[UNDO] = (undo, *vars(module).get(UNDO, ()))


def _restore(original: type[nn.Module], added: tuple[str, ...], module: nn.Module) -> None:
    set_class(module, original)
    for name in (*added, "_eager_only", "_dataflow"):
        vars(module).pop(name, None)


def patch(module: nn.Module, new: type[nn.Module], **attributes: object) -> None:
    """Give the module a subclass of its class, or a `Patch` in front of it, and the attributes that this needs."""
    on_revert(module, partial(_restore, own_class(module), tuple(attributes)))
    set_class(module, _patched_class(own_class(module), new) if issubclass(new, Patch) else new)  # type: ignore[arg-type]
    vars(module).update(attributes)


def revert(model: nn.Module) -> None:
    """Undo every `convert` of the model and its parts, in place. Parameters, hooks and modes are kept.

    Modules that were built from gpuopt's classes stay as they are, and frozen ones are weight-only again.

    Raises:
        ValueError: A converted module has been given a parametrization since. Nothing is changed then.
    """
    check_model(model)
    changed = {module: name for name, module in model.named_modules() if UNDO in vars(module) or _is_converted(module)}
    for module, name in changed.items():
        if nn.utils.parametrize.is_parametrized(module) and own_class(module).__name__.startswith("Parametrized"):
            raise ValueError(f"model must have no parametrization on a converted module; got one on {name!r}")
    for module in model.modules():
        for name in (NOTES, HARMLESS, UNFUSED):
            vars(module).pop(name, None)
    for module in changed:
        if isinstance(module, WithRecipe):
            module._drop_copies()
        for undo in vars(module).pop(UNDO, ()):
            undo(module)
        if _is_converted(module):
            _restore(nn.Linear, ("_recipe",), module)


def _is_converted(module: nn.Module) -> bool:
    """Such a Linear has no record of the change, so that its pickle names no more than MXLinear and Recipe."""
    name = own_class(module).__name__.removeprefix("Parametrized")
    return isinstance(module, MXLinear) and not module._was_built and name == MXLinear.__name__
