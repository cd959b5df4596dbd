"""Choosing tiles for the frozen kernels and launching them. Outputs are contiguous."""

import functools
import math
from dataclasses import dataclass

import torch
from triton import next_power_of_2

from gpuopt.quant.frozen import kernels
from gpuopt.quant.frozen.hopper import launcher as hopper
from gpuopt.quant.frozen.hopper.config import takes_values
from gpuopt.quant.frozen.layout import Packed, Packing
from gpuopt.quant.frozen.quip.rotation import Rotation
from gpuopt.quant.frozen.rotate_kernels import rotate_kernel
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Dtypes, Launch, Tile, dtypes_of
from gpuopt.runtime.memory import cdiv

Tensor = torch.Tensor
MOST_TOKENS = 128  # for the plain kernel. Beyond it, decoding once for an ordinary matmul is faster
UNPACK_TILE = Tile(16, 256, warps=4)


@dataclass(frozen=True)
class FrozenConfig:
    """A program takes `tokens` by `rows` of the result, and each of its threads `span` weights of a row at a step."""

    tokens: int
    rows: int
    warps: int
    span: int
    ahead: bool  # whether it reads the next step's codes before it decodes this one's
    registers: int | None = None


@dataclass(frozen=True)
class RotateConfig:
    """A program takes `strip` rows of one token's result, and `chunk` of its input's at a step."""

    strip: int
    chunk: int
    warps: int


def _span(packing: Packing) -> int:
    return 16 if packing.bits == 8 else 32


def _sizes(x: Tensor, out: Tensor) -> tuple[int, int, int]:
    return math.prod(x.shape[:-1]), out.shape[-1], x.shape[-1]


def decodes_in_registers(device: Device, x: Tensor, packing: Packing, out: Tensor) -> bool:
    return x.numel() <= MOST_TOKENS * x.shape[-1] or takes_values(device, packing, _sizes(x, out), x.dtype)


def choose_frozen(device: Device, packing: Packing, sizes: tuple[int, int, int], dtype: torch.dtype) -> FrozenConfig:
    """The most warps that all run at once, since a second wave would have too few reads in flight.

    A program with more rows reads x less often, which counts for more with more tokens or fewer bits.
    """
    M, N, K = sizes
    share = N * cdiv(M, 32) / device.sms  # rows for each SM
    if M > 16:
        return _for_32_tokens(packing, share)
    if M > 8:
        return _for_16_tokens(packing, share)
    return _for_8_tokens(packing, share, M, K, dtype)


def _for_32_tokens(packing: Packing, share: float) -> FrozenConfig:
    config = functools.partial(FrozenConfig, tokens=32, span=_span(packing), ahead=True)
    if share <= 32:
        return config(rows=32, warps=8)
    if share <= 64:
        return config(rows=32, warps=4)
    return config(rows=64, warps=4 if share <= 128 else 2)


def _for_16_tokens(packing: Packing, share: float) -> FrozenConfig:
    config = functools.partial(FrozenConfig, tokens=16, span=_span(packing), ahead=True)
    if share <= (16 if packing.bits == 2 else 32):
        return config(rows=16, warps=8, ahead=False)
    if share <= 64:
        return config(rows=32, warps=8)
    return config(rows=64 if packing.element == "ternary" else 32, warps=4)


def _for_8_tokens(packing: Packing, share: float, M: int, K: int, dtype: torch.dtype) -> FrozenConfig:
    # With more than one token, reads of x so far apart cost more than wider reads of codes save.
    span = 64 if packing.element == "ternary" and M == 1 else _span(packing)
    config = functools.partial(FrozenConfig, tokens=8, span=span, ahead=span == 32)
    if share <= 32:
        return config(rows=16, warps=16 if K >= 512 * span else 8)
    warps = 8 if share <= 64 else 4
    if packing.is_rotated:
        return config(rows=32, warps=warps)
    if share <= 128 or packing.bits == 8:
        return config(rows=16, warps=warps)
    if dtype == torch.bfloat16:  # seven programs fit an SM
        return config(rows=32, warps=warps, ahead=False, registers=72)
    return config(rows=32, warps=warps)


