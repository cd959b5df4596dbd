"""What was recorded of a module's dataflow, and one call of the module that follows it."""

import sys
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuopt.nn.observers import is_unobserved
from gpuopt.runtime.compat import saved_tensors_hooks

Path = tuple[str, ...]  # from a module to one inside it
JOINS = ("sum", "RMSNorm", "LayerNorm", "residual")  # the steps that can join a node, in their order


class Step(NamedTuple):
    """A value that is worth deferring."""

    receivers: tuple[tuple[Path, str], ...] = ()  # the modules that were called with it, and their classes' names
    groups: tuple[tuple[Path, ...], ...] = ()  # the layers that read it, and can be one node
    is_needed: bool = False  # something else needs its real value, so no node should compute that again


class Fusion(NamedTuple):
    """For the report."""

    kind: str  # "projections", an MLP's activation, "rotary", "normed rotary", or one of `JOINS`
    keys: tuple[str, ...]  # of the values that must be deferred
    layers: tuple[Path, ...] = ()  # of a step that joins a node, that node's first


class Dataflow(NamedTuple):
    """A value's key is its argument's name, and then each step to it. Pickled models hold all this."""

    arguments: tuple[tuple[str, int], ...]  # the name and the position of each one that is tracked
    steps: dict[str, Step]
    fusions: tuple[Fusion, ...]


def find(module: Any, path: Path) -> Any:
    """A path may lead through a dict, in which transformers keeps the modules that stand for its functions."""
    for name in path:
        if isinstance(module, nn.Module):
            module = module._modules[name] if name in module._modules else getattr(module, name, None)
        else:
            module = module.get(name) if isinstance(module, dict) else None
    return module


def allows(module: nn.Module, step: Step) -> bool:
    """Whether each module that got the value is still what it was, with no hook that would see it."""
    for path, kind in step.receivers:
        receiver = find(module, path)
        if type(receiver).__name__ != kind or not is_unobserved(receiver):
            return False
    return True


def is_asked_by_forward() -> bool:
    """In a `note` that a value's class has been asked for: whether a model's own `isinstance` may have asked."""
    frame = sys._getframe(3)
    is_ours = frame.f_globals.get("__name__", "").startswith(("gpuopt.", "torch."))
    return not is_ours and "isinstance" in frame.f_code.co_names


class Scope:
    """One call of a module. The recorder's subclass defers all that it can, and notes what comes of it."""

    def __init__(self, module: nn.Module, steps: dict[str, Step], device: torch.device) -> None:
        self.module, self.steps = module, steps
        self.device, self.kind = device, device.type
        self.grad, self.autocast, self.hooks = torch.is_grad_enabled(), self._autocast(), saved_tensors_hooks()

    def step(self, key: str) -> Step | None:
        """None if the value with this key is not to be deferred."""
        step = self.steps.get(key)
        return step if step is not None and allows(self.module, step) else None

    def is_as_entered(self) -> bool:
        """Whether PyTorch would compute and save a value now as it would have when the call began."""
        return (
            torch.is_grad_enabled() == self.grad
            and self._autocast() == self.autocast
            and saved_tensors_hooks() == self.hooks
        )

    def _autocast(self) -> torch.dtype | None:
        is_on = self.kind != "meta" and torch.is_autocast_enabled(self.kind)
        return torch.get_autocast_dtype(self.kind) if is_on else None

    def group(self, key: str, layer: nn.Module) -> list[Any]:
        """The layers to run with this one on the value with this key."""
        step = self.steps.get(key)
        for paths in () if step is None else step.groups:
            layers = [find(self.module, path) for path in paths]
            if any([each is layer for each in layers]):
                return layers
        return [layer]

    def note(self, event: str, *details: Any) -> None:
        pass
