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
Layouts = tuple[tuple[torch.Size, tuple[int, ...], torch.dtype], ...]
_PROGRAMS = 8  # for each SM, where a backward sums the weight's gradient


def choose_tile(half: int) -> Tile:
    """Of each half."""
    return Tile(*whole_rows(half, 2048, per_thread=16))


def _layouts(*tensors: Tensor) -> Layouts:
    return tuple([(x.shape, x.stride(), x.dtype) for x in tensors])


def _in_order(swapped: bool, layouts: Layouts) -> tuple[tuple[int, int, int, int], Strides]:
    """The first tensor's sizes and each one's strides, in the result's order. A dimension of 1 is broadcast."""
    order, shape = (0, 2, 1, 3) if swapped else range(4), layouts[0][0]
    strides = tuple(tuple((sizes[dim] != 1) * steps[dim] for dim in order) for sizes, steps, _ in layouts)
    return (shape[:3].numel() if shape[3] else 0, shape[order[1]], shape[order[2]], shape[3] // 2), strides


@functools.lru_cache(PLANS_KEPT)
def _plan_forward(device: Device, norm: Norm, swapped: bool, layouts: Layouts, dtypes: Dtypes) -> Launch:
    (sizes, strides), rounds = _in_order(swapped, layouts), norm.dtype != torch.float32
    tile = choose_tile(sizes[3])
    constants = tile.constants(OFFSET=norm.offset, ROUND_FIRST=norm.round_first, ROUND_NORMED=rounds)
    return Launch(kernels.rotary_kernel, cdiv(sizes[0], tile.height), (*sizes, strides, norm.eps), constants)


def forward(
    device: Device, norm: Norm, swapped: bool, x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, y: Tensor
) -> None:
    launch = _plan_forward(device, norm, swapped, _layouts(x, cos, sin), dtypes_of(weight))
    launch(x, cos, sin, None if weight is None else weight.contiguous(), y)


@functools.lru_cache(PLANS_KEPT)
def _plan_backward(
    device: Device, norm: Norm, swapped: bool, layouts: Layouts, dtypes: Dtypes
) -> tuple[Launch, Launch]:
    """The last of the `dtypes` is that of any gradient of the weight."""
    sizes, strides = _in_order(swapped, layouts)
    tile = choose_tile(sizes[3])
    tiles = cdiv(sizes[0], tile.height)
    turns = 1 if dtypes[-1] is None else max(cdiv(tiles, device.sms * _PROGRAMS), 1)
    constants, bands = tile.constants(OFFSET=norm.offset, ROUND_FIRST=norm.round_first), cdiv(tiles, turns)
    write = Launch(kernels.rotary_backward_kernel, bands, (*sizes, turns, strides, norm.eps), constants)
    return write, plan_sums(bands, 2 * sizes[3])


def backward(
    device: Device,
    norm: Norm,
    swapped: bool,
    dy: Tensor,
    x: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    weight: Tensor | None,
    dx: Tensor,
    dweight: Tensor | None,
) -> None:
    layouts = _layouts(dy, dy if x is None else x, cos, sin)
    write, finish_sums = _plan_backward(device, norm, swapped, layouts, dtypes_of(weight, dx, dweight))
    partial_sums = None if dweight is None else empty(dx, (write.programs, dy.shape[3]), torch.float32)
    write(dy, x, cos, sin, None if weight is None else weight.contiguous(), dx, partial_sums)
    if dweight is not None:
        finish_sums(partial_sums, dweight)
