"""Choosing tiles for the fold and launching it."""

import torch

from gpuopt.quant.frozen.fold import kernels
from gpuopt.quant.frozen.layout import Packed, Packing
from gpuopt.quant.operand import Operand
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import Launch, Tile
from gpuopt.runtime.memory import cdiv, empty

_BANDS = Tile(256, 64, warps=4)
_SQUARES = 16  # for each program


def choose_fold(columns: bool) -> tuple[Tile, int]:
    """The tile, and how many tops of each line it reads at a time."""
    if columns:
        return Tile(64, 128, warps=4), 64
    return Tile(4, 2048, warps=4), 256


def find_tops(packing: Packing, packed: Packed, columns: bool) -> torch.Tensor:
    """Scales of which each line has few, and whose largest is that of its blocks that are not zero."""
    scales = packed.scales
    assert scales is not None
    if packing.lines > 1:
        tops, programs = empty(scales, scales.shape, torch.uint8), cdiv(scales.numel(), _SQUARES)
        constants = Tile(packing.lines, packing.block, warps=4).constants(COUNT=_SQUARES)
        Launch(kernels.square_tops_kernel, programs, packed.codes.shape, constants)(scales, tops, packed.codes)
    elif columns:
        tops = empty(scales, (cdiv(scales.shape[0], _BANDS.height), scales.shape[1]), torch.uint8)
        Launch(kernels.band_tops_kernel, _BANDS.programs(*scales.shape), scales.shape, _BANDS.constants())(scales, tops)
    else:
        tops = scales
    return tops


def fold(device: Device, packing: Packing, packed: Packed, copy: Operand, columns: bool) -> None:
    shape, tops = packing.padded_shape(packed.codes), find_tops(packing, packed, columns)
    tile, steps = choose_fold(columns)
    options = dict(PACKING=packing, ENCODING=copy.encoding, COLUMNS=columns, NATIVE=device.has_fp8)
    constants = tile.constants(**options, SPAN=128 // packing.bits, STEPS=steps)
    launch = Launch(kernels.fold_kernel, tile.programs(*shape), (*shape, *copy.data.shape, *tops.shape), constants)
    launch(copy.data, copy.scale, packed.codes, packed.scales, packed.factor, tops)
