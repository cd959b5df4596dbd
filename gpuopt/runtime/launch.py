"""Launching a kernel, with everything that a shape decides worked out once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from triton import cdiv

from gpuopt.runtime import direct
from gpuopt.runtime.tma import require_context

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


@dataclass(eq=False)
class Launch:
    """A kernel bound to its grid, scalars and compile-time constants. Call it with the tensors.

    A kernel's parameters are its tensors, then its scalars, then its constants. Every call must pass the same
    dtypes, shapes and device, and None in the same places.
    """

    kernel: Any
    programs: int
    scalars: Sequence[Any]
    constants: dict[str, Any]
    # Turns each of the leading tensors into the TMA descriptor that the kernel takes in its place.
    descriptors: Sequence[Callable[..., Any]] = ()
    _direct: direct.Launcher | None = field(default=None, init=False, repr=False)

    def __call__(self, *tensors: torch.Tensor | None) -> None:
        if self.descriptors:
            require_context()
        if (self._direct is not None and self._direct(tensors)) or self.programs == 0:
            return
        descriptors = [describe(tensor) for describe, tensor in zip(self.descriptors, tensors, strict=False)]
        with torch.cuda.device_of(next(tensor for tensor in tensors if tensor is not None)):
            compiled = self._through_triton([*descriptors, *tensors[len(descriptors) :]])
            if self._direct is None and compiled is not None:  # the interpreter compiles nothing
                self._direct = direct.bind(compiled, self.programs, tensors, descriptors, self.scalars)

    def _through_triton(self, arguments: Sequence[Any]) -> Any:
        return self.kernel[(self.programs,)](*arguments, *self.scalars, enable_fp_fusion=True, **self.constants)
