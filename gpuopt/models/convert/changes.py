"""Changing a module in place so that `revert` can change it back."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from gpuopt.models.discover import check_model
from gpuopt.nn.graft import Graft, graft, own_class, set_class
from gpuopt.nn.linear import MXLinear, Quantized

_UNDO = "_gpuopt_undo"  # on a changed module: functions of it, the last first. They are pickled with it


def on_revert(module: nn.Module, undo: Callable[[Any], object]) -> None:
    vars(module)[_UNDO] = (undo, *vars(module).get(_UNDO, ()))


def forget_changes(module: nn.Module) -> None:
    """Make `revert` leave the module as it is."""
    vars(module).pop(_UNDO, None)


def _restore(original: type[nn.Module], added: tuple[str, ...], module: nn.Module) -> None:
    set_class(module, original)
    for name in added:
        vars(module).pop(name, None)


def become(module: nn.Module, new: type[nn.Module], **attributes: object) -> None:
    """Give the module a subclass of its class, or a graft, and the attributes that this needs."""
    on_revert(module, partial(_restore, own_class(module), tuple(attributes)))
    if issubclass(new, Graft):
        graft(module, new)
    else:
        set_class(module, new)
    vars(module).update(attributes)


def revert(model: nn.Module) -> None:
    """Undo every `convert` of the model and its parts, in place. Parameters, hooks and modes are kept.

    Modules that were built from gpuopt's classes stay as they are, and so do frozen ones.

    Raises:
        ValueError: A converted module has been given a parametrization since. Nothing is changed then.
    """
    check_model(model)
    changed = {module: name for name, module in model.named_modules() if _UNDO in vars(module) or _is_converted(module)}
    for module, name in changed.items():
        if nn.utils.parametrize.is_parametrized(module) and own_class(module).__name__.startswith("Parametrized"):
            raise ValueError(f"model must have no parametrization on a converted module; got one on {name!r}")
    for module in changed:
        if isinstance(module, Quantized):
            module._drop_copies()
        for undo in vars(module).pop(_UNDO, ()):
            undo(module)
        if _is_converted(module):
            _restore(nn.Linear, ("_recipe",), module)


def _is_converted(module: nn.Module) -> bool:
    """Such a Linear has no record of the change, so that its pickle names no more than MXLinear and Recipe."""
    name = own_class(module).__name__.removeprefix("Parametrized")
    return isinstance(module, MXLinear) and not module._was_built and name == MXLinear.__name__
