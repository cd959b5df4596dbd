"""What autocast would do to the PyTorch op that one of ours stands in for."""

from typing import TypeVar

import torch

from gpuopt.runtime.checks import check_dtype
from gpuopt.runtime.compat import has_kernel_for

Third = TypeVar("Third", torch.Tensor, torch.Tensor | None)
_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "mps": "AutocastMPS", "xpu": "AutocastXPU"}


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """The dtype of matmuls on x's device, or None if autocast is off there."""
    if x.is_meta:
        return None
    kind = "cuda" if x.is_cuda else x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def in_one_dtype(
    a: torch.Tensor, b: torch.Tensor, c: Third, names: tuple[str, str, str]
) -> tuple[torch.Tensor, torch.Tensor, Third]:
    """An op's tensors in autocast's dtype. Outside autocast they must agree."""
    dtype = autocast_dtype(a)
    if dtype is not None:
        return a.to(dtype), b.to(dtype), c if c is None else c.to(dtype)
    check_dtype(names[1], b, names[0], a, ", outside autocast")
    if c is not None:
        check_dtype(names[2], c, names[0], a, ", outside autocast")
    return a, b, c


def autocast_devices(op: str) -> tuple[str, ...]:
    """The device types on which autocast has a rule for an aten op. They differ between PyTorch releases."""
    return tuple(kind for kind, key in _KEYS.items() if has_kernel_for(op, key))


def is_autocast(x: torch.Tensor, devices: tuple[str, ...]) -> bool:
    """Whether autocast is on for x, and x is on one of these device types."""
    return x.device.type in devices and torch.is_autocast_enabled(x.device.type)
