"""The file that `save` writes and `load` reads. Every later release must read every version of it.

Version 1 is a safetensors file of a model's parameters and buffers, under their qualified names. A frozen layer's are
the parts in `quant/frozen/layout.py`. The metadata has "gpuopt.version", and as JSON under "gpuopt.contents":

    layers: For each name of a frozen layer, the fields of a `Layer`.
    tied: For each name whose tensor is stored under another, that other.
    transient: The names of the buffers that a `state_dict` leaves out.
    crc32: Of the stored tensors' bytes, in the order of their names.

Version 2 adds two keys. A model with no entry in either is still written as version 1, whose readers ignore them.

    experts: For each name of a frozen layer of experts, the fields of a `Stacks`. Its parts are named as in
        `nn/frozen_experts.py`, and have one more dimension, in front.
    bitnet: The names of the `BitLinear`s that are not frozen. A plain Linear would misread their weights.
"""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from gpuopt.models.io.state import Slot, qualify, separate, tied_names
from gpuopt.quant.frozen.layout import PACKINGS, part_types

Tensor = torch.Tensor
VERSION = 2
_VERSION_KEY, _CONTENTS_KEY = "gpuopt.version", "gpuopt.contents"


class Layer(NamedTuple):
    format: str
    out_features: int
    in_features: int
    rounds_tokens: bool
    dtype: str  # that its weight had, such as "bfloat16"

    def part_types(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        return part_types(PACKINGS[self.format], self.out_features, self.in_features)


class Stacks(NamedTuple):
    format: str
    shapes: dict[str, list[int]]  # by each stack's name: its experts, out_features and in_features
    dtype: str

    def part_types(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        return {
            f"{name}_{part}": (dtype, (experts, *shape))
            for name, (experts, *features) in self.shapes.items()
            for part, (dtype, shape) in part_types(PACKINGS[self.format], *features).items()
        }


class Contents(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]  # on the CPU. Tied names have the same object
    layers: dict[str, Layer | Stacks]
    transient: list[str]
    bitnet: list[str] | None  # None if the release that wrote it did not say


def import_safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        command = 'pip install "safetensors[torch]"'
        raise ImportError(f"gpuopt.save and gpuopt.load need the extra gpuopt[save]: {command}") from error
    return safetensors


def _checksum(tensors: dict[str, Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            flat = tensors[name].as_strided((tensors[name].numel(),), (1,))
            total = zlib.crc32(flat.view(torch.uint8).numpy().data, total)
    return total


def write(path: Path, slots: dict[str, Slot], layers: dict[str, Layer | Stacks], bitnet: list[str]) -> None:
    ties = tied_names(slots)
    stored = separate({name: slots[name].tensor.detach().cpu().resolve_conj().contiguous() for name, *_ in ties})
    experts = {name: layer._asdict() for name, layer in layers.items() if isinstance(layer, Stacks)}
    described = {
        "layers": {name: layer._asdict() for name, layer in layers.items() if name not in experts},
        **({"experts": experts} if experts else {}),
        "bitnet": bitnet,
        "tied": {name: home for home, *others in ties for name in others},
        "transient": [name for name, slot in slots.items() if not slot.is_persistent],
        "crc32": _checksum(stored),
    }
    metadata = {_VERSION_KEY: "2" if experts or bitnet else "1", _CONTENTS_KEY: json.dumps(described)}
    import_safetensors().torch.save_file(stored, path, metadata)


def read(path: Path) -> Contents:
    """The tensors are copies, so that the file can be overwritten while a model holds them."""
    safetensors = import_safetensors()
    try:
        with _pinned(path) as pinned, torch.device("cpu"), safetensors.safe_open(pinned, "pt") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata.get(_VERSION_KEY))
            stored = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise damaged(path, str(error)) from error
    try:
        described = json.loads(metadata[_CONTENTS_KEY])
        layers: dict[str, Layer | Stacks] = {name: Layer(**fields) for name, fields in described["layers"].items()}
        layers |= {name: Stacks(**fields) for name, fields in described.get("experts", {}).items()}
        tensors = stored | {name: stored[home] for name, home in described["tied"].items()}
        transient, checksum = [str(name) for name in described["transient"]], described["crc32"]
        bitnet = [str(name) for name in described["bitnet"]] if "bitnet" in described else None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(path, f"its description of the model cannot be read ({error!r})") from error
    for name, layer in layers.items():
        _check_layer(path, name, layer)
    if checksum != _checksum(stored):
        raise damaged(path, "its tensors do not match their checksum")
    for name, layer in layers.items():
        for part, (dtype, shape) in layer.part_types().items():
            tensor = tensors.get(qualify(name, part))
            if tensor is None or (tensor.dtype, tensor.shape) != (dtype, shape):
                found = "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
                raise damaged(path, f"{qualify(name, part)} is {found}, and {layer.format} has {dtype} {list(shape)}")
    return Contents(path, tensors, layers, transient, bitnet)


def _refusal(path: Path, problem: str) -> ValueError:
    return ValueError(f"path must be a file that gpuopt.save wrote; got {path}, {problem}")


def damaged(path: Path, problem: str) -> ValueError:
    return _refusal(path, f"which is damaged: {problem}")


@contextmanager
def _pinned(path: Path) -> Iterator[str | Path]:
    """A name for the file that is at `path` now, whatever a `save` puts there. safetensors opens it several times.

    Windows has no such name, and replaces no file that is open.
    """
    with path.open("rb") as file:
        _check_is_whole(path, file)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}" if os.name == "posix" else path


def _check_is_whole(path: Path, file: BinaryIO) -> None:
    """safetensors has much the same words for a file that was cut short and for one of another kind."""
    start, size = file.read(9), os.fstat(file.fileno()).st_size
    needed = 8 + int.from_bytes(start[:8], "little")
    if size < 9:
        raise _refusal(path, f"which is truncated or is not a safetensors file: it has {size} bytes")
    if start[8:] != b"{" or needed > 2**30:
        raise _refusal(path, "which is not a safetensors file")
    if size >= needed:
        try:
            header = json.loads(start[8:] + file.read(max(needed - 9, 0)))
            needed += max((header[name]["data_offsets"][1] for name in header if name != "__metadata__"), default=0)
        except (LookupError, TypeError, ValueError) as error:
            raise damaged(path, "its header cannot be read") from error
    if size < needed:
        raise _refusal(path, f"which is truncated: it has {size} bytes of at least {needed}")


def _check_version(path: Path, version: str | None) -> None:
    if version is None:
        raise _refusal(path, "a safetensors file from elsewhere (from_pretrained reads what gpuopt.export writes)")
    if not version.isdecimal() or int(version) < 1:
        raise damaged(path, f"its format version is {version!r}")
    if int(version) > VERSION:
        raise ValueError(f"path must have format version {VERSION} or less; got {version} in {path}. Upgrade gpuopt")


def _is_shape(sizes: object, count: int) -> bool:
    return isinstance(sizes, list) and len(sizes) == count and all(type(size) is int and size > 0 for size in sizes)


def _check_layer(path: Path, name: str, layer: Layer | Stacks) -> None:
    types = [type(field) for field in layer]
    if isinstance(layer, Layer):
        is_sound = types == [str, int, int, bool, str] and _is_shape([layer.out_features, layer.in_features], 2)
    else:
        is_sound = types == [str, dict, str] and all(_is_shape(shape, 3) for shape in layer.shapes.values())
    if not (is_sound and isinstance(vars(torch).get(layer.dtype), torch.dtype)):
        raise damaged(path, f"it describes {name!r} as {layer}")
    if layer.format not in PACKINGS:
        known = ", ".join(PACKINGS)
        raise ValueError(f"path must hold only the formats {known}; got {layer.format!r} in {path}. Upgrade gpuopt")
