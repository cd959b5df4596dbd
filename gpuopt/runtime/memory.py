"""Allocating results, and seeing a tensor as a matrix."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.runtime import compat

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
ALIGNMENT = 16  # bytes. TMA needs it, and Triton specializes a kernel on whether each address has it


@functools.lru_cache(4096)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    sizes = [max(size, 1) for size in shape]
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(shape)))


def empty(
    like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...] | None = None
) -> torch.Tensor:
    """`like.new_empty(shape, dtype=dtype)`, for a real or a fake tensor or, with no `strides`, a plan's buffer."""
    if type(like) in PLAIN_TYPES and like.is_cuda and like.get_device() == compat.current_gpu():
        return compat.empty_on_gpu(tuple(shape), strides or contiguous_strides(shape), dtype)
    return (
        like.new_empty(shape, dtype=dtype) if strides is None else like.new_empty_strided(shape, strides, dtype=dtype)
    )


def cdiv(size: int, part: int) -> int:
    """Triton's own takes microseconds."""
    return (size + part - 1) // part


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """Leading dimensions merged into one, without a copy where the strides allow."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def strided(x: torch.Tensor | None, shape: tuple[int, int]) -> tuple[torch.Tensor | None, tuple[int, ...] | None]:
    """x as a kernel reads it: memory, and the strides that make a matrix of this shape of it.

    A contiguous tensor is passed as it is, which spares the host a view.
    """
    if x is None:
        return None, None
    if x.is_contiguous():
        return x, (shape[1], 1)
    matrix = x.reshape(shape)
    return matrix, matrix.stride()


def all_strided(tensors: Sequence[torch.Tensor | None], shape: tuple[int, int]) -> tuple[Any, Any]:
    """The memory of each tensor, and the strides of each, as `strided` gives them."""
    memory, strides = zip(*(strided(tensor, shape) for tensor in tensors), strict=True)
    return memory, strides
