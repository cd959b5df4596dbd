"""Choosing an FP8 matmul kernel and its tile, and launching it."""

import functools

import torch
from triton import cdiv

from gpuopt.ops.matmul.config import MatmulConfig
from gpuopt.quant.matmul import kernels
from gpuopt.quant.operand import Encoding, Operand
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Launch
from gpuopt.runtime.tma import LARGEST_SIZE, describer

_FP8 = (
    MatmulConfig(True, 128, 256, 256, stages=2, warps=4, rate=1.0),
    MatmulConfig(False, 128, 128, 128, stages=3, warps=8, rate=0.6),
    MatmulConfig(False, 64, 64, 128, stages=4, warps=4, rate=0.4),
)


def choose_matmul(device: Device, M: int, N: int, K: int, out_dtype: torch.dtype) -> MatmulConfig:
    """The config whose waves of tiles finish first."""
    # TMA needs rows aligned to 16 bytes, no empty dimension, and coordinates that fit 32 bits.
    tma = device.gluon and N * out_dtype.itemsize % 16 == 0 and min(M, N, K) > 0 and max(M, N, K) <= LARGEST_SIZE

    def cost(config: MatmulConfig) -> float:
        waves = cdiv(cdiv(M, config.tile_m) * cdiv(N, config.tile_n), device.processors)
        return waves * config.tile_m * config.tile_n * cdiv(K, config.tile_k) * config.tile_k / config.rate

    return min((config for config in _FP8 if tma or not config.gluon), key=cost)


def _hopper_launch(
    config: MatmulConfig, programs: int, sizes: tuple[int, int, int], dtypes: tuple[torch.dtype, ...]
) -> Launch:
    # Imported late, so that a Triton whose Gluon has changed can still run the plain kernel.
    from gpuopt.quant.matmul import hopper

    (M, N, K), (a_dtype, b_dtype, out_dtype) = sizes, dtypes
    descriptors = (
        describer(a_dtype, (M, K), (K, 1), (64, config.tile_k), gluon=True),
        describer(b_dtype, (N, K), (K, 1), (128, config.tile_k), gluon=True),
        describer(out_dtype, (M, N), (N, 1), (64, 256 // out_dtype.itemsize), gluon=True),  # the shared memory left
    )
    return Launch(hopper.fp8_kernel, programs, sizes, config.constants(), descriptors)


@functools.lru_cache(PLANS_KEPT)
def _plan_matmul(
    device: Device,
    sizes: tuple[int, int, int],
    a: Encoding,
    b: Encoding,
    out_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
) -> Launch:
    config = choose_matmul(device, *sizes, out_dtype)
    tiles = cdiv(sizes[0], config.tile_m) * cdiv(sizes[1], config.tile_n)
    if config.gluon:
        dtypes = (a.format.element.dtype, b.format.element.dtype)
        return _hopper_launch(config, min(tiles, device.processors), sizes, (*dtypes, out_dtype))
    constants = dict(
        A_ELEMENT=a.format.element,
        B_ELEMENT=b.format.element,
        # Triton merges `total += dot(...)` into the dot unless this is set. Hopper sets it by default.
        IMPRECISE=None if device.capability == 90 else config.tile_k,
        **config.constants(),
    )
    return Launch(kernels.plain_fp8_kernel, tiles, sizes, constants)


def matmul(device: Device, a: Operand, b: Operand, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    sizes = (a.data.shape[0], *b.data.shape)
    launch = _plan_matmul(device, sizes, a.encoding, b.encoding, out.dtype, None if bias is None else bias.dtype)
    launch(a.data, b.data, out, a.scale, b.scale, None if bias is None else bias.contiguous())
