"""What a device can do."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from gpuopt.runtime.compat import HAS_TRITON, is_known_triton


@dataclass(frozen=True, eq=False)
class Device:
    """The facts that choose a path and a tile. Hashed by identity, which keeps cache look-ups cheap."""

    capability: int = 0  # 90 for sm_90; 0 where no kernel runs
    sms: int = 0
    gluon: bool = False

    @property
    def has_kernels(self) -> bool:
        return self.capability >= 80

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_block_scaling(self) -> bool:
        """Whether Triton gives `tl.dot_scaled` the tensor cores' block-scaled instructions."""
        return self.capability in (100, 103, 120)

    @property
    def shared_bytes(self) -> int:
        """Shared memory that an SM's programs can use between them."""
        return {80: 163, 90: 227, 100: 227}.get(self.capability, 99) * 1024


def describe_gpu(capability: int, sms: int) -> Device:
    return Device(capability, sms, gluon=capability == 90 and is_known_triton())


def _inspect(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip is not None or not HAS_TRITON:
        return Device()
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
