"""Describing tensors to TMA, the copy engine of Hopper and later devices."""

from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

LARGEST_SIZE = 2**31 - 512  # coordinates are 32 bits, and a tile may reach past the end
WINDOW = 2**30  # the most rows of a matrix that is `clipped`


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


def clipped(dtype: torch.dtype, width: int, tile: tuple[int, int]) -> Describer:
    """A contiguous matrix to which a store can say where its rows end. `warpgroup.clipped_at` gives the coordinates.

    TMA clips only at the end of a dimension. So the rows are a window that the second dimension slides until it ends
    there. The first takes the window's own length off the address, by adding a number that wraps around.
    """
    shape, strides = (WINDOW + 1, WINDOW + 1, WINDOW, width), (2**64 // WINDOW - width, width, width, 1)
    return Describer(dtype, shape, strides, (1, 1, *tile), True)
