"""What was recorded of a module's dataflow, and one call of the module that follows it."""

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from gpuopt.nn.observers import is_unobserved
from gpuopt.runtime.compat import saved_tensors_hooks

Path = tuple[str, ...]  # from a module to one inside it
JOINS = ("sum", "RMSNorm", "LayerNorm", "residual")  # the steps that can join a node, in their order
_INDIFFERENT = ("gpuopt.", "torch.", "accelerate.")  # what these do with a deferred value does not depend on its class


class Step(NamedTuple):
    """A value that is worth deferring."""

    receivers: tuple[tuple[Path, str], ...] = ()  # the modules that were called with it, and the `kind_of` each
    groups: tuple[tuple[Path, ...], ...] = ()  # the layers that read it, and can be one node
    is_needed: bool = False  # something else needs its real value, so no node should compute that again
    is_written: bool = False  # it is changed in place after its norm, which therefore saves a copy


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


def kind_of(module: Any) -> str:
    """The name of its class. A fused adapter goes by its base layer's, so it may be added or merged at any time."""
    return type(module._modules["base_layer"] if getattr(type(module), "_adapts", False) else module).__name__


def allows(module: nn.Module, step: Step) -> bool:
    """Whether each module that got the value is still what it was, with no hook that would see it."""
    for path, kind in step.receivers:
        receiver = find(module, path)
        if kind_of(receiver) != kind or not is_unobserved(receiver):
            return False
    return True


def find_asker() -> FrameType | None:
    """In `asked`: the frame that has asked for a value's class, if it is a model's own and calls `isinstance`."""
    frame = sys._getframe(3)
    if "isinstance" not in frame.f_code.co_names:
        return None
    return None if frame.f_globals.get("__name__", "").startswith(_INDIFFERENT) else frame


@functools.lru_cache(1024)
def _names_on_line(code: CodeType, line: int) -> set[str]:
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    found = [each for each in dis.get_instructions(code) if any(each.offset in span for span in spans)]
    return {each.argval for each in found if each.opcode in dis.hasname}


class Scope:
    """One call of a module. The recorder's subclass defers all that it can, and notes what comes of it."""

    def __init__(self, module: nn.Module, steps: dict[str, Step], device: torch.device) -> None:
        self.module, self.steps = module, steps
        self.device, self.kind = device, "cpu" if device.type == "meta" else device.type
        self.grad, self.hooks = torch.is_grad_enabled(), saved_tensors_hooks()
        self.is_autocast = torch.is_autocast_enabled(self.kind)
        self.autocast = torch.get_autocast_dtype(self.kind) if self.is_autocast and device.type != "meta" else None

    def admit(self, value: Any, key: str) -> Any:
        """The value with this key, or its real one if it is not to be deferred."""
        value.key, step = key, self.steps.get(key)
        if step is None or (step.receivers and not allows(self.module, step)):
            return value.realize()
        if step.is_needed:
            value.value()
        if step.is_written and self.grad:
            value.before = value.value().clone()
        return value

    def is_as_entered(self) -> bool:
        """Whether PyTorch would compute and save a value now as it would have when the call began."""
        return (
            torch.is_grad_enabled() == self.grad
            and torch.is_autocast_enabled(self.kind) == self.is_autocast
            and (self.autocast is None or torch.get_autocast_dtype(self.kind) == self.autocast)
            and saved_tensors_hooks() == self.hooks
        )

    def asked(self, value: Any) -> None:
        """`isinstance` is about to say no. That is wrong if it was asked of `Tensor`, as the line that asks tells."""
        frame = None if torch.compiler.is_dynamo_compiling() else find_asker()
        if frame is not None and {"isinstance", "Tensor"} <= _names_on_line(frame.f_code, frame.f_lineno):
            raise self.refusal("asked whether a deferred value is a tensor")

    def refusal(self, deed: str) -> RuntimeError:
        return RuntimeError(
            f"{type(self.module).__name__}.forward {deed}, which it did not do when gpuopt recorded it; revert the "
            "model and convert it as it now runs, or with fuse=False"
        )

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
