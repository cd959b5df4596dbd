"""Gluon's Hopper names, aliased here because they move between Triton releases."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from triton.experimental.gluon import jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = [
    "Descriptor",
    "Shared",
    "arrive_after_copies",
    "barrier",
    "copy_load",
    "descriptor_maker",
    "fence_async_shared",
    "gl",
    "jit",
    "mbarrier",
    "mma_v2",
    "reinterpret",
    "tma_load",
    "tma_store",
    "tma_store_wait",
    "warpgroup_mma",
    "warpgroup_mma_init",
    "warpgroup_mma_wait",
]

Shared: TypeAlias = gl.shared_memory_descriptor
Descriptor: TypeAlias = tma.tensor_descriptor

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_store_wait = tma.store_wait
copy_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
arrive_after_copies = async_copy.mbarrier_arrive
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(Shared, "reinterpret", None) or Shared._reinterpret

_TYPES = {
    torch.int8: gl.int8,
    torch.int32: gl.int32,
    torch.float8_e4m3fn: gl.float8e4nv,
    torch.float8_e5m2: gl.float8e5,
    torch.bfloat16: gl.bfloat16,
    torch.float16: gl.float16,
    torch.float32: gl.float32,
}


def descriptor_maker(dtype: torch.dtype, tile: Sequence[int]) -> Callable[..., Any]:
    """Gluon's descriptor, taking the arguments of Triton's."""
    return partial(TensorDescriptor, layout=gl.NVMMASharedLayout.get_default_for(list(tile), _TYPES[dtype]))
