"""BitNet b1.58: ternary weights and 8-bit tokens, cast by kernel or by reference as the device allows."""

import torch

from gpuopt.quant.dispatch import Path
from gpuopt.runtime.device import Device, backend_of, describe
from gpuopt.runtime.memory import empty

backend = backend_of(__package__)


def choose_path(device: Device) -> Path:
    return Path("ternary", "int8" if device.has_kernels else None, decoded=False)


def ternarize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The int8 codes and the gamma that a forward on the weight's device multiplies by. No autograd here."""
    device = describe(weight.device)
    codes, gamma = empty(weight, weight.shape, torch.int8), empty(weight, (1,), torch.float32)
    backend(device).find_gamma(device, weight, gamma)
    backend(device).cast_weight(device, weight, gamma, codes)
    return codes, gamma
