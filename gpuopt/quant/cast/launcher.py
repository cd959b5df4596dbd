"""Choosing tiles for the cast kernels and launching them."""

import functools
from dataclasses import dataclass

import torch
from triton import cdiv

from gpuopt.quant.cast import kernels
from gpuopt.quant.operand import Copies, Encoding, Operand, allocate
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Launch


@dataclass(frozen=True)
class CastConfig:
    height: int
    width: int
    warps: int
    run: int = 1  # adjacent rows that a thread holds
    registers: int | None = None  # a cap for each thread, which lets more tiles be in flight


@dataclass(frozen=True)
class ScanConfig:
    height: int
    width: int
    warps: int
    steps: int  # tiles that one program reads


def choose_cast(encoding: Encoding, dtype: torch.dtype, column_stride: int) -> CastConfig:
    if encoding.folded:
        return CastConfig(64, 128, warps=4)
    # One warp, so that a column block's maximum never crosses warps: that is slow, and with shuffled rows
    # Triton 3.6 gets it wrong. Shuffling would also scatter the loads of an input that is not row-major.
    return CastConfig(32, 64, warps=1, run=8 if column_stride == 1 else 1)


def choose_scan(device: Device, height: int, width: int) -> ScanConfig:
    tiles = cdiv(height, 64) * cdiv(width, 128)
    return ScanConfig(64, 128, warps=2, steps=max(1, min(4, tiles // (16 * device.processors))))


@functools.lru_cache(PLANS_KEPT)
def _plan_cast(
    device: Device,
    dtype: torch.dtype,
    shape: tuple[int, int],
    strides: tuple[int, int],
    rows: Encoding | None,
    columns: Encoding | None,
    sum_dtype: torch.dtype | None,
) -> tuple[Launch | None, Launch, Launch, int]:
    """The launches that find line scales, cast and finish the column sums, and how many partial sums there are."""
    height, width = shape
    encoding = rows or columns
    assert encoding is not None
    copies = {"ROWS": rows, "COLUMNS": columns}

    scan = None
    if encoding.folded:
        wide = choose_scan(device, height, width)
        scan = Launch(
            kernels.line_scales_kernel,
            cdiv(height, wide.height) * cdiv(width, wide.width * wide.steps),
            (*shape, *strides, wide.steps),
            dict(copies, HEIGHT=wide.height, WIDTH=wide.width, num_warps=wide.warps),
        )

    tile = choose_cast(encoding, dtype, strides[1])
    down = cdiv(height, tile.height)
    constants = dict(copies, NATIVE=device.has_fp8, HEIGHT=tile.height, WIDTH=tile.width, RUN=tile.run)
    write = Launch(
        kernels.cast_kernel,
        down * cdiv(width, tile.width),
        (*shape, *strides),
        dict(constants, num_warps=tile.warps, maxnreg=tile.registers),
    )
    finish = Launch(kernels.finish_sums_kernel, cdiv(width, 32), (down, width), dict(HEIGHT=128, WIDTH=32))
    return scan, write, finish, down


def cast(
    device: Device, x: torch.Tensor, rows: Encoding | None, columns: Encoding | None, sum_dtype: torch.dtype | None
) -> Copies:
    scan, write, finish, down = _plan_cast(device, x.dtype, x.shape, x.stride(), rows, columns, sum_dtype)
    row_copy = column_copy = row_data = row_scale = column_data = column_scale = partial_sums = sums = None
    if rows is not None:
        row_data, row_scale, _ = row_copy = allocate(x, rows, columns=False)
    if columns is not None:
        column_data, column_scale, _ = column_copy = allocate(x, columns, columns=True)
    if sum_dtype is not None:
        partial_sums = x.new_empty((down, x.shape[1]), dtype=torch.float32)
        sums = x.new_empty(x.shape[1], dtype=sum_dtype)

    if scan is not None:
        scan(x, row_scale, column_scale)
    write(x, row_data, row_scale, column_data, column_scale, partial_sums)
    if sums is not None:
        finish(partial_sums, sums)
    return row_copy, column_copy, sums


def choose_decode() -> CastConfig:
    return CastConfig(8, 256, warps=4)


@functools.lru_cache(PLANS_KEPT)
def _plan_decode(device: Device, shape: tuple[int, int], encoding: Encoding) -> Launch:
    (lines, length), block, tile = shape, encoding.format.block, choose_decode()
    constants = dict(ENCODING=encoding, NATIVE=device.has_fp8, LINES=tile.height, BLOCKS=tile.width // block)
    programs = cdiv(lines, tile.height) * cdiv(length, tile.width)
    return Launch(kernels.decode_kernel, programs, (lines, length // block), dict(constants, num_warps=tile.warps))


def decode(device: Device, columns: Operand) -> torch.Tensor:
    values = torch.empty_like(columns.data, dtype=torch.bfloat16)
    _plan_decode(device, values.shape, columns.encoding)(columns.data, columns.scale, values)
    return values
