"""What autocast would do to the PyTorch op that one of ours stands in for."""

import torch

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "mps": "AutocastMPS", "xpu": "AutocastXPU"}


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """The dtype of matmuls on x's device, or None if autocast is off there."""
    if x.is_meta:
        return None
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def autocast_devices(op: str) -> tuple[str, ...]:
    """The device types on which autocast has a rule for an aten op. They differ between PyTorch releases."""
    return tuple(kind for kind, key in _KEYS.items() if torch._C._dispatch_has_kernel_for_dispatch_key(op, key))


def is_autocast(x: torch.Tensor, devices: tuple[str, ...]) -> bool:
    """Whether autocast is on for x, and x is on one of these device types."""
    return x.device.type in devices and torch.is_autocast_enabled(x.device.type)
