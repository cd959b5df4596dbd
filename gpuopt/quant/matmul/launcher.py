"""Choosing a scaled matmul kernel, its tile and its schedule, and launching it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from gpuopt.ops.matmul.config import SIXTEEN_BIT, MatmulConfig, Schedule, choose_matmul
from gpuopt.ops.matmul.kernels import tiled_matmul_kernel
from gpuopt.ops.matmul.launcher import plan_finish
from gpuopt.quant.formats import FLOAT
from gpuopt.quant.groups import TILE_ROWS, Grouping
from gpuopt.quant.matmul import kernels
from gpuopt.quant.operand import Product, scale_grid, tensor_scale
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import Launch, dtypes_of
from gpuopt.runtime.memory import cdiv, empty
from gpuopt.runtime.tma import LARGEST_SIZE, WINDOW, Describer, clipped

Tensor = torch.Tensor
# At the power limit a part of a wave runs faster than a full one, so a small gain from splitting it is none.
_config = partial(MatmulConfig, least_gain=0.05)
FOLDED = (
    _config(True, 128, 256, 256, stages=2, warps=4, rate=1.75),
    _config(False, 128, 128, 128, stages=3, warps=8, rate=1.05),
    _config(False, 64, 64, 128, stages=4, warps=4, rate=0.7),
)
BLOCK_FP8 = (replace(FOLDED[0], tile_k=128, stages=4), *FOLDED[1:])  # a step is a block
_BLOCK_SCALED = (_config(False, 128, 128, 128, stages=3, warps=8, rate=1.75),)
_DECODED = tuple(config for config in SIXTEEN_BIT if not (config.gluon or config.tma))  # with a low-rank term
_MOST_PRODUCTS = 3  # in one launch of Hopper's kernel


class _Grouped(NamedTuple):
    """A kernel's arguments for a product in groups."""

    table: Tensor | None = None
    sizes: tuple[int, ...] | None = None
    along_k: bool = False


_UNGROUPED = _Grouped()


def fits_tma(product: Product) -> bool:
    """TMA needs rows aligned to 16 bytes, no empty dimension, and coordinates that fit 32 bits."""
    sizes = product.sizes
    return sizes[1] * product.out.itemsize % 16 == 0 and min(sizes) > 0 and max(sizes) <= LARGEST_SIZE


def choose(device: Device, products: Sequence[Product]) -> tuple[MatmulConfig, Schedule]:
    encoding = products[0].b.encoding
    configs = FOLDED if encoding.folded else BLOCK_FP8 if encoding.format.scale is FLOAT else _BLOCK_SCALED
    sizes, fits = [(1, *product.sizes) for product in products], all(map(fits_tma, products))
    return choose_matmul(device, sizes, _DECODED if encoding.decoded else configs, fits, fits)


