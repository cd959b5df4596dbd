"""Fusing an output head with the cross-entropy that it feeds.

The model's own forward still runs. Meanwhile its head returns deferred logits, of which the loss needs none.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gpuopt.models.convert.fused import recorded_class
from gpuopt.models.convert.patching import Patch, patch
from gpuopt.models.hf import has_foreign_forward
from gpuopt.models.trace.inputs import runs_of
from gpuopt.models.trace.twin import Inputs, Twin, unwrapped
from gpuopt.nn.deferred.logits import Logits, LossScope, lazy
from gpuopt.nn.deferred.scope import Path, find
from gpuopt.nn.deferred.value import resolve
from gpuopt.nn.frozen import FrozenLinear
from gpuopt.nn.observers import is_unobserved, plain_class
from gpuopt.runtime.checks import FLOAT_DTYPES, is_local_float
from gpuopt.runtime.memory import PLAIN_TYPES

Tensor = torch.Tensor


def _defer(head: Any, x: Any, fp8_backward: bool) -> Logits | None:
    """None for what the fused loss does not take. Any of it can change at any time, so each call asks."""
    parameters = [tensor for tensor in (head.weight, head.bias) if tensor is not None]
    if not is_local_float(x) or x.shape[-1:] != head.weight.shape[1:]:
        return None
    scope = LossScope(head, x.device, fp8_backward)
    for tensor in parameters:
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in FLOAT_DTYPES or tensor.device != x.device:
            return None
        if scope.autocast is None and tensor.dtype != x.dtype:
            return None
    return Logits(scope, x, scope.autocast or x.dtype)


class HeadPatch(Patch):
    _deferring: bool | None = None  # during a forward with a fused loss: whether its backward is in FP8

    def forward(self, input: Any) -> Any:
        logits = None if self._deferring is None else _defer(self, resolve(input), self._deferring)
        return self._original.forward(self, input) if logits is None else logits


class FusedLossPatch(Patch):
    _wraps = True
    _labels_position: int | None
    _head: Path = ("lm_head",)  # older pickles lack these two
    _fp8_backward = False

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        head, position = find(self, self._head), self._labels_position
        has_target = position is None or (args[position] if len(args) > position else kwargs.get("labels")) is not None
        if has_target and type(head) is nn.Linear and not torch.compiler.is_compiling():
            patch(head, HeadPatch, _deferring=None)  # one that has replaced the first, as resizing a vocabulary does
        if not (has_target and type(head).__bases__[0] is HeadPatch and is_unobserved(head)):
            return self._original.forward(self, *args, **kwargs)
        head._deferring = self._fp8_backward
        try:
            output = self._original.forward(self, *args, **kwargs)
        finally:
            head._deferring = None
        was_deferred = isinstance(output, OrderedDict) and isinstance(output.get("logits"), Logits)
        output = resolve(output, _returned)
        if was_deferred and output["logits"] is None:
            OrderedDict.pop(output, "logits")  # transformers' outputs leave out what is None
        return output


def _returned(logits: Any) -> Any:
    """What the model's caller gets."""
    if not isinstance(logits, Logits) or logits.exists() or not logits.scope.has_fused:
        return logits.realize()
    return None if torch.is_grad_enabled() else lazy(logits, logits.dtype)


def _feeds_loss(owner: nn.Module, head: nn.Module, inputs: Inputs) -> str | None:
    """Why a forward does not take this head's output to a cross-entropy alone, or None if it does."""
    found: list[Logits] = []

    def call(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        logits = _defer(twin.of(head), resolve(args[0]), False) if module is head and len(args) == 1 else None
        if logits is None:
            return forward(*args, **kwargs)
        logits.scope.is_recorded = True
        found.append(logits)
        return logits

    twin = Twin(call, kind=recorded_class)
    error = twin.run(owner, inputs)[1]
    twin.close()
    if any(logits.scope.was_asked for logits in found):
        return "its forward asks whether the logits are a tensor"
    if any(logits.scope.has_fused and not logits.exists() for logits in found):
        return None
    if error is not None:
        return f"its forward could not be recorded ({error})"
    return (
        "its head's output is changed or read on the way to the loss"
        if found and found[0].exists()
        else "it computes no cross-entropy of its head's output"
    )


def find_losses(model: nn.Module, inputs: Inputs | None, heads: list[nn.Module]) -> dict[nn.Module, Path]:
    """Each module in `model`, itself included, that `fuse_loss` takes, with the path to its head. Raises if none."""
    found, reason = {}, "it is not of transformers, and no example_inputs were given"
    for part, example in runs_of(model, inputs, labels=True).items():
        owner, reason = unwrapped(part), "it has no output head that is an nn.Linear"
        paths = {module: tuple(name.split(".")) for name, module in owner.named_modules() if module in heads}
        if any(isinstance(head, FrozenLinear) for head in paths):
            reason = "its output head is frozen (freeze it without include_head)"
        for head in [head for head in paths if plain_class(head) is nn.Linear]:
            problem = (
                "its forward has been replaced" if has_foreign_forward(owner) else _feeds_loss(owner, head, example)
            )
            if problem is None:
                found[owner] = paths[head]
                break
            reason = problem
    if not found:
        raise ValueError(
            f"fused_loss needs a model whose forward gives its head's output to F.cross_entropy; got a "
            f"{type(model).__name__}, and {reason}. It can call gpuopt.linear_cross_entropy itself"
        )
    return found


def fuse_loss(owner: Any, path: Path, fp8_backward: bool) -> None:
    """Make a module from `find_losses` compute its loss without the logits."""
    if not isinstance(owner, FusedLossPatch):
        names = list(inspect.signature(type(owner).forward).parameters)[1:]
        position = names.index("labels") if "labels" in names else None
        patch(owner, FusedLossPatch, _labels_position=position, _head=path, _fp8_backward=False)
    owner._head, owner._fp8_backward = path, fp8_backward
    if not isinstance(head := find(owner, path), HeadPatch):
        patch(head, HeadPatch, _deferring=None)
