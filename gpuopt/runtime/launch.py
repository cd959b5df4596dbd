"""Launching a kernel, with everything that a shape decides worked out once."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from operator import attrgetter
from typing import Any

import torch

from gpuopt.runtime import compat
from gpuopt.runtime.memory import ALIGNMENT, cdiv
from gpuopt.runtime.recording import leaves, map_leaves, recording
from gpuopt.runtime.tma import Describer

# Launchers keep this many shapes each. A shape that has dropped out is planned again, not compiled again.
PLANS_KEPT = 4096

# A launch is bound to the strides and dtypes that it first sees, so they key its plan. None stands for no tensor.
Strides = tuple[tuple[int, ...] | None, ...]
Dtypes = tuple[torch.dtype | None, ...]


def dtypes_of(*tensors: torch.Tensor | None) -> Dtypes:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


@dataclass(frozen=True)
class Tile:
    """The part of a matrix that a program holds at once."""

    height: int
    width: int
    warps: int
    registers: int | None = None  # a cap for each thread, which lets more tiles be in flight

    def programs(self, height: int, width: int) -> int:
        return cdiv(height, self.height) * cdiv(width, self.width)

    def constants(self, **others: object) -> dict[str, object]:
        return dict(others, HEIGHT=self.height, WIDTH=self.width, num_warps=self.warps, maxnreg=self.registers)


def _specialization(scalar: Any, only_type: bool = False) -> Any:
    """All that Triton compiles into a kernel of a scalar's value."""
    if type(scalar) is int:
        return abs(scalar) < 2**31, only_type or (scalar == 1, scalar % 16 == 0)
    return tuple([_specialization(item) for item in scalar]) if isinstance(scalar, tuple) else type(scalar)


_binders: dict[Hashable, Any] = {}  # for each kernel that has been compiled, so that a new shape need not ask Triton


@dataclass(eq=False)
class Launch:
    """A kernel bound to its grid, scalars and compile-time constants. Call it with the tensors.

    A kernel's parameters are its tensors, then its scalars, then its constants. Every call must pass the same
    dtypes, shapes and device, and None in the same places. In a plan, tensors may be nested in tuples.
    """

    kernel: Any
    programs: int
    scalars: Sequence[Any]
    constants: dict[str, Any]
    descriptors: Sequence[Describer | None] = ()  # of the leading tensors, which the kernel takes as TMA descriptors
    direct: compat.DirectLaunch | None = field(default=None, init=False, repr=False)
    _gpu: int = field(default=0, init=False, repr=False)

    def __call__(self, *tensors: Any) -> None:
        if self.programs == 0:
            return
        if recording.steps is not None:
            recording.steps.append((self, tensors))
            return
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        if math.gcd(ALIGNMENT, *addresses) == ALIGNMENT:
            if self.direct is None and (gpu := compat.direct_gpu(next(leaves(tensors)).device)) is not None:
                self.bind(tensors, gpu)
            if self.direct is not None and (stream := compat.direct_stream(self._gpu)) is not None:
                self.direct(stream, addresses)
                return
        self.run(*tensors)

    def run(self, *tensors: Any) -> None:
        """Launch through Triton, which compiles the kernel if need be."""
        first, described = next(leaves(tensors)), zip_longest(tensors, self.descriptors)
        arguments = [tensor if describer is None else describer.describe(tensor) for tensor, describer in described]
        with torch.cuda.device_of(first):
            if self.descriptors and first.is_cuda:
                torch.cuda.set_device(first.device)  # encoding needs a context, which a new thread lacks
            compiled, gpu = self._through_triton(arguments), compat.direct_gpu(first.device)
        if self.direct is None and gpu is not None and not any(x.data_ptr() % ALIGNMENT for x in leaves(tensors)):
            _binders[self._key(tensors, gpu)] = compat.direct_launcher(compiled)
            self.bind(tensors, gpu)

    def bind(self, tensors: tuple[Any, ...], gpu: int) -> None:
        """Set `direct`, for aligned tensors or buffers like these, if the kernel has been compiled for them."""
        if self.direct is None and (binder := _binders.get(self._key(tensors, gpu))) is not None:
            self._gpu, self.direct = gpu, binder(self.programs, self.descriptors, self.scalars)

    def _key(self, tensors: tuple[Any, ...], gpu: int) -> Hashable:
        dtypes, tiles = map_leaves(attrgetter("dtype"), tensors), [d and (d.dtype, d.tile) for d in self.descriptors]
        only_types = [name in self.kernel.do_not_specialize for name in self.kernel.arg_names[len(tensors) :]]
        scalars = map(_specialization, self.scalars, only_types)
        return self.kernel.fn, gpu, dtypes, *tiles, *scalars, *self.constants.items()

    def _through_triton(self, arguments: Sequence[Any]) -> Any:
        return self.kernel[(self.programs,)](*arguments, *self.scalars, enable_fp_fusion=True, **self.constants)
