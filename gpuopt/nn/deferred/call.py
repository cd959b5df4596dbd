"""What a fused module's forward is given, and what its caller gets back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from gpuopt.nn.deferred.layers import Branch, Tracked
from gpuopt.nn.deferred.scope import Scope
from gpuopt.nn.deferred.source import Source
from gpuopt.nn.deferred.value import Deferred, resolve
from gpuopt.runtime.checks import is_local_float

_ABSENT = object()


def track(
    enter: Callable[[torch.device], Scope],
    arguments: Sequence[tuple[str, int]],
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[list[Any], dict[str, Any]]:
    """A call's arguments with these ones tracked. `enter` makes the scope, on the device of the first."""
    positional, keywords, scope = list(args), dict(kwargs), None
    seen: list[tuple[Any, Any]] = []
    for name, position in arguments:
        is_positional = 0 <= position < len(args)
        given = value = args[position] if is_positional else kwargs.get(name, _ABSENT)
        is_deferred = isinstance(given, Deferred)
        if is_deferred and not (isinstance(given, Source) and not given.is_free and given.is_open()):
            value, is_deferred = given.realize(), False
        if seen and (earlier := [tracked for other, tracked in seen if other is given]):
            value = earlier[0]
        elif is_deferred or (is_local_float(value) and value.dim() > 0):
            device = value.device
            scope = scope or enter(device)
            value = scope.admit(Tracked(scope, value), name) if device == scope.device else resolve(value)
        seen.append((given, value))
        if is_positional:
            positional[position] = value
        elif given is not _ABSENT:
            keywords[name] = value
    return positional, keywords


def returned(module: nn.Module, output: Any) -> Any:
    """What a call of the module gives its caller: real values, but for any that are the caller's own."""
    return resolve(
        output, lambda value: value if type(value) is Branch and value.scope.module is not module else value.realize()
    )
