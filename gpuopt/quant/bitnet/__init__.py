"""BitNet b1.58: ternary weights and 8-bit tokens, cast by kernel or by reference as the device allows."""

from types import ModuleType

import torch

from gpuopt.quant.bitnet import reference
from gpuopt.quant.path import Path
from gpuopt.runtime.device import HAS_TRITON, Device, describe
from gpuopt.runtime.memory import empty

if HAS_TRITON:
    from gpuopt.quant.bitnet import launcher


def backend(device: Device) -> ModuleType:
    """The launcher or the reference, which have the same functions."""
    return launcher if device.has_kernels else reference


def choose_path(device: Device) -> Path:
    return Path("ternary", "int8" if device.has_kernels else None, decoded=False)


def ternarize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The int8 codes and the gamma that a forward on the weight's device multiplies by. No autograd here."""
    device = describe(weight.device)
    codes, gamma = empty(weight, weight.shape, torch.int8), empty(weight, (1,), torch.float32)
    backend(device).find_gamma(device, weight, gamma)
    backend(device).cast_weight(device, weight, gamma, codes)
    return codes, gamma
