"""`save`: writing a frozen model to one file."""

import os
from typing import Any

from torch import nn

from gpuopt.models.discover import check_model
from gpuopt.models.io.file_format import Layer, Stacks, import_safetensors, write
from gpuopt.models.io.staging import check_path, staged_file
from gpuopt.models.io.state import check_has_values, frozen_layers, slots_of
from gpuopt.nn.frozen_experts import FrozenExperts


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a frozen model's parameters, buffers and formats to a safetensors file, for `load`.

    An earlier file is replaced in one step, and is untouched if this raises.

    Args:
        model: A module with at least one frozen layer. Wrappers such as `torch.compile`'s and DDP's leave no trace.
        path: The file, in a folder that exists.

    Raises:
        ValueError: The model is not frozen, is sharded or offloaded, or has state other than tensors.
    """
    check_model(model)
    path = check_path("path", path)
    import_safetensors()
    if path.exists() and not path.is_file():
        raise (IsADirectoryError if path.is_dir() else ValueError)(f"path must be a regular file; got {path}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path must be in a folder that exists; got {path}")
    layers = {name: _described(layer) for name, layer in frozen_layers(model).items()}
    slots = slots_of(model)
    check_has_values(slots)
    with staged_file(path) as staged:
        write(staged, slots, layers)


def _described(layer: Any) -> Layer | Stacks:
    dtype = str(layer._dtype).removeprefix("torch.")
    if isinstance(layer, FrozenExperts):
        return Stacks(layer.format, {name: list(shape) for name, shape in layer._shapes.items()}, dtype)
    return Layer(layer.format, layer.out_features, layer.in_features, layer.rounds_tokens, dtype)
