"""Casts: quantizing a matrix along its rows and its columns, by kernel or by reference as the device allows."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from gpuopt.quant.cast import reference
from gpuopt.quant.cast.request import Cast, Copies, Step
from gpuopt.quant.cast.unfused import unfuse
from gpuopt.quant.operand import Encoding, Operand, allocate, find_copy, name_copy
from gpuopt.runtime.device import Device, backend_of
from gpuopt.runtime.memory import empty
from gpuopt.runtime.plan import Tensors, planned
from gpuopt.runtime.recording import compute

backend = backend_of(__package__)


def draw_seed(device: torch.device) -> torch.Tensor:
    """A seed for stochastic rounding. As a tensor from PyTorch's generator, it is new in each replay of a graph."""
    return torch.randint(2**62, (1,), device=device)


def _simplified(device: Device, steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        if not isinstance(step, Cast) or (device.has_kernels and backend(device).takes(device, step)):
            yield step
        elif step.prologue is not None or (device.has_kernels and step.encodings):
            yield from _simplified(device, unfuse(device, step))
        elif (copies := step.targets[0]).encodings != (None, None):
            yield partial(reference.write, step.x, copies)
        elif copies.sums is not None:
            yield partial(compute, reference.sum_columns, step.x, copies.sums)


def run_steps(device: Device, steps: Iterable[Step]) -> None:
    """Make the casts and call the functions, in order. On a GPU this is a part of a plan.

    Casts that follow each other may share a launch, so none may read what another of them writes.
    """
    simple: Any = list(_simplified(device, steps))
    for step in backend(device).schedule(device, simple) if device.has_kernels else simple:
        step()


@planned
def _cast(device: Device, options: tuple[Any, ...], tensors: Tensors) -> Tensors:
    x, (rows, columns, sum_dtype) = tensors["x"], options
    copies = Copies(
        rows and allocate(x, rows, columns=False),
        columns and allocate(x, columns, columns=True),
        sum_dtype and empty(x, x.shape[1:], sum_dtype),
        tensors.get("seed"),
    )
    run_steps(device, [Cast(x, (copies,))])
    made = name_copy("rows", copies.rows) | name_copy("columns", copies.columns)
    return made if copies.sums is None else made | {"sums": copies.sums}


def cast(
    device: Device,
    x: torch.Tensor,
    rows: Encoding | None,
    columns: Encoding | None,
    sum_dtype: torch.dtype | None = None,
    seed: torch.Tensor | None = None,
) -> Copies:
    """The row copy, the column copy and the column sums of a matrix, each only if asked for."""
    made = _cast(device, (rows, columns, sum_dtype), {"x": x} if seed is None else {"x": x, "seed": seed})
    return Copies(find_copy(made, "rows", rows), find_copy(made, "columns", columns), made.get("sums"))


def expand(device: Device, copy: Operand, wanted: Encoding) -> Operand:
    """A copy of codes as tensor cores that cannot take it read it: decoded, or from MXFP4 folded into FP8."""
    return copy if copy.encoding is wanted else backend(device).expand(device, copy, wanted)
