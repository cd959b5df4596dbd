"""Choosing a scaled matmul kernel and its tile, and launching it."""

import functools
from dataclasses import replace

import torch
from triton import cdiv

from gpuopt.ops.matmul.config import MatmulConfig
from gpuopt.quant.formats import FLOAT
from gpuopt.quant.matmul import kernels
from gpuopt.quant.operand import Encoding, Operand, scale_grid
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Launch
from gpuopt.runtime.tma import LARGEST_SIZE, describer

_FP8 = (
    MatmulConfig(True, 128, 256, 256, stages=2, warps=4, rate=1.0),
    MatmulConfig(False, 128, 128, 128, stages=3, warps=8, rate=0.6),
    MatmulConfig(False, 64, 64, 128, stages=4, warps=4, rate=0.4),
)
_BLOCK_FP8 = (replace(_FP8[0], tile_k=128, stages=4), *_FP8[1:])  # a step is a block
_BLOCK_SCALED = MatmulConfig(False, 128, 128, 128, stages=3, warps=8, rate=1.0)


def choose_matmul(device: Device, M: int, N: int, K: int, out_dtype: torch.dtype, folded: bool) -> MatmulConfig:
    """The FP8 config whose waves of tiles finish first."""
    # TMA needs rows aligned to 16 bytes, no empty dimension, and coordinates that fit 32 bits.
    tma = device.gluon and N * out_dtype.itemsize % 16 == 0 and min(M, N, K) > 0 and max(M, N, K) <= LARGEST_SIZE

    def cost(config: MatmulConfig) -> float:
        waves = cdiv(cdiv(M, config.tile_m) * cdiv(N, config.tile_n), device.sms)
        return waves * config.tile_m * config.tile_n * cdiv(K, config.tile_k) * config.tile_k / config.rate

    return min((config for config in (_FP8 if folded else _BLOCK_FP8) if tma or not config.gluon), key=cost)


def _hopper_launch(
    config: MatmulConfig, programs: int, sizes: tuple[int, int, int], a: Encoding, b: Encoding, out_dtype: torch.dtype
) -> Launch:
    # Imported late, so that a Triton whose Gluon has changed can still run the plain kernel.
    from gpuopt.quant.matmul import hopper, hopper_blocks

    M, N, K = sizes
    # The folded kernel loads half a tile at a time. The output is staged in the shared memory that is left.
    parts, staged_bytes = (2, 256) if a.folded else (1, 128)
    descriptors = [
        describer(a.format.element.dtype, (M, K), (K, 1), (config.tile_m // parts, config.tile_k), gluon=True),
        describer(b.format.element.dtype, (N, K), (K, 1), (config.tile_n // parts, config.tile_k), gluon=True),
        describer(out_dtype, (M, N), (N, 1), (64, staged_bytes // out_dtype.itemsize), gluon=True),
    ]
    if a.folded:
        return Launch(hopper.fp8_kernel, programs, sizes, config.constants(), descriptors)
    for lines, tile in ((M, config.tile_m), (N, config.tile_n)):
        across, along = scale_grid(lines, K, a)
        descriptors.append(describer(torch.float32, (along, across), (across, 1), (1, tile), gluon=True))
    constants = dict(config.constants(), SHARED=b.format.lines)
    return Launch(hopper_blocks.block_fp8_kernel, programs, sizes, constants, descriptors)


@functools.lru_cache(PLANS_KEPT)
def _plan_matmul(
    device: Device,
    sizes: tuple[int, int, int],
    a: Encoding,
    b: Encoding,
    out_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
) -> Launch:
    on_fp8_cores = a.folded or a.format.scale is FLOAT
    config = choose_matmul(device, *sizes, out_dtype, a.folded) if on_fp8_cores else _BLOCK_SCALED
    tiles = cdiv(sizes[0], config.tile_m) * cdiv(sizes[1], config.tile_n)
    if config.gluon:
        return _hopper_launch(config, min(tiles, device.sms), sizes, a, b, out_dtype)
    constants: dict[str, object] = dict(config.constants(), A=a, B=b)
    if not on_fp8_cores:
        return Launch(kernels.block_scaled_kernel, tiles, sizes, constants)
    # Triton merges `total += dot(...)` into the dot unless this is set. Hopper sets it by default.
    imprecise = None if device.capability == 90 or not device.has_fp8 else config.tile_k
    return Launch(kernels.plain_fp8_kernel, tiles, sizes, dict(constants, NATIVE=device.has_fp8, IMPRECISE=imprecise))


def matmul(device: Device, a: Operand, b: Operand, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    sizes = (a.data.shape[0], *b.data.shape)
    launch = _plan_matmul(device, sizes, a.encoding, b.encoding, out.dtype, None if bias is None else bias.dtype)
    launch(a.data, b.data, out, a.scale, b.scale, None if bias is None else bias.contiguous())
