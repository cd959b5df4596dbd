"""What a device can do."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from gpuopt.runtime.compat import HAS_TRITON, is_known_triton, triton_release

# The first Triton release that gives `tl.dot_scaled` each card's block-scaled instructions.
_BLOCK_SCALING = {100: (3, 6), 103: (3, 6), 110: (3, 7), 120: (3, 6), 121: (3, 8)}
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}  # the others have 99
_PROVEN = {(90, (3, 6)), (90, (3, 9))}  # the cards and Triton releases that the kernels have run on


@dataclass(frozen=True, eq=False)
class Device:
    """The facts that choose a path and a tile. Hashed by identity, which keeps cache look-ups cheap."""

    capability: int = 0  # 90 for sm_90; 0 where no kernel runs
    sms: int = 0
    gluon: bool = False
    scaled_mm: bool = False  # PyTorch's scaled matmuls take the products that they can
    dot_scaled: bool = True  # False leaves any block-scaled instructions unused
    fp8: bool = True  # and any FP8 ones
    is_proven: bool = True  # or else each path is checked before its first use
    slowdowns: tuple[str, ...] = ()  # why it is slower than the card could be, a sentence each

    @property
    def has_kernels(self) -> bool:
        return self.capability >= 80

    @property
    def has_fp8(self) -> bool:
        return self.fp8 and self.capability >= 89

    @property
    def has_block_scaling(self) -> bool:
        """Whether Triton gives `tl.dot_scaled` the tensor cores' block-scaled instructions."""
        return self.dot_scaled and self.capability in _BLOCK_SCALING

    @property
    def shared_bytes(self) -> int:
        """Shared memory that an SM's programs can use between them."""
        return _SHARED_KIB.get(self.capability, 99) * 1024


@functools.cache
def variant(device: Device, **changes: Any) -> Device:
    """The device with some fields changed, as the same object each time."""
    is_same = all(getattr(device, name) == value for name, value in changes.items())
    return device if is_same else replace(device, **changes)


def _without_kernels(reason: str) -> Device:
    return Device(slowdowns=(f"{reason}, so every op runs as its PyTorch reference, and nothing is faster",))


def describe_gpu(capability: int, sms: int) -> Device:
    card, release = f"sm_{capability}", triton_release()
    triton = "Triton {}.{}".format(*release)
    if capability < 80:
        return _without_kernels(f"the kernels need sm_80 or later, and this card is {card}")
    if capability == 110 and release < _BLOCK_SCALING[110]:
        return _without_kernels(f"{triton} cannot compile for {card}, as 3.7 and later can")
    needed = _BLOCK_SCALING.get(capability, release)
    lack = (
        f"{triton} has no block-scaled instruction for {card}, as {needed[0]}.{needed[1]} and later have, so MX and "
        "NVFP4 products that scaled_mm refuses run in bf16"
    )
    return Device(
        capability,
        sms,
        gluon=capability == 90 and is_known_triton(),
        scaled_mm=capability >= 100,
        dot_scaled=release >= needed,
        is_proven=(capability, release) in _PROVEN,
        slowdowns=(lack,) * (release < needed),
    )


def _inspect(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip is not None:  # `compat.slowdowns` tells of ROCm
        return Device()
    if not HAS_TRITON:
        return _without_kernels("Triton is not installed")
    gpu = torch.cuda.get_device_properties(device)
    return describe_gpu(10 * gpu.major + gpu.minor, gpu.multi_processor_count)


_known: dict[torch.device, Device] = {}


def describe(device: torch.device) -> Device:
    """The description of a tensor's device, looked up once."""
    found = _known.get(device)
    if found is None:
        found = _known[device] = _inspect(device)
    return found


def backend_of(package: str) -> Callable[[Device], Any]:
    """Gives a device the package's `launcher` or its `reference`, which have the same functions."""
    reference = importlib.import_module(f"{package}.reference")
    launcher = importlib.import_module(f"{package}.launcher") if HAS_TRITON else None
    return lambda device: launcher if device.has_kernels else reference
