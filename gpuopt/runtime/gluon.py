"""Gluon's Hopper names, aliased here because they move between Triton releases."""

from collections.abc import Callable
from typing import Any

import torch
from triton.experimental.gluon import jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = [
    "describer",
    "fence_async_shared",
    "gl",
    "jit",
    "mbarrier",
    "tma_load",
    "tma_store",
    "tma_store_wait",
    "warpgroup_mma",
    "warpgroup_mma_init",
    "warpgroup_mma_wait",
]

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_store_wait = tma.store_wait

_TYPES = {
    torch.float8_e4m3fn: gl.float8e4nv,
    torch.float8_e5m2: gl.float8e5,
    torch.bfloat16: gl.bfloat16,
    torch.float16: gl.float16,
    torch.float32: gl.float32,
}


def describer(dtype: torch.dtype, shape: tuple[int, int], tile: tuple[int, int]) -> Callable[[torch.Tensor], Any]:
    """A function that describes a contiguous tensor to TMA as a matrix of this dtype, moved in these tiles."""
    layout = gl.NVMMASharedLayout.get_default_for(list(tile), _TYPES[dtype])
    return lambda tensor: TensorDescriptor(tensor.view(dtype), list(shape), [shape[1], 1], list(tile), layout)
