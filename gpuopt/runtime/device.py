"""What a device can do."""

import importlib.util
from dataclasses import dataclass

import torch

HAS_TRITON = importlib.util.find_spec("triton") is not None

# Gluon is experimental, so its kernels are used only on the Triton releases they are tested with.
_GLUON_RELEASES = ((3, 6), (3, 9))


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


def triton_release() -> tuple[int, int]:
    """The major and minor version of Triton, which must be installed."""
    import triton

    major, minor = triton.__version__.split(".")[:2]
    return int(major), int(minor)


def describe_gpu(capability: int, sms: int) -> Device:
    gluon = capability == 90 and _GLUON_RELEASES[0] <= triton_release() <= _GLUON_RELEASES[1]
    return Device(capability, sms, gluon)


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
