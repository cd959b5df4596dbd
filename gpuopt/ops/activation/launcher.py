"""Choosing tiles for the activation kernels and launching them."""

import functools
import math
from collections.abc import Sequence

import torch

from gpuopt.ops.activation import kernels
from gpuopt.ops.rows import whole_rows
from gpuopt.ops.sums import plan_sums
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Dtypes, Launch, Strides, Tile, dtypes_of
from gpuopt.runtime.memory import all_strided, cdiv, empty

Tensor = torch.Tensor
_TURNS = 16


def choose_tile(shape: tuple[int, int], summing: bool) -> Tile:
    if summing:
        return Tile(*whole_rows(min(shape[1], 1024), 4096, per_thread=32))
    return Tile(*whole_rows(2048 if shape[0] == 1 else min(shape[1], 2048), 2048, per_thread=16))


def _as_matrices(
    sources: Sequence[Tensor | None], out: Tensor | None, by_column: bool
) -> tuple[tuple[int, int], Sequence[Tensor | None], Strides]:
    """A matrix shape in which dense `out` is contiguous, and the sources' memory and strides in that shape.

    Contiguous tensors make one long row, unless a bias needs their columns.
    """
    if out is not None and not out.is_contiguous():
        order = sorted(range(out.dim()), key=out.stride, reverse=True)
        sources = [None if source is None else source.permute(order) for source in sources]
    given = [source for source in sources if source is not None]
    if not by_column and all(source.is_contiguous() for source in given):
        return (1, given[0].numel()), sources, tuple(None if source is None else (0, 1) for source in sources)
    shape = math.prod(given[0].shape[:-1]), given[0].shape[-1]
    return shape, *all_strided(sources, shape)


@functools.lru_cache(PLANS_KEPT)
def _plan_forward(device: Device, kind: str, shape: tuple[int, int], strides: Strides, dtypes: Dtypes) -> Launch:
    tile = choose_tile(shape, summing=False)
    constants = tile.constants(KIND=kind, PRECISE=dtypes[0] == torch.float32)
    return Launch(kernels.activation_kernel, tile.programs(*shape), (*shape, *strides), constants)


def forward(device: Device, kind: str, x: Tensor, up: Tensor | None, bias: Tensor | None, y: Tensor) -> None:
    shape, sources, strides = _as_matrices((x, up), y, bias is not None)
    launch = _plan_forward(device, kind, shape, strides, dtypes_of(x, up, bias))
    launch(*sources, None if bias is None else bias.contiguous(), y)


@functools.lru_cache(PLANS_KEPT)
def _plan_backward(
    device: Device, kind: str | None, shape: tuple[int, int], strides: Strides, dtypes: Dtypes
) -> tuple[Launch, Launch, int]:
    """The two launches and the rows of partial sums. `dtypes` begin with dy's and end with the bias gradient's."""
    summing = dtypes[-1] is not None
    tile, turns = choose_tile(shape, summing), _TURNS if summing else 1
    bands = cdiv(shape[0], tile.height * turns)
    constants = tile.constants(
        KIND=kind, PRECISE=torch.float32 in (dtypes[0], dtypes[-1]), TURNS=turns, STAGES=3 if summing else 1
    )
    programs = bands * cdiv(shape[1], tile.width)
    write = Launch(kernels.activation_backward_kernel, programs, (*shape, *strides), constants)
    return write, plan_sums(bands, shape[1]), bands


def backward(
    device: Device,
    kind: str | None,
    dy: Tensor,
    x: Tensor | None,
    up: Tensor | None,
    bias: Tensor | None,
    dx: Tensor | None,
    dup: Tensor | None,
    dbias: Tensor | None,
) -> None:
    shape, sources, strides = _as_matrices((dy, x, up), dx, bias is not None or dbias is not None)
    write, finish_sums, bands = _plan_backward(device, kind, shape, strides, dtypes_of(dy, x, up, bias, dbias))
    partial_sums = None if dbias is None else empty(dy, (bands, shape[1]), torch.float32)
    write(*sources, None if bias is None else bias.contiguous(), dx, dup, partial_sums)
    if dbias is not None:
        finish_sums(partial_sums, dbias)
