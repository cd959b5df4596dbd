"""Softmax in plain PyTorch, in float32. Each function takes its launcher's arguments, and writes the same output."""

import torch

from gpuopt.runtime.device import Device


def forward(device: Device, dim: int, x: torch.Tensor, y: torch.Tensor) -> None:
    y.copy_(torch.softmax(x.float(), dim))


def backward(device: Device, dim: int, dy: torch.Tensor, y: torch.Tensor, dx: torch.Tensor) -> None:
    dy, y = dy.float().contiguous(), y.float()
    dx.copy_(y * (dy - (y * dy).sum(dim, keepdim=True)))
