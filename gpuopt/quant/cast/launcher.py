"""Choosing tiles for the cast kernels and launching them."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import cdiv

from gpuopt.ops.sums import plan_sums
from gpuopt.quant.cast import block_kernels, expand_kernels, kernels
from gpuopt.quant.cast.block_kernels import Share
from gpuopt.quant.formats import FLOAT
from gpuopt.quant.operand import Copies, Encoding, Operand, allocate, allocate_expanded
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Dtypes, Launch, Tile
from gpuopt.runtime.memory import empty


@dataclass(frozen=True)
class CastConfig(Tile):
    run: int = 1  # adjacent rows that a thread holds


@dataclass(frozen=True)
class BlocksConfig(Tile):
    """A thread holds `along` elements of a contiguous line, or `across` elements of `lines` adjacent strided ones."""

    along: int = 16
    across: int = 16
    lines: int = 4

    def shares(self, shape: tuple[int, int], strides: tuple[int, int]) -> list[Share]:
        """For the rows, and for the columns."""
        whole = shape[0] % self.height == 0 and shape[1] % self.width == 0
        return [
            Share(self.across, self.lines, whole) if step == 1 else Share(self.along, None, whole) for step in strides
        ]


_SCAN = Tile(64, 128, warps=2, registers=168)
_FP4_SCAN = BlocksConfig(64, 256, warps=8)
_FOLD_SCALES = Tile(32, 128, warps=4)
_ROW_STRIP, _COLUMN_STRIP = Tile(8, 1024, warps=8), Tile(512, 16, warps=8)
_CLEARED_LINES = 1024


def in_one_launch(height: int, width: int) -> bool:
    """Whether a folded cast is so small that strips of whole lines take the device no longer than tiles do."""
    return height * width <= 2**22 and height <= 2048 and width <= 4096


def choose_cast(encoding: Encoding, row_major: bool, packed: bool) -> CastConfig | BlocksConfig:
    """`packed` says that the source stays two elements to a register until it is scaled, and so needs fewer."""
    if encoding.format.scale is FLOAT:
        return BlocksConfig(128, 128, warps=4, registers=168, along=32, across=32)
    if encoding.format.is_fp4 and encoding.for_matmul and encoding.format.lines == 1:
        # 64 rows fill a sector of a column's codes. The Hadamard transform and the noise want 32 elements in a thread.
        registers = 128 if not packed else 96 if encoding.stochastic else 80
        return BlocksConfig(64, 128, warps=4, registers=registers, along=32, across=32, lines=2)
    if encoding.format.has_tensor_scale:
        return BlocksConfig(64, 128, warps=4, registers=128)
    if encoding.format.is_fp4:
        return BlocksConfig(*((64, 128) if encoding.for_matmul else (32, 256)), warps=4, registers=128, along=32)
    if encoding.folded:
        return CastConfig(64, 128, warps=4)
    # These stay one block tall: over shuffled rows, Triton 3.6 gets the maxima of a taller tile's blocks wrong.
    if not row_major:  # shuffling the rows would scatter the loads
        return CastConfig(32, 64, warps=2)
    return CastConfig(32, 64, warps=2, run=4) if encoding.for_matmul else CastConfig(32, 128, 2, registers=128, run=8)


def choose_expand(source: Encoding) -> Tile:
    return Tile(16, 512, warps=4) if source.format.is_fp4 else Tile(8, 256, warps=4)


class _CastPlan(NamedTuple):
    scanning: tuple[Launch, Launch] | None  # clear the scales of whole lines or tensors, then raise them
    write: Launch
    finish_sums: Launch | None  # None if `write` makes the totals itself
    bands: int  # rows of partial sums
    takes_seed: bool = False


def plan_clear(rows: int, columns: int) -> Launch:
    programs = cdiv(max(rows, columns), _CLEARED_LINES)
    return Launch(kernels.clear_scales_kernel, programs, (rows, columns), {"LINES": _CLEARED_LINES})


def _strips(scalars: list[int], by_rows: bool, by_columns: bool, constants: dict[str, object]) -> Launch:
    row_strips = cdiv(scalars[0], _ROW_STRIP.height) * by_rows
    column_strips = cdiv(scalars[1], _COLUMN_STRIP.width) * by_columns
    constants = dict(constants, ROW_TILE=_ROW_STRIP, COLUMN_TILE=_COLUMN_STRIP, num_warps=_ROW_STRIP.warps)
    return Launch(kernels.fold_strips_kernel, row_strips + column_strips, (*scalars, column_strips), constants)


def _family(encoding: Encoding) -> tuple[object, ...]:
    return encoding.format.scale, encoding.format.is_fp4, encoding.folded


@functools.lru_cache(PLANS_KEPT)
def _plan_cast(
    device: Device,
    dtypes: Dtypes,
    shape: tuple[int, int],
    strides: tuple[int, int],
    rows: Encoding | None,
    columns: Encoding | None,
) -> _CastPlan | None:
    """None if no one kernel writes both copies. `dtypes` are those of x, the sums and the seed."""
    if rows is not None and columns is not None and _family(rows) != _family(columns):
        return None
    encoding, scalars, has_sums = rows or columns, [*shape, *strides], dtypes[1] is not None
    assert encoding is not None
    copies: dict[str, object] = dict(ROWS=rows, COLUMNS=columns)
    if encoding.folded and in_one_launch(*shape):
        write = _strips(scalars, rows is not None, columns is not None or has_sums, dict(copies, NATIVE=device.has_fp8))
        return _CastPlan(None, write, None, 0)

    scanning = None
    if encoding.folded:
        scan = Launch(kernels.line_scales_kernel, _SCAN.programs(*shape), scalars, _SCAN.constants(**copies))
        scanning = plan_clear(*shape), scan
    elif encoding.header:
        constants = _FP4_SCAN.constants(
            **copies, BLOCK=encoding.format.block, COLUMN_SHARE=_FP4_SCAN.shares(shape, strides)[1]
        )
        scan = Launch(block_kernels.tensor_amax_kernel, _FP4_SCAN.programs(*shape), scalars, constants)
        scanning = plan_clear(encoding.header // 4, encoding.header // 4), scan

    row_major = strides[1] == 1
    aligned = row_major and strides[0] % 16 == shape[1] % 16 == 0
    tile = choose_cast(encoding, row_major, packed=aligned and dtypes[0] == torch.bfloat16 and device.has_fp8)
    constants = tile.constants(**copies, NATIVE=device.has_fp8)
    if isinstance(tile, CastConfig):
        kernel, constants["RUN"] = kernels.cast_kernel, tile.run
    else:
        kernel, scalars = block_kernels.cast_blocks_kernel, [*scalars, encoding.line_bytes(shape[1])]
        row_share, column_share = tile.shares(shape, strides)
        constants.update(BLOCK=encoding.format.block, ROW_SHARE=row_share, COLUMN_SHARE=column_share)
    write, bands = Launch(kernel, tile.programs(*shape), scalars, constants), cdiv(shape[0], tile.height)
    finish_sums = plan_sums(bands, shape[1]) if has_sums else None
    return _CastPlan(scanning, write, finish_sums, bands, takes_seed=isinstance(tile, BlocksConfig))


def cast(
    device: Device,
    x: torch.Tensor,
    rows: Encoding | None,
    columns: Encoding | None,
    sum_dtype: torch.dtype | None,
    seed: torch.Tensor | None,
) -> Copies:
    dtypes = (x.dtype, sum_dtype, None if seed is None else seed.dtype)
    plan = _plan_cast(device, dtypes, x.shape, x.stride(), rows, columns)
    if plan is None:
        return cast(device, x, rows, None, None, seed)[0], *cast(device, x, None, columns, sum_dtype, seed)[1:]
    scanning, write, finish, bands, takes_seed = plan
    row_copy = column_copy = row_data = row_scale = column_data = column_scale = partial_sums = sums = None
    if rows is not None:
        row_data, row_scale, _ = row_copy = allocate(x, rows, columns=False)
    if columns is not None:
        column_data, column_scale, _ = column_copy = allocate(x, columns, columns=True)
    if sum_dtype is not None:
        sums = empty(x, x.shape[1:], sum_dtype)
        partial_sums = sums if finish is None else empty(x, (bands, x.shape[1]), torch.float32)

    if scanning is not None:
        clear, scan = scanning
        clear(row_scale, column_scale)
        scan(x, row_scale, column_scale)
    write(x, row_data, row_scale, column_data, column_scale, partial_sums, *((seed,) if takes_seed else ()))
    if finish is not None:
        finish(partial_sums, sums)
    return row_copy, column_copy, sums


@functools.lru_cache(PLANS_KEPT)
def _plan_expand(
    device: Device, shape: tuple[int, int], source: Encoding, wanted: Encoding
) -> tuple[Launch | None, Launch]:
    scalars, tile = (shape[0], shape[1] // source.format.block), choose_expand(source)
    fold = None
    if wanted.folded and not source.folded:
        programs = _FOLD_SCALES.programs(shape[0], 1)
        fold = Launch(expand_kernels.fold_scales_kernel, programs, scalars, _FOLD_SCALES.constants())
    constants = tile.constants(SOURCE=source, TARGET=wanted, NATIVE=device.has_fp8)
    return fold, Launch(expand_kernels.expand_kernel, tile.programs(*shape), scalars, constants)


def expand(device: Device, copy: Operand, wanted: Encoding) -> Operand:
    result = allocate_expanded(copy, wanted)
    fold, write = _plan_expand(device, result.data.shape, copy.encoding, wanted)
    if fold is not None:
        fold(copy.scale, result.scale)
    write(copy.data, copy.scale, result.data, result.scale if wanted.folded else None)
    return result
