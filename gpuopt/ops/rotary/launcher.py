"""Choosing tiles for the rotary kernels and launching them."""

import functools

import torch

from gpuopt.ops.norm.reference import Norm
from gpuopt.ops.rotary import kernels
from gpuopt.ops.rows import whole_rows
from gpuopt.ops.sums import plan_sums
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Dtypes, Launch, Strides, Tile, dtypes_of
from gpuopt.runtime.memory import cdiv, empty

Tensor = torch.Tensor
_PROGRAMS = 8  # for each SM, where a backward sums the weight's gradient


def choose_tile(half: int) -> Tile:
    """Of each half."""
    return Tile(*whole_rows(half, 2048, per_thread=16))


def _strides(*tensors: Tensor | None) -> Strides:
    """A dimension of one element is broadcast."""
    return tuple([x if x is None else tuple([(n != 1) * s for n, s in zip(x.shape, x.stride())]) for x in tensors])  # noqa: B905


def _sizes(shape: torch.Size) -> tuple[int, int, int, int]:
    return shape[:3].numel() if shape[3] else 0, shape[1], shape[2], shape[3] // 2


@functools.lru_cache(PLANS_KEPT)
def _plan_forward(device: Device, shape: torch.Size, norm: Norm, strides: Strides, dtypes: Dtypes) -> Launch:
    sizes, rounds = _sizes(shape), norm.dtype != torch.float32
    tile = choose_tile(sizes[3])
    constants = tile.constants(OFFSET=norm.offset, ROUND_FIRST=norm.round_first, ROUND_NORMED=rounds)
    return Launch(kernels.rotary_kernel, cdiv(sizes[0], tile.height), (*sizes, strides, norm.eps), constants)


def forward(device: Device, norm: Norm, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, y: Tensor) -> None:
    launch = _plan_forward(device, x.shape, norm, _strides(x, cos, sin), dtypes_of(x, cos, sin, weight, y))
    launch(x, cos, sin, None if weight is None else weight.contiguous(), y)


@functools.lru_cache(PLANS_KEPT)
def _plan_backward(
    device: Device, shape: torch.Size, norm: Norm, strides: Strides, dtypes: Dtypes
) -> tuple[Launch, Launch]:
    """The last of the `dtypes` is that of any gradient of the weight."""
    sizes = _sizes(shape)
    tile = choose_tile(sizes[3])
    tiles = cdiv(sizes[0], tile.height)
    turns = 1 if dtypes[-1] is None else max(cdiv(tiles, device.sms * _PROGRAMS), 1)
    constants, bands = tile.constants(OFFSET=norm.offset, ROUND_FIRST=norm.round_first), cdiv(tiles, turns)
    write = Launch(kernels.rotary_backward_kernel, bands, (*sizes, turns, strides, norm.eps), constants)
    return write, plan_sums(bands, shape[3])


def backward(
    device: Device,
    norm: Norm,
    dy: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    dx: Tensor,
    dweight: Tensor | None,
) -> None:
    dtypes = dtypes_of(dy, x, cos, sin, weight, dx, dweight)
    write, finish_sums = _plan_backward(device, dy.shape, norm, _strides(dy, dy if x is None else x, cos, sin), dtypes)
    partial_sums = None if dweight is None else empty(dx, (write.programs, dy.shape[3]), torch.float32)
    write(dy, x, cos, sin, None if weight is None else weight.contiguous(), dx, partial_sums)
    if dweight is not None:
        finish_sums(partial_sums, dweight)
