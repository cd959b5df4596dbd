"""A model's modules and tensors, under the names that they have without wrappers."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gpuopt.models.discover import is_fsdp_managed
from gpuopt.nn.frozen import Frozen

Tensor = torch.Tensor
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")  # under torch.compile, and under checkpoint_wrapper


class Slot(NamedTuple):
    """Where a parameter or a buffer is registered."""

    module: nn.Module
    key: str
    tensor: Tensor

    @property
    def is_persistent(self) -> bool:
        return self.key not in self.module._non_persistent_buffers_set


def unwrap(module: nn.Module) -> nn.Module:
    names = ("module",) if isinstance(module, DistributedDataParallel | nn.DataParallel) else _WRAPPED
    inner = next((module._modules[name] for name in names if name in module._modules), None)
    return module if inner is None else unwrap(inner)


def qualify(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def modules_of(module: nn.Module, name: str = "") -> Iterator[tuple[str, Any]]:
    """A shared module comes once for each of its names."""
    module = unwrap(module)
    yield name, module
    for key, child in module._modules.items():
        if child is not None:
            yield from modules_of(child, qualify(name, key))


def frozen_layers(model: nn.Module) -> dict[str, Any]:
    layers = {name: module for name, module in modules_of(model) if isinstance(module, Frozen)}
    if not layers:
        raise ValueError(f"model must be frozen (call gpuopt.freeze first); got a {type(model).__name__} that is not")
    return layers


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """Every parameter and buffer, persistent or not. Raises unless they are plain and are all of the model's state."""
    slots = {}
    for prefix, module in modules_of(model):
        if is_fsdp_managed(module):
            raise ValueError(f"model must not be sharded; got one in which FSDP manages {prefix or 'the root'}")
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is None:
                continue
            if not _is_plain(tensor):
                kind = type(tensor).__name__ if tensor.layout == torch.strided else tensor.layout
                raise ValueError(f"model must hold plain, dense tensors; got {kind} for {qualify(prefix, key)}")
            slots[qualify(prefix, key)] = Slot(module, key, tensor)
    known = {id(slot.tensor) for slot in slots.values()}
    others = [name for name, value in model.state_dict(keep_vars=True).items() if id(value) not in known]
    if others:
        raise ValueError(f"model must have only parameters and buffers in its state_dict; got {some(others)}")
    return slots


def _is_plain(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (is_wrapper or nn.parameter.is_lazy(tensor)) and tensor.layout == torch.strided


def check_has_values(slots: dict[str, Slot]) -> None:
    empty = [name for name, slot in slots.items() if slot.tensor.is_meta]
    if empty:
        raise ValueError(f"model must have nothing offloaded or on the meta device; got {some(empty)}")


def tied_names(slots: dict[str, Slot]) -> list[list[str]]:
    """For each distinct tensor, all of its names."""
    groups: dict[Hashable, list[str]] = {}
    for name, (_, _, tensor) in slots.items():
        view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        groups.setdefault(view if tensor.data_ptr() and not tensor.is_meta else id(tensor), []).append(name)
    return list(groups.values())


def separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With a copy of each that shares memory with an earlier one, which safetensors would refuse."""
    seen, result = set(), {}
    for name, tensor in tensors.items():
        storage = tensor.device, tensor.untyped_storage().data_ptr()
        result[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    return result


def some(names: Iterable[str]) -> str:
    """The first few, for a message."""
    shown = [name or "the model itself" for name in names]
    return ", ".join(shown[:3]) + (f" and {len(shown) - 3} more" if len(shown) > 3 else "")