def describe_operands(config: MatmulConfig, product: Product) -> list[tuple[Tensor | None, Describer | None]]:
    """The codes of a and b, which Hopper's kernels load half a tile at a time."""
    described: list[tuple[Tensor | None, Describer | None]] = []
    for copy, tile in ((product.a, config.tile_m), (product.b, config.tile_n)):
        dtype, shape = copy.encoding.format.element.dtype, (math.prod(copy.data.shape[:-1]), copy.data.shape[-1])
        described.append((copy.data, Describer(dtype, shape, (shape[1], 1), (tile // 2, config.tile_k), True)))
    return described


def _hopper(
    device: Device,
    config: MatmulConfig,
    schedule: Schedule,
    products: Sequence[Product],
    partial_sums: Tensor | None,
    grouped: _Grouped = _UNGROUPED,
) -> None:
    # Imported late, so that a Triton whose Gluon has changed can still run the plain kernel.
    from gpuopt.quant.matmul.hopper.products import hopper_fp8_kernel

    folded = products[0].b.encoding.folded
    staged = (256 if folded else 128) // products[0].out.itemsize  # what shared memory is left for
    described: list[tuple[Tensor | None, Describer | None]] = []
    for product in products:
        (a, b, out, bias, residual, _), (M, N, K) = product, product.sizes
        described += describe_operands(config, product)
        whole = Describer(out.dtype, (M, N), (N, 1), (64, staged), True)
        described.append((out, whole if grouped.table is None else clipped(out.dtype, N, (64, staged))))
    described += [(None, None)] * (3 * _MOST_PRODUCTS - len(described))
    for copy, lines, tile in ((a, M, config.tile_m), (b, N, config.tile_n)):
        across, along = scale_grid(lines, K, copy.encoding)
        blocks = copy.scale, Describer(torch.float32, (along, across), (across, 1), (1, tile), True)
        described.append((None, None) if folded else blocks)
    described.append((None, None) if residual is None else (residual, described[2][1]))
    tensors, descriptors = zip(*described, strict=True)
    scalars = (schedule.whole, schedule.tail, schedule.share, schedule.units, grouped.sizes)
    shared = None if folded else b.encoding.format.lines
    constants = dict(config.constants(), PRODUCTS=len(products), SHARED=shared, LOCAL=a.encoding.local)
    constants.update(ALONG_K=grouped.along_k)
    terms, some = None, next((product.low_rank for product in products if product.low_rank), None)
    if some is not None:  # a product that has none is given another's, of which it reads nothing
        terms = tuple((product.low_rank or some).tensors for product in products)
        adapted = sum(1 << index for index, product in enumerate(products) if product.low_rank)
        constants.update(RANK=some.left.shape[1], ADAPTED=adapted)
    launch = Launch(hopper_fp8_kernel, min(schedule.units, device.sms), scalars, constants, descriptors)
    scales = tuple((product.a.scale, product.b.scale) for product in products) if folded else None
    biases = None if bias is None else tuple(product.bias for product in products)
    launch(*tensors, scales, biases, terms, partial_sums, grouped.table)


def _plain(
    device: Device,
    config: MatmulConfig,
    schedule: Schedule,
    products: Sequence[Product],
    partial_sums: Tensor | None,
    grouped: _Grouped = _UNGROUPED,
) -> None:
    ((a, b, out, bias, residual, low_rank),), (M, N, K) = products, products[0].sizes
    decoded = a.encoding.decoded
    is_fp8 = not decoded and (b.encoding.folded or a.encoding.format.scale is FLOAT)
    codes = [x.data.view(x.encoding.format.element.dtype) if is_fp8 and device.has_fp8 else x.data for x in (a, b)]
    scales: tuple[Tensor | None, ...] = (None, None, a.scale, b.scale)  # the epilogue's, then the steps'
    if decoded:
        scales = (a.scale, b.scale, None, None) if a.encoding.header else (None,) * 4
    elif b.encoding.folded:
        scales = (None, b.scale, a.scale, None) if a.encoding.local else (a.scale, b.scale, None, None)
    elif a.encoding.header:
        assert a.scale is not None and b.scale is not None
        scales = (tensor_scale(a.scale), tensor_scale(b.scale), a.scale, b.scale)
    # Triton merges `total += dot(...)` into the dot unless this is set. Hopper sets it by default.
    imprecise = None if device.capability == 90 or not device.has_fp8 else config.tile_k
    constants = dict(
        config.constants(),
        A_AXIS=0 if a.encoding.folded else None,
        B_AXIS=1 if b.encoding.folded else None,
        STEP=None if decoded else kernels.fp8_step if is_fp8 else kernels.block_scaled_step,
        OPERANDS=kernels.Operands(a.encoding, b.encoding, imprecise),
        RANK=0 if low_rank is None else low_rank.left.shape[1],
        ALONG_K=grouped.along_k,
    )
    pitch, (a_slice, b_slice) = a.data.shape[-1], (x.data.stride(0) * x.encoding.sliced for x in (a, b))
    strides = (pitch, 1, a_slice), (1, pitch, b_slice)
    scalars = (M, N, K, schedule.whole, schedule.tail, schedule.share, *strides, grouped.sizes)
    launch = Launch(tiled_matmul_kernel, schedule.units, scalars, constants)
    launch(*codes, out, None, bias, residual, partial_sums, *scales, low_rank and low_rank.tensors, grouped.table)


def matmul(device: Device, products: Sequence[Product]) -> None:
    """Products that Hopper's kernel takes share a launch if they are alike in their dtypes and low-rank terms."""
    products = [x if x.bias is None else x._replace(bias=x.bias.contiguous()) for x in products]
    config, schedule = choose(device, products)
    alike = len({dtypes_of(product.out, product.bias) for product in products}) == 1
    alike &= len({(term.left.shape[1], term.mask is None) for *_, term in products if term is not None}) <= 1
    if len(products) > (_MOST_PRODUCTS if alike and config.gluon else 1):
        for product in products:
            matmul(device, [product])
        return

    area, first = config.tile_m * config.tile_n, 0
    room = empty(products[0].out, (schedule.tail * schedule.splits * area,), torch.float32)
    (_hopper if config.gluon else _plain)(device, config, schedule, products, room if schedule.tail else None)
    for product in products:
        M, N, _ = product.sizes
        tiles = config.tiles(1, M, N)
        whole = min(max(schedule.whole - first, 0), tiles)  # of this product's tiles
        finish = plan_finish(config, schedule._replace(whole=whole), M, N, tiles - whole)
        finish(room[max(first - schedule.whole, 0) * area :], product.out, None, product.bias, product.residual)
        first += tiles


def matmul_in_groups(device: Device, product: Product, grouping: Grouping) -> None:
    """Of a local a and a folded b. No tile is split, since the host does not know how long or how many they are."""
    (a, b, out, *_), (M, N, K), (groups, along_k, *steps) = product, product.sizes, grouping
    lines = max(math.prod(x.shape[:-1]) for x in (a.data, b.data, out))
    config = FOLDED[0 if device.gluon and fits_tma(product) and out.numel() and lines <= WINDOW else 1]
    assert config.tile_m == TILE_ROWS and groups.tiles is not None
    units = config.tiles(groups.number, M, N) if along_k else (groups.tiles.shape[0] - 1) * cdiv(N, config.tile_n)
    grouped = _Grouped(groups.starts if along_k else groups.tiles, (M, N, K, b.data.shape[1], *steps), along_k)
    (_hopper if config.gluon else _plain)(device, config, Schedule(units, 0, 0, 0), [product], None, grouped)
