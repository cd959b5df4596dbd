"""Describing tensors to TMA, the copy engine of Hopper and later devices."""

from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

LARGEST_SIZE = 2**31 - 512  # coordinates are 32 bits, and a tile may reach past the end


class Describer(NamedTuple):
    """A tensor's memory as an array of this dtype and layout, moved in these tiles."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    tile: tuple[int, ...]
    gluon: bool

    def describe(self, tensor: torch.Tensor) -> Any:
        make: Any = TensorDescriptor
        if self.gluon:
            from gpuopt.runtime.gluon import descriptor_maker

            make = descriptor_maker(self.dtype, self.tile)
        return make(tensor.detach().view(self.dtype), list(self.shape), list(self.strides), list(self.tile))
