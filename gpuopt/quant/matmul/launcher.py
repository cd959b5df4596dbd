"""Choosing a matmul kernel and its tile, and launching it."""

import functools
from dataclasses import dataclass

import torch
from triton import cdiv

from gpuopt.quant.matmul import kernels
from gpuopt.quant.operand import Encoding, Operand
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Launch


@dataclass(frozen=True)
class MatmulConfig:
    gluon: bool
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    warps: int
    rate: float  # of a full wave of these tiles on an H100, against the best kernel for the operands


_FP8 = (
    MatmulConfig(True, 128, 256, 256, stages=2, warps=4, rate=1.0),
    MatmulConfig(False, 128, 128, 128, stages=3, warps=8, rate=0.6),
    MatmulConfig(False, 64, 64, 128, stages=4, warps=4, rate=0.4),
)
_BF16 = (
    MatmulConfig(True, 128, 256, 64, stages=3, warps=4, rate=1.0),
    MatmulConfig(False, 128, 128, 64, stages=3, warps=8, rate=0.73),
    MatmulConfig(False, 64, 64, 64, stages=4, warps=4, rate=0.45),
)


def choose_matmul(device: Device, M: int, N: int, K: int, fp8: bool, out_dtype: torch.dtype) -> MatmulConfig:
    """The config whose waves of tiles finish first."""
    # TMA needs rows aligned to 16 bytes, no empty dimension, and coordinates that fit 32 bits.
    tma = device.gluon and N * out_dtype.itemsize % 16 == 0 and min(M, N, K) > 0 and max(M, N, K) < 2**31 - 256

    def cost(config: MatmulConfig) -> float:
        waves = cdiv(cdiv(M, config.tile_m) * cdiv(N, config.tile_n), device.processors)
        return waves * config.tile_m * config.tile_n * cdiv(K, config.tile_k) * config.tile_k / config.rate

    return min((config for config in (_FP8 if fp8 else _BF16) if tma or not config.gluon), key=cost)


def _hopper_launch(
    config: MatmulConfig, programs: int, sizes: tuple[int, int, int], dtypes: tuple[torch.dtype, ...]
) -> Launch:
    # Imported late, so that a Triton whose Gluon has changed can still run the plain kernel.
    from gpuopt.quant.matmul import hopper
    from gpuopt.runtime.gluon import describer

    (M, N, K), (a_dtype, b_dtype, out_dtype) = sizes, dtypes
    kernel, b_rows = (hopper.bf16_kernel, 256) if a_dtype == torch.bfloat16 else (hopper.fp8_kernel, 128)
    descriptors = (
        describer(a_dtype, (M, K), (64, config.tile_k)),
        describer(b_dtype, (N, K), (b_rows, config.tile_k)),
        describer(out_dtype, (M, N), (64, b_rows * 2 // out_dtype.itemsize)),  # all the shared memory that is left
    )
    # 168 registers for each of 12 warps fill a processor; the kernel then moves the loader's to the others.
    return Launch(kernel, programs, sizes, dict(STAGES=config.stages, num_warps=config.warps, maxnreg=168), descriptors)


@functools.lru_cache(PLANS_KEPT)
def _plan_matmul(
    device: Device,
    sizes: tuple[int, int, int],
    a: Encoding,
    b: Encoding,
    out_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
) -> Launch:
    fp8 = not a.decoded
    config = choose_matmul(device, *sizes, fp8, out_dtype)
    tiles = cdiv(sizes[0], config.tile_m) * cdiv(sizes[1], config.tile_n)
    if config.gluon:
        dtypes = (a.format.element.dtype, b.format.element.dtype) if fp8 else (torch.bfloat16, torch.bfloat16)
        return _hopper_launch(config, min(tiles, device.processors), sizes, (*dtypes, out_dtype))
    constants = dict(
        A_ELEMENT=a.format.element if fp8 else None,
        B_ELEMENT=b.format.element if fp8 else None,
        # Triton merges `total += dot(...)` into the dot unless this is set. Hopper sets it by default.
        IMPRECISE=None if device.capability == 90 else config.tile_k,
        TILE_M=config.tile_m,
        TILE_N=config.tile_n,
        TILE_K=config.tile_k,
    )
    return Launch(
        kernels.matmul_kernel, tiles, sizes, dict(constants, num_warps=config.warps, num_stages=config.stages)
    )


def matmul(device: Device, a: Operand, b: Operand, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    sizes = (a.data.shape[0], *b.data.shape)
    launch = _plan_matmul(device, sizes, a.encoding, b.encoding, out.dtype, None if bias is None else bias.dtype)
    a_scale, b_scale = (None, None) if a.encoding.decoded else (a.scale, b.scale)
    launch(a.data, b.data, out, a_scale, b_scale, None if bias is None else bias.contiguous())
