"""Choosing tiles for the RMSNorm kernels and launching them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpuopt.ops.norm import kernels
from gpuopt.ops.rows import PART_OF_A_ROW, whole_rows, widest_row
from gpuopt.ops.sums import plan_sums
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Dtypes, Launch, Strides, Tile, dtypes_of
from gpuopt.runtime.memory import all_strided, cdiv, empty, strided
from gpuopt.runtime.recording import compute

Tensor = torch.Tensor
_WIDEST_STAGED = 8192


@dataclass(frozen=True)
class LoopTile(Tile):
    """A tile of a kernel whose programs each take several."""

    stages: int = 1  # tiles in flight for each program; all but one wait in shared memory
    residents: int = 1  # programs to launch for each SM, where the grid is persistent


def choose_forward(device: Device, width: int) -> Tile:
    return Tile(*whole_rows(width, 2048, per_thread=16)) if width <= widest_row(device) else PART_OF_A_ROW


def choose_backward(device: Device, width: int, element_bytes: int) -> LoopTile:
    """`element_bytes` is what the kernel loads for each element, over all of its inputs."""
    if _WIDEST_STAGED < width <= 16384:  # the registers are full, and staging would spill them
        return LoopTile(1, 16384, warps=32)
    height, padded, warps = whole_rows(width if width <= _WIDEST_STAGED else 1024, 8192, per_thread=32)
    # A strided input also passes through shared memory, in float32.
    room = (device.shared_bytes - 4 * height * padded - 2048) // (height * (padded * element_bytes + 8))
    if room < 2:
        return LoopTile(height, padded, warps, residents=2)
    return LoopTile(height, padded, warps, stages=1 + min(room, 3 if width < padded else 2))


@functools.lru_cache(PLANS_KEPT)
def _plan_forward(
    device: Device,
    shape: tuple[int, int],
    eps: float,
    offset: float,
    round_first: bool,
    strides: Strides,
    dtypes: Dtypes,
) -> Launch:
    tile = choose_forward(device, shape[1])
    constants = tile.constants(OFFSET=offset, ROUND_FIRST=round_first, WHOLE=tile.width >= shape[1])
    return Launch(kernels.rms_norm_kernel, cdiv(shape[0], tile.height), (*shape, *strides, eps), constants)


def forward(
    device: Device,
    shape: tuple[int, int],
    eps: float,
    offset: float,
    round_first: bool,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    y: Tensor,
    total: Tensor | None,
    rstd: Tensor,
) -> None:
    source, x_strides = strided(x, shape)
    residual, residual_strides = strided(residual, shape)
    dtypes = (x.dtype, y.dtype, None if residual is None else residual.dtype, None if weight is None else weight.dtype)
    launch = _plan_forward(device, shape, eps, offset, round_first, (x_strides, residual_strides), dtypes)
    launch(source, residual, None if weight is None else weight.contiguous(), y, total, rstd)


class _BackwardPlan(NamedTuple):
    overlap: Launch | None
    write: Launch
    finish_sums: Launch
    bands: int


@functools.lru_cache(PLANS_KEPT)
def _plan_backward(
    device: Device, shape: tuple[int, int], offset: float, round_first: bool, strides: Strides, dtypes: Dtypes
) -> _BackwardPlan:
    """`strides` are those of dy, dtotal and x; `dtypes` go on to the weight's, its gradient's and `more`'s."""
    height, width = shape
    tile = choose_backward(device, width, sum(dtype.itemsize for dtype in dtypes[:4] + dtypes[5:] if dtype is not None))
    down, across = cdiv(height, tile.height), cdiv(width, tile.width)
    turns = max(cdiv(down, max(device.sms * tile.residents // max(across, 1), 1)), 1)
    bands = cdiv(down, turns)  # the fewest that finish in as many turns
    overlap = None
    if across > 1:
        constants = PART_OF_A_ROW.constants(OFFSET=offset)
        overlap = Launch(kernels.rms_norm_overlap_kernel, height, (*shape, strides[0], strides[2]), constants)
    constants = tile.constants(OFFSET=offset, ROUND_FIRST=round_first, STAGES=tile.stages)
    write = Launch(kernels.rms_norm_backward_kernel, bands * across, (*shape, bands, *strides), constants)
    return _BackwardPlan(overlap, write, plan_sums(bands, width), bands)


def backward(
    device: Device,
    shape: tuple[int, int],
    offset: float,
    round_first: bool,
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    dx: Tensor,
    dweight: Tensor | None,
    more: Sequence[Tensor],
) -> None:
    """`more` are contiguous tensors like dy, which are added to it in order. They may be added in place."""
    while len(more) > (2 if shape[1] <= _WIDEST_STAGED else 0):
        compute(Tensor.add_, dy, more[0])
        more = more[1:]
    sources, strides = all_strided((dy, dtotal, x), shape)
    dtypes = dtypes_of(dy, dtotal, x, weight, dweight, *more)
    plan = _plan_backward(device, shape, offset, round_first, strides, dtypes)
    # A saved-tensor hook may hand the row statistics back with other strides.
    weight, rstd = None if weight is None else weight.contiguous(), rstd.contiguous()
    overlaps = None
    if plan.overlap is not None:
        overlaps = empty(dx, shape[:1], torch.float32)
        plan.overlap(sources[0], sources[2], weight, rstd, overlaps)
    partial_sums = None if dweight is None else empty(dx, (plan.bands, shape[1]), torch.float32)
    plan.write(*sources, weight, rstd, overlaps, *(*more, None, None)[:2], dx, partial_sums)
    if dweight is not None:
        plan.finish_sums(partial_sums, dweight)
