"""Recording a plan: what stands for a tensor meanwhile, and the steps that are noted in place of being run."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gpuopt.runtime.memory import contiguous_strides


class _Recording(threading.local):
    steps: list[tuple[Any, tuple[Any, ...]]] | None = None  # each a `Launch` or a function, and its arguments


recording = _Recording()


def compute(function: Callable[..., object], *arguments: Any) -> None:
    """Call a PyTorch function that writes to one of its tensors, or make that a step of the plan being recorded."""
    if recording.steps is None:
        function(*arguments)
    else:
        recording.steps.append((function, arguments))


def pause(*outputs: Any) -> None:
    """Mark the step from which a plan's caller may run the rest later. The rest must write only these outputs."""
    if recording.steps is not None:
        recording.steps.append((pause, outputs))


def leaves(arguments: Sequence[Any]) -> Iterator[Any]:
    """The tensors or buffers among arguments, which may be nested in tuples."""
    for argument in arguments:
        if type(argument) is tuple:
            yield from leaves(argument)
        elif argument is not None and isinstance(argument, (Buffer, torch.Tensor)):
            yield argument


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is tuple:
        return tuple([None if item is None else map_leaves(function, item) for item in value])
    return function(value) if isinstance(value, (Buffer, torch.Tensor)) else value


@dataclass(eq=False)
class Memory:
    size: int  # in bytes


class Buffer:
    """A layout at an offset in some `memory`, which has no address yet.

    It has the few members of a Tensor that launchers use. Any other raises, so no work can go unrecorded.
    """

    def __init__(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        memory: Memory | None = None,
        offset: int = 0,
    ) -> None:
        self.shape, self._strides, self.dtype, self.itemsize = tuple(shape), tuple(strides), dtype, dtype.itemsize
        self.offset = offset
        self.memory: Memory = memory or Memory(self.numel() * dtype.itemsize)

    def new_empty(self, shape: Sequence[int], dtype: torch.dtype) -> "Buffer":
        return Buffer(shape, contiguous_strides(tuple(shape)), dtype)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self._strides if dim is None else self._strides[dim]

    def data_ptr(self) -> int:
        """Only its alignment means anything."""
        return self.offset

    def is_contiguous(self) -> bool:
        layout = zip(self.shape, self._strides, contiguous_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in layout)

    def contiguous(self) -> "Buffer":
        if self.is_contiguous():
            return self
        copy = self.new_empty(self.shape, self.dtype)
        compute(torch.Tensor.copy_, copy, self)
        return copy

    def reshape(self, *sizes: Any) -> "Buffer":
        shape = tuple(sizes[0] if isinstance(sizes[0], tuple) else sizes)
        strides = contiguous_strides(shape)
        if not self.is_contiguous():
            try:
                strides = torch.empty_strided(self.shape, self._strides, device="meta").view(shape).stride()
            except RuntimeError:
                return self.contiguous().reshape(shape)
        return Buffer(shape, strides, self.dtype, self.memory, self.offset)

    @property
    def mT(self) -> "Buffer":
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (self.shape, self._strides))
        return Buffer(shape, strides, self.dtype, self.memory, self.offset)

    def t(self) -> "Buffer":
        return self.mT

    def narrow(self, dim: int, start: int, length: int) -> "Buffer":
        shape, skipped = (*self.shape[:dim], length, *self.shape[dim + 1 :]), start * self._strides[dim]
        return Buffer(shape, self._strides, self.dtype, self.memory, self.offset + skipped * self.itemsize)

    def view(self, dtype: torch.dtype) -> "Buffer":
        """Of a contiguous buffer."""
        shape = (*self.shape[:-1], self.shape[-1] * self.itemsize // dtype.itemsize)
        return Buffer(shape, contiguous_strides(shape), dtype, self.memory, self.offset)

    def __getitem__(self, part: slice) -> "Buffer":
        """Of a contiguous vector."""
        start, stop, _ = part.indices(self.shape[0])
        return self.narrow(0, start, stop - start)
