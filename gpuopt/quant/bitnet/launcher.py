"""Choosing tiles for BitNet's casts and launching them. Outputs are contiguous."""

import functools

import torch

from gpuopt.ops.rows import PART_OF_A_ROW, whole_rows
from gpuopt.quant.bitnet import kernels
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Dtypes, Launch, Tile, dtypes_of
from gpuopt.runtime.memory import cdiv, empty

Tensor = torch.Tensor
Ints = tuple[int, ...]


def choose_tile(width: int, column_stride: int = 1) -> Tile:
    """For a kernel that needs no whole rows. A transposed source takes a square, which fills cache lines both ways."""
    return Tile(*whole_rows(min(width, 1024), 4096, per_thread=32)) if column_stride == 1 else Tile(64, 64, warps=4)


def choose_token_tile(width: int) -> Tile:
    return Tile(*whole_rows(width, 4096, per_thread=32)) if width <= PART_OF_A_ROW.width else PART_OF_A_ROW


@functools.lru_cache(PLANS_KEPT)
def _plan_gamma(device: Device, shape: Ints, strides: Ints, dtype: torch.dtype) -> tuple[Launch, Launch]:
    if strides[0] < strides[1]:  # a sum may as well follow memory
        shape, strides = shape[::-1], strides[::-1]
    tile = choose_tile(shape[1])
    tiles = tile.programs(*shape)
    add = Launch(kernels.sum_magnitudes_kernel, tiles, (*shape, strides), tile.constants())
    return add, Launch(kernels.gamma_kernel, 1, (tiles, max(shape[0] * shape[1], 1)), dict(WIDTH=8192, num_warps=16))


def find_gamma(device: Device, weight: Tensor, gamma: Tensor) -> None:
    add, finish = _plan_gamma(device, tuple(weight.shape), weight.stride(), weight.dtype)
    partial_sums = empty(weight, (add.programs,), torch.float64)
    add(weight, partial_sums)
    finish(partial_sums, gamma)


@functools.lru_cache(PLANS_KEPT)
def _plan_weight(device: Device, sizes: Ints, strides: Ints, dtypes: Dtypes) -> Launch:
    """`sizes` are the height, the width and the pitch, here and below."""
    tile = choose_tile(sizes[2], strides[1])
    return Launch(kernels.cast_ternary_kernel, tile.programs(sizes[0], sizes[2]), (*sizes, strides), tile.constants())


def cast_weight(device: Device, weight: Tensor, gamma: Tensor, out: Tensor) -> None:
    _plan_weight(device, (*weight.shape, out.shape[1]), weight.stride(), dtypes_of(weight, out))(weight, gamma, out)


@functools.lru_cache(PLANS_KEPT)
def _plan_tokens(device: Device, sizes: Ints, strides: Ints, dtypes: Dtypes) -> Launch:
    tile = choose_token_tile(sizes[2])
    constants = tile.constants(WHOLE=tile.width >= sizes[2])
    return Launch(kernels.cast_tokens_kernel, cdiv(sizes[0], tile.height), (*sizes, strides), constants)


def cast_tokens(device: Device, x: Tensor, out: Tensor, scales: Tensor | None) -> None:
    _plan_tokens(device, (*x.shape, out.shape[-1]), x.stride(), dtypes_of(x, out, scales))(x, out, scales)


@functools.lru_cache(PLANS_KEPT)
def _plan_decode(device: Device, sizes: Ints, dtype: torch.dtype) -> Launch:
    tile = choose_tile(sizes[1])
    return Launch(kernels.decode_tokens_kernel, tile.programs(*sizes[:2]), sizes, tile.constants())


def decode_tokens(device: Device, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    _plan_decode(device, (*out.shape, codes.shape[1]), out.dtype)(codes, scales, out)