def choose_rotate(device: Device, tokens: int, order: int, dtype: torch.dtype) -> RotateConfig:
    """Few tokens need many programs and few steps; many tokens, that each is read seldom."""
    fit = min(max(next_power_of_2(order), 16), 64)
    if dtype != torch.float32:  # whose larger tiles would not fit every device's shared memory
        if tokens * cdiv(order, 16) > 4 * device.sms:
            return RotateConfig(fit, fit, 4)
        if order > 128:
            return RotateConfig(16, 256, 8)
    return RotateConfig(16, fit, 4)


@functools.lru_cache(PLANS_KEPT)
def _plan(device: Device, packing: Packing, sizes: tuple[int, int, int], dtypes: Dtypes) -> Launch:
    assert dtypes[0] is not None
    config = choose_frozen(device, packing, sizes, dtypes[0])
    constants = dict(TOKENS=config.tokens, ROWS=config.rows, WARPS=config.warps, SPAN=config.span, AHEAD=config.ahead)
    programs = cdiv(sizes[0], config.tokens) * cdiv(sizes[1], config.rows)
    options = dict(PACKING=packing, **constants, num_warps=config.warps, num_stages=1, maxnreg=config.registers)
    return Launch(kernels.frozen_matmul_kernel, programs, sizes, options)


def multiply(device: Device, x: Tensor, packing: Packing, packed: Packed, out: Tensor, bias: Tensor | None) -> None:
    sizes = _sizes(x, out)
    if takes_values(device, packing, sizes, x.dtype):
        hopper.multiply_values(device, x, packing, packed, out, bias)
        return
    launch = _plan(device, packing, sizes, dtypes_of(x, bias))
    launch(x.contiguous(), out, None if bias is None else bias.contiguous(), *packed[:5])


@functools.lru_cache(PLANS_KEPT)
def _plan_unpack(device: Device, packing: Packing, shape: tuple[int, int], dtype: torch.dtype) -> Launch:
    constants = UNPACK_TILE.constants(PACKING=packing, SPAN=_span(packing))
    return Launch(kernels.unpack_kernel, UNPACK_TILE.programs(*shape), shape, constants)


def unpack(device: Device, packing: Packing, packed: Packed, out: Tensor) -> None:
    launch = _plan_unpack(device, packing, tuple(out.shape), out.dtype)
    launch(out, packed.codes, packed.scales, packed.residual, packed.table)


@functools.lru_cache(PLANS_KEPT)
def _plan_rotate(device: Device, tokens: int, width: int, a: int, b: int, inverse: bool, dtypes: Dtypes) -> Launch:
    assert dtypes[0] is not None
    config = choose_rotate(device, tokens, a, dtypes[0])
    constants = dict(B=b, INVERSE=inverse, STRIP=config.strip, CHUNK=config.chunk, num_warps=config.warps, num_stages=1)
    return Launch(rotate_kernel, tokens * cdiv(a, config.strip), (width, a, a**-0.5), constants)


def rotate(device: Device, x: Tensor, rotation: Rotation, out: Tensor) -> None:
    (tokens, width), a = x.shape, len(rotation.mixer)
    launch = _plan_rotate(device, tokens, width, a, out.shape[1] // a, False, dtypes_of(x))
    launch(x.contiguous(), out, None, *rotation)


def unrotate(device: Device, y: Tensor, rotation: Rotation, out: Tensor, bias: Tensor | None) -> None:
    (tokens, padded), a = y.shape, len(rotation.mixer)
    launch = _plan_rotate(device, tokens, out.shape[-1], a, padded // a, True, dtypes_of(y, bias))
    launch(y, out, None if bias is None else bias.contiguous(), *rotation)
