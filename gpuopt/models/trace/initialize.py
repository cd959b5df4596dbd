"""What `from_pretrained` does to a model as it initialises it, found by doing the same to its twin."""

from collections.abc import Collection, Iterator
from contextlib import closing
from typing import Any

import torch
from torch import nn

from gpuopt.models import discover, hf
from gpuopt.models.trace.twin import Twin, quietly
from gpuopt.nn.frozen import FrozenLinear

Place = tuple[nn.Module, str]  # a module, and the name of one of its buffers


def _never_called(*_: Any) -> None:
    raise RuntimeError("this twin is only initialised")


def _owned(module: nn.Module, owner: Any = None) -> Iterator[tuple[Any, nn.Module]]:
    """Each module in a model of transformers, children first, with the nearest such model that holds it."""
    owner = module if hf.is_pretrained(module) else owner
    for child in module.children():
        yield from _owned(child, owner)
    if owner is not None:
        yield owner, module


def _initialize(model: nn.Module) -> list[Exception]:
    """Returns what was raised on the way."""
    errors = []
    with quietly(), torch.no_grad(), torch.device("cpu"):
        for owner, module in _owned(model):
            try:
                owner._init_weights(module)
            except Exception as error:  # it is anyone's code, and frozen layers refuse it
                errors.append(error.with_traceback(None))
    return errors


def initial_buffers(model: nn.Module, places: Collection[Place]) -> dict[Place, torch.Tensor]:
    """On the CPU, those of these buffers that transformers computes from the model's configuration."""
    if not (places and hf.pretrained_models(model)):
        return {}
    with closing(Twin(_never_called)) as twin:
        blanks = {place: torch.zeros_like(place[0].get_buffer(place[1]), device="cpu") for place in places}
        for (module, key), blank in blanks.items():
            twin.of(module)._buffers[key] = blank
        _initialize(twin.of(model))
        found = {(module, key): twin.of(module)._buffers[key] for module, key in places}
    is_written = {place: it is not blanks[place] or it._version > 0 for place, it in found.items()}
    return {place: it for place, it in found.items() if is_written[place] and not it.is_meta}


def needs_weights_of(model: nn.Module, layers: Collection[FrozenLinear]) -> bool:
    """Whether initialising the model reads the `weight` of one of these layers, which a loader may not give them."""
    with closing(
        Twin(_never_called, kind=lambda it: nn.Linear if isinstance(it, FrozenLinear) else discover.own_class(it))
    ) as twin:
        for layer in model.modules():
            if isinstance(layer, FrozenLinear) and layer not in layers:
                twin.of(layer).weight = nn.Parameter(torch.empty(layer._shape(), device="meta"))
        return any(
            isinstance(error, AttributeError) and "'weight'" in str(error) for error in _initialize(twin.of(model))
        )
