"""Choosing tiles for the cast kernels and launching them."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import cdiv

from gpuopt.ops.sums import plan_sums
from gpuopt.quant.cast import kernels
from gpuopt.quant.operand import Copies, Encoding, Operand, allocate
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Launch, Tile
from gpuopt.runtime.memory import empty


@dataclass(frozen=True)
class CastConfig(Tile):
    run: int = 1  # adjacent rows that a thread holds


_SCAN = Tile(64, 128, warps=2, registers=168)
_DECODE = Tile(8, 256, warps=4)
_ROW_STRIP, _COLUMN_STRIP = Tile(8, 1024, warps=8), Tile(512, 16, warps=8)
_CLEARED_LINES = 1024


def in_one_launch(height: int, width: int) -> bool:
    """Whether a folded cast is so small that strips of whole lines take the card no longer than tiles do."""
    return height * width <= 2**22 and height <= 2048 and width <= 4096


def choose_cast(encoding: Encoding, row_major: bool) -> CastConfig:
    if encoding.folded:
        return CastConfig(64, 128, warps=4)
    # These stay one block tall: over shuffled rows, Triton 3.6 gets the maxima of a taller tile's blocks wrong.
    if not row_major:  # shuffling the rows would scatter the loads
        return CastConfig(32, 64, warps=2)
    return CastConfig(32, 64, warps=2, run=4) if encoding.for_matmul else CastConfig(32, 128, 2, registers=128, run=8)


class _CastPlan(NamedTuple):
    folding: tuple[Launch, Launch] | None  # clear the line scales, then raise them
    write: Launch
    finish_sums: Launch | None  # None if `write` makes the totals itself
    partial_sums: int


@functools.lru_cache(PLANS_KEPT)
def _plan_cast(
    device: Device,
    dtypes: tuple[torch.dtype, torch.dtype | None],
    shape: tuple[int, int],
    strides: tuple[int, int],
    rows: Encoding | None,
    columns: Encoding | None,
) -> _CastPlan:
    """`dtypes` is here to key the cache: a launch is bound to the dtypes that it first sees."""
    height, width = shape
    encoding, scalars = rows or columns, (*shape, *strides)
    assert encoding is not None
    if encoding.folded and in_one_launch(height, width):
        row_strips = 0 if rows is None else cdiv(height, _ROW_STRIP.height)
        column_strips = 0 if columns is None and dtypes[1] is None else cdiv(width, _COLUMN_STRIP.width)
        tiles = dict(ROW_TILE=_ROW_STRIP, COLUMN_TILE=_COLUMN_STRIP, num_warps=_ROW_STRIP.warps)
        constants: dict[str, object] = dict(ROWS=rows, COLUMNS=columns, NATIVE=device.has_fp8, **tiles)
        write = Launch(kernels.fold_strips_kernel, row_strips + column_strips, (*scalars, column_strips), constants)
        return _CastPlan(None, write, None, 0)

    folding = None
    if encoding.folded:
        clear = Launch(kernels.clear_scales_kernel, cdiv(max(shape), _CLEARED_LINES), shape, {"LINES": _CLEARED_LINES})
        constants = _SCAN.constants(ROWS=rows, COLUMNS=columns)
        folding = clear, Launch(kernels.line_scales_kernel, _SCAN.programs(*shape), scalars, constants)

    tile = choose_cast(encoding, row_major=strides[1] == 1)
    constants = tile.constants(ROWS=rows, COLUMNS=columns, NATIVE=device.has_fp8, RUN=tile.run)
    write = Launch(kernels.cast_kernel, tile.programs(*shape), scalars, constants)
    down = cdiv(height, tile.height)
    return _CastPlan(folding, write, None if dtypes[1] is None else plan_sums(down, width), down)


def cast(
    device: Device, x: torch.Tensor, rows: Encoding | None, columns: Encoding | None, sum_dtype: torch.dtype | None
) -> Copies:
    folding, write, finish, down = _plan_cast(device, (x.dtype, sum_dtype), x.shape, x.stride(), rows, columns)
    row_copy = column_copy = row_data = row_scale = column_data = column_scale = partial_sums = sums = None
    if rows is not None:
        row_data, row_scale, _ = row_copy = allocate(x, rows, columns=False)
    if columns is not None:
        column_data, column_scale, _ = column_copy = allocate(x, columns, columns=True)
    if sum_dtype is not None:
        sums = empty(x, x.shape[1:], sum_dtype)
        partial_sums = sums if finish is None else empty(x, (down, x.shape[1]), torch.float32)

    if folding is not None:
        clear, scan = folding
        clear(row_scale, column_scale)
        scan(x, row_scale, column_scale)
    write(x, row_data, row_scale, column_data, column_scale, partial_sums)
    if finish is not None:
        finish(partial_sums, sums)
    return row_copy, column_copy, sums


@functools.lru_cache(PLANS_KEPT)
def _plan_decode(device: Device, shape: tuple[int, int], encoding: Encoding) -> Launch:
    scalars = (shape[0], shape[1] // encoding.format.block)
    constants = _DECODE.constants(ENCODING=encoding, NATIVE=device.has_fp8)
    return Launch(kernels.decode_kernel, _DECODE.programs(*shape), scalars, constants)


def decode(device: Device, columns: Operand) -> torch.Tensor:
    values = empty(columns.data, columns.data.shape, torch.bfloat16)
    _plan_decode(device, values.shape, columns.encoding)(columns.data, columns.scale, values)
    return values
