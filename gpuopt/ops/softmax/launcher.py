"""Choosing tiles for the softmax kernels and launching them."""

import functools
import math
from collections.abc import Sequence

import torch
from triton import next_power_of_2

from gpuopt.ops.rows import PART_OF_A_ROW, whole_rows, widest_row
from gpuopt.ops.softmax import kernels
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Dtypes, Launch, Strides, Tile, dtypes_of
from gpuopt.runtime.memory import cdiv


def choose_tile(device: Device, width: int, inner: int, backward: bool) -> Tile:
    """A tile for rows of `width` values that lie `inner` apart."""
    if inner > 1:  # memory runs across the rows, so the tile must be tall enough to fill cache lines
        height, padded, _ = whole_rows(min(width, 512), 2048, per_thread=16)
        height = min(max(height, 32), next_power_of_2(inner))
        return Tile(height, padded, max(height * padded // 1024, 1))
    if width <= (16384 if backward else widest_row(device)):
        return Tile(*whole_rows(width, 4096, per_thread=32))
    if backward or (width > 65536 and width % 16 == 0):  # one program for each SM, so that rows stay cached
        return PART_OF_A_ROW
    return Tile(1, 4096 if width % 16 else 8192, warps=16)


@functools.lru_cache(PLANS_KEPT)
def _plan(device: Device, sizes: tuple[int, int, int], strides: Strides, dtypes: Dtypes) -> Launch:
    """`sizes` and each of the `strides` are for the dimensions before softmax's, softmax's own, and those after."""
    outer, width, inner = sizes
    backward = len(dtypes) == 3
    tile = choose_tile(device, width, inner, backward)
    if inner == 1:
        batches, height, steps = 1, outer, [(each[0], each[1], 0) for each in strides if each]
    else:
        batches, height, steps = outer, inner, [(each[2], each[1], each[0]) for each in strides if each]
    kernel = kernels.softmax_backward_kernel if backward else kernels.softmax_kernel
    constants = tile.constants(WHOLE=tile.width >= width)
    return Launch(kernel, batches * cdiv(height, tile.height) if width else 0, (height, width, *steps), constants)


def _launch(device: Device, dim: int, tensors: Sequence[torch.Tensor]) -> None:
    shape = tuple(tensors[0].shape) or (1,)
    sizes = math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])
    dense = (sizes[1] * sizes[2], sizes[2], 1)
    tensors = [tensor if tensor.is_contiguous() else tensor.reshape(sizes) for tensor in tensors]
    strides = tuple(dense if tensor.is_contiguous() else tensor.stride() for tensor in tensors)
    _plan(device, sizes, strides, dtypes_of(*tensors))(*tensors)


def forward(device: Device, dim: int, x: torch.Tensor, y: torch.Tensor) -> None:
    _launch(device, dim, (x, y))


def backward(device: Device, dim: int, dy: torch.Tensor, y: torch.Tensor, dx: torch.Tensor) -> None:
    _launch(device, dim, (dy, y, dx))
