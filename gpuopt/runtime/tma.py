"""Describing tensors to TMA, the copy engine of Hopper and later devices."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

Describer = Callable[[torch.Tensor], Any]
LARGEST_SIZE = 2**31 - 512  # coordinates are 32 bits, and a tile may reach past the end


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def require_context() -> None:
    """Encoding a descriptor needs a current CUDA context, which a thread lacks until it has called the runtime."""
    if not _thread.has_context and torch.cuda.is_initialized():
        torch.cuda.set_device(torch.cuda.current_device())
        _thread.has_context = True


def describer(
    dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], tile: Sequence[int], gluon: bool
) -> Describer:
    """A function that describes a tensor's memory as an array of this dtype and layout, moved in these tiles."""
    make: Any = TensorDescriptor
    if gluon:
        from gpuopt.runtime.gluon import descriptor_maker

        make = descriptor_maker(dtype, tile)
    return lambda tensor: make(tensor.detach().view(dtype), list(shape), list(strides), list(tile))
