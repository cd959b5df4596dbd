"""Choosing tiles for the cross-entropy kernels and launching them."""

import functools

import torch

from gpuopt.ops.cross_entropy import kernels
from gpuopt.ops.cross_entropy.reference import Loss
from gpuopt.ops.rows import PART_OF_A_ROW
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Dtypes, Launch, Tile, dtypes_of

Tensor = torch.Tensor
_FLAT = Tile(1, 2048, warps=4)


def choose_tile(pitch: int, rereads: bool) -> Tile:
    """The part of a row that a program holds. The widest rows get an SM each, if they should stay cached."""
    if pitch <= 8192 or not rereads:
        return _FLAT
    return PART_OF_A_ROW if pitch > 65536 else Tile(1, 8192, warps=16)


def _constants(tile: Tile) -> dict[str, object]:
    return dict(WIDTH=tile.width, num_warps=tile.warps, maxnreg=tile.registers)


@functools.lru_cache(PLANS_KEPT)
def _plan(device: Device, loss: Loss, rows: int, classes: int, pitch: int, rereads: bool, dtypes: Dtypes) -> Launch:
    cap = None if loss.softcap is None else (loss.softcap, 1 / loss.softcap)
    scalars = (classes, pitch, loss.ignore_index, loss.smoothing or None, cap)
    return Launch(kernels.cross_entropy_kernel, rows, scalars, _constants(choose_tile(pitch, rereads)))


def score(
    device: Device,
    loss: Loss,
    classes: int,
    logits: Tensor,
    target: Tensor,
    scales: Tensor | None,
    losses: Tensor,
    stats: Tensor | None = None,
) -> None:
    """Given [rows + 1, 4] `stats` in float32, the logits stay, for a cast to make their gradient."""
    rows, pitch = logits.shape
    rereads = scales is not None and stats is None
    _plan(device, loss, rows, classes, pitch, rereads, dtypes_of(logits, scales, stats))(
        logits, target, scales, losses, stats
    )


@functools.lru_cache(PLANS_KEPT)
def _plan_rescale(device: Device, gain: float, size: int, dtypes: Dtypes) -> Launch:
    return Launch(kernels.rescale_kernel, _FLAT.programs(1, size), (size, 1 / gain), _constants(_FLAT))


def rescale(device: Device, gain: float, source: Tensor, scale: Tensor, out: Tensor) -> None:
    _plan_rescale(device, gain, out.numel(), dtypes_of(source, out))(source.contiguous(), scale, out)
