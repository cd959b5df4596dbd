"""Choosing tiles for the fused cast kernels and launching them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import cdiv

from gpuopt.ops.rows import whole_rows, widest_row
from gpuopt.ops.sums import plan_sums
from gpuopt.quant.cast.launcher import in_one_launch, plan_clear
from gpuopt.quant.fused import kernels
from gpuopt.quant.fused.kernels import Producer
from gpuopt.quant.fused.plan import Norm, Request
from gpuopt.quant.operand import Copies, Encoding, Operand, allocate, parts_of
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Dtypes, Launch, Tile, dtypes_of
from gpuopt.runtime.memory import empty

Tensor = torch.Tensor
Maker = Norm | str  # what produces the values: a norm, or the name of an activation


@dataclass(frozen=True)
class ScanConfig(Tile):
    turns: int = 1
    stages: int = 1


def choose_rows(width: int) -> Tile:
    return Tile(*whole_rows(max(width, 32), 2048, per_thread=32))


def choose_scan(is_norm: bool) -> ScanConfig:
    """An activation's program is one warp, whose row maxima need no barrier."""
    return ScanConfig(32, 128, warps=2, turns=4) if is_norm else ScanConfig(2, 256, warps=1, turns=32, stages=3)


def choose_copies(is_norm: bool, folded: bool) -> Tile:
    if not folded:
        return Tile(32, 64, warps=2)
    return Tile(64, 128, warps=4) if is_norm else Tile(64, 64, warps=4)


def _producer(maker: Maker, dtype: torch.dtype | None) -> Producer:
    if isinstance(maker, str):
        return Producer(maker, dtype == torch.float32)
    return Producer(None, maker.dtype == torch.float32, maker.offset, maker.round_first)


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


@functools.lru_cache(PLANS_KEPT)
def _plan_rows(
    device: Device, maker: Maker, shape: tuple[int, int], encoding: Encoding, dtypes: Dtypes
) -> Launch | None:
    if not encoding.format.is_mxfp8 or shape[1] > widest_row(device):
        return None
    tile, eps = choose_rows(shape[1]), maker.eps if isinstance(maker, Norm) else 0.0
    constants = tile.constants(PRODUCER=_producer(maker, dtypes[0]), ROWS=encoding, NATIVE=device.has_fp8)
    return Launch(kernels.fused_rows_kernel, cdiv(shape[0], tile.height), (*shape, eps), constants)


def rows(
    device: Device, maker: Maker, x: Tensor, factor: Tensor | None, encoding: Encoding
) -> tuple[Operand, Tensor | None] | None:
    """The result's row copy and a norm's rstd, or None if no kernel makes them."""
    launch = _plan_rows(device, maker, x.shape, encoding, dtypes_of(x, factor))
    if launch is None:
        return None
    copy = allocate(x, encoding, columns=False)
    rstd = None if isinstance(maker, str) else empty(x, x.shape[:1], torch.float32)
    launch(*_contiguous(x, factor), rstd, copy.data, copy.scale)
    return copy, rstd


class _CopiesPlan(NamedTuple):
    scan: Launch | None
    clears: tuple[Launch, ...]  # of the result's scales, and of each gradient's
    write: Launch
    finish_sums: tuple[Launch, ...]
    bands: int  # rows of partial sums


@functools.lru_cache(PLANS_KEPT)
def _plan_copies(
    device: Device, maker: Maker, shape: tuple[int, int], requests: tuple[Request, ...], dtypes: Dtypes
) -> _CopiesPlan | None:
    """`requests` are for the result, and for the two gradients, which do not differ in an encoding that both have."""
    encodings = [encoding for request in requests for encoding in request[:2] if encoding is not None]
    if not encodings or not all(e.format.is_mxfp8 and e.folded == encodings[0].folded for e in encodings):
        return None
    folded, is_norm = encodings[0].folded, isinstance(maker, Norm)
    if folded and in_one_launch(*shape):
        return None
    result, dx, dfactor = requests
    common: dict[str, object] = dict(PRODUCER=_producer(maker, dtypes[0]), RESULT=result.columns)
    common.update(ROWS=dx.rows or dfactor.rows, COLUMNS=dx.columns or dfactor.columns)
    scan = None
    if folded:
        band = choose_scan(is_norm)
        programs = band.programs(cdiv(shape[0], band.turns), shape[1])
        constants = band.constants(**common, TURNS=band.turns, STAGES=band.stages)
        scan = Launch(kernels.fused_scales_kernel, programs, shape, constants)
    tile = choose_copies(is_norm, folded)
    constants = tile.constants(**common, NATIVE=device.has_fp8)
    write = Launch(kernels.fused_copies_kernel, tile.programs(*shape), shape, constants)
    bands = cdiv(shape[0], tile.height)
    clears, sums = tuple(plan_clear(*shape) for _ in requests), tuple(plan_sums(bands, shape[1]) for _ in requests)
    return _CopiesPlan(scan, clears, write, sums, bands)


def copies(
    device: Device, maker: Maker, sources: Sequence[Tensor | None], requests: tuple[Request, Request, Request]
) -> list[Copies] | None:
    """What is requested of the result and of the two gradients, or None if no kernel makes it."""
    x = sources[0]
    assert x is not None
    plan = _plan_copies(device, maker, x.shape, requests, dtypes_of(*sources))
    if plan is None:
        return None
    sources = _contiguous(*sources)
    made: list[Copies] = []
    targets: list[Tensor | None] = []  # for each request: the codes and scales of both copies, then the partial sums
    scales: list[Tensor | None] = []  # for each request: those of the rows, and those of the columns
    for request, clear in zip(requests, plan.clears, strict=True):
        pair = [None if e is None else allocate(x, e, columns=bool(axis)) for axis, e in enumerate(request[:2])]
        parts = parts_of(pair)
        sums = None if request.sum_dtype is None else empty(x, x.shape[1:], request.sum_dtype)
        targets += [*parts, None if sums is None else empty(x, (plan.bands, x.shape[1]), torch.float32)]
        scales += parts[1::2]
        made.append((pair[0], pair[1], sums))
        if plan.scan is not None and any(pair):
            clear(*parts[1::2])

    if plan.scan is not None:
        plan.scan(*sources, *scales[1:])
    plan.write(*sources, *targets[2:4], *targets[5:])  # the result has only a column copy
    for finish, partial_sums, (_, _, sums) in zip(plan.finish_sums, targets[4::5], made, strict=True):
        if sums is not None:
            finish(partial_sums, sums)
    return made
