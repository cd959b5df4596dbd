"""Choosing tiles for the norms' kernels and launching them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpuopt.ops.norm import kernels
from gpuopt.ops.norm.reference import Norm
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


def choose_backward(device: Device, width: int, element_bytes: int, centered: bool = False) -> LoopTile:
    """`element_bytes` is what the kernel loads for each element, over all of its inputs."""
    # The registers are full: staging would spill them, and so would a LayerNorm's further sums.
    if _WIDEST_STAGED < width <= 16384 and not centered:
        return LoopTile(1, 16384, warps=32)
    height, padded, warps = whole_rows(width if width <= _WIDEST_STAGED else 1024, 8192, per_thread=32)
    # A strided input also passes through shared memory, in float32.
    room = (device.shared_bytes - 4 * height * padded - 2048) // (height * (padded * element_bytes + 8))
    if room < 2:
        return LoopTile(height, padded, warps, residents=2)
    return LoopTile(height, padded, warps, stages=1 + min(room, 3 if width < padded else 2))


@functools.lru_cache(PLANS_KEPT)
def _plan_forward(device: Device, shape: tuple[int, int], norm: Norm, strides: Strides, dtypes: Dtypes) -> Launch:
    tile = choose_forward(device, shape[1])
    options = dict(OFFSET=norm.offset, ROUND_FIRST=norm.round_first, CENTERED=norm.centered)
    constants = tile.constants(**options, WHOLE=tile.width >= shape[1])
    return Launch(kernels.norm_kernel, cdiv(shape[0], tile.height), (*shape, *strides, norm.eps), constants)


def forward(
    device: Device,
    shape: tuple[int, int],
    norm: Norm,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    y: Tensor,
    total: Tensor | None,
    stats: Tensor,
) -> None:
    source, x_strides = strided(x, shape)
    residual, residual_strides = strided(residual, shape)
    launch = _plan_forward(device, shape, norm, (x_strides, residual_strides), dtypes_of(x, y, residual, weight, bias))
    weight, bias = None if weight is None else weight.contiguous(), None if bias is None else bias.contiguous()
    launch(source, residual, weight, bias, y, total, stats)


class _BackwardPlan(NamedTuple):
    overlap: Launch | None
    write: Launch
    finish_sums: tuple[Launch, Launch]  # of the weight's gradient and of the bias's, whose dtypes may differ
    bands: int


@functools.lru_cache(PLANS_KEPT)
def _plan_backward(
    device: Device, shape: tuple[int, int], norm: Norm, strides: Strides, dtypes: Dtypes
) -> _BackwardPlan:
    """`strides` are those of dy, dtotal and x. `dtypes` are those of the parameters' gradients, then of each input."""
    height, width = shape
    element_bytes = sum(dtype.itemsize for dtype in dtypes[2:] if dtype is not None)
    tile = choose_backward(device, width, element_bytes, norm.centered)
    down, across = cdiv(height, tile.height), cdiv(width, tile.width)
    turns = max(cdiv(down, max(device.sms * tile.residents // max(across, 1), 1)), 1)
    bands = cdiv(down, turns)  # the fewest that finish in as many turns
    overlap, options = None, dict(OFFSET=norm.offset, CENTERED=norm.centered)
    if across > 1:
        constants = PART_OF_A_ROW.constants(**options)
        overlap = Launch(kernels.norm_overlap_kernel, height, (*shape, strides[0], strides[2]), constants)
    constants = tile.constants(**options, ROUND_FIRST=norm.round_first, STAGES=tile.stages)
    write = Launch(kernels.norm_backward_kernel, bands * across, (*shape, bands, *strides), constants)
    return _BackwardPlan(overlap, write, (plan_sums(bands, width), plan_sums(bands, width)), bands)


def backward(
    device: Device,
    shape: tuple[int, int],
    norm: Norm,
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    stats: Tensor,
    dx: Tensor,
    dweight: Tensor | None,
    dbias: Tensor | None,
    more: Sequence[Tensor],
) -> None:
    """`more` are contiguous tensors like dy, which are added to it in order. They may be added in place."""
    while len(more) > (2 if shape[1] <= _WIDEST_STAGED else 0):
        compute(Tensor.add_, dy, more[0])
        more = more[1:]
    sources, strides = all_strided((dy, dtotal, x), shape)
    plan = _plan_backward(device, shape, norm, strides, dtypes_of(dweight, dbias, dy, dtotal, x, weight, *more))
    # A saved-tensor hook may hand the row statistics back with other strides.
    weight, stats = None if weight is None else weight.contiguous(), stats.contiguous()
    overlaps = None
    if plan.overlap is not None:
        overlaps = empty(dx, stats.shape, torch.float32)
        plan.overlap(sources[0], sources[2], weight, stats, overlaps)
    sums = [None if grad is None else empty(dx, (plan.bands, shape[1]), torch.float32) for grad in (dweight, dbias)]
    plan.write(*sources, weight, stats, overlaps, *(*more, None, None)[:2], dx, *sums)
    for finish, partial_sums, grad in zip(plan.finish_sums, sums, (dweight, dbias), strict=True):
        if grad is not None:
            finish(partial_sums, grad)
