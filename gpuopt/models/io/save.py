"""`save`: writing a frozen model to one file."""

import os
from typing import Any

from torch import nn

from gpuopt.models.discover import check_model
from gpuopt.models.io.file_format import Layer, Stacks, import_safetensors, write
from gpuopt.models.io.staging import check_path, staged_file, target_of
from gpuopt.models.io.state import check_has_values, frozen_layers, modules_of, slots_of
from gpuopt.nn.bit import Ternary
from gpuopt.nn.frozen_experts import FrozenExperts


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a frozen model's parameters, buffers and formats to a safetensors file, for `load`.

    An earlier file is replaced in one step, and is untouched if this raises.

    Args:
        model: A module with at least one frozen layer. Wrappers such as `torch.compile`'s and DDP's leave no trace.
        path: The file, in a folder that exists. A symbolic link is followed.

    Raises:
        ValueError: The model is not frozen, is sharded or offloaded, or has state other than tensors.
        OSError: The file cannot be written, as when the disk is full.
    """
    check_model(model)
    path = target_of(check_path("path", path))
    import_safetensors()
    if path.exists() and not path.is_file():
        raise (IsADirectoryError if path.is_dir() else ValueError)(f"path must be a regular file; got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path must be in a folder that exists; got {path}")
    layers = {name: _described(layer) for name, layer in frozen_layers(model).items()}
    slots = slots_of(model)
    check_has_values(slots)
    bitnet = [name for name, module in modules_of(model) if isinstance(module, Ternary)]
    with staged_file(path) as staged:
        write(staged, slots, layers, bitnet)


def _described(layer: Any) -> Layer | Stacks:
    dtype = str(layer._dtype).removeprefix("torch.")
    if isinstance(layer, FrozenExperts):
        return Stacks(layer.format, {name: list(shape) for name, shape in layer._shapes.items()}, dtype)
    rows, columns = layer._shape()
    return Layer(layer.format, rows, columns, layer.rounds_tokens, dtype)
