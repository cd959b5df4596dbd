"""Turning casts into as few launches as they allow."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import torch

from gpuopt.ops.rows import widest_row
from gpuopt.ops.sums import plan_sums
from gpuopt.quant.cast import config, expand_kernels
from gpuopt.quant.cast.kernels import Job, cast_kernel, pack_sizes, scan_kernel
from gpuopt.quant.cast.prologues import Prologue
from gpuopt.quant.cast.request import Cast, Norm, Step
from gpuopt.quant.operand import Encoding, Operand, allocate_expanded
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import Launch, Tile
from gpuopt.runtime.memory import cdiv, empty, round_up

Tensor = torch.Tensor


class _Work(NamedTuple):
    """A job with its arguments."""

    job: Job
    programs: int
    tensors: tuple[Any, ...]
    sizes: tuple[int, int, int]  # the height, the width and the bytes in a row of codes
    more: tuple[float, ...] = (0, 0)  # the strides, and any eps


class _Tiles(NamedTuple):
    kind: str
    write: Tile
    scan: Tile | None = None

    @property
    def options(self) -> list[tuple[int, int | None] | None]:
        """What all the jobs of a launch have in common."""
        return [None if tile is None else (tile.warps, tile.registers) for tile in (self.write, self.scan)]


Batch = list[tuple[Cast, _Tiles]]  # casts that share their launches


def takes(device: Device, cast: Cast) -> bool:
    """Whether one job makes all of this cast."""
    families = {(e.format.scale, e.format.is_fp4, e.folded) for e in cast.encodings}
    if cast.prologue is None or len(families) != 1:
        return len(families) == 1
    needs_rows = isinstance(cast.prologue, Norm) and cast.targets[0].rows is not None
    return cast.encodings[0].format.is_mxfp8 and (not needs_rows or _fits_rows(device, cast))


def _fits_rows(device: Device, cast: Cast) -> bool:
    """Whether only a row copy is wanted, of rows that a program can hold whole."""
    (_, columns, sums, _), *grads = cast.targets
    return columns is None and sums is None and not grads and cast.x.shape[1] <= widest_row(device)


def _choose(device: Device, cast: Cast, small: bool) -> _Tiles:
    x, encoding = cast.x, cast.encodings[0]
    row_major = x.stride(1) == 1 or cast.prologue is not None
    if cast.prologue is None and encoding.folded and small:
        return _Tiles("strips", config.STRIPS)
    if (cast.prologue is not None or (encoding.folded and row_major)) and _fits_rows(device, cast):
        return _Tiles("rows", config.choose_rows(x.shape[1]))
    packed = row_major and x.stride(0) % 16 == x.shape[1] % 16 == 0 and x.dtype == torch.bfloat16 and device.has_fp8
    write = config.choose_cast(encoding, cast.prologue, row_major, packed)
    return _Tiles("tiles" if encoding.format.is_mxfp8 else "blocks", write, config.choose_scan(encoding, cast.prologue))


def _batches(device: Device, casts: Sequence[Cast]) -> list[Batch]:
    """Small matrices go by strips only if all are, since beside a large one their tiles cost no launch."""
    small = all(config.in_one_launch(*cast.x.shape) for cast in casts if cast.prologue is None)
    chosen = [(cast, _choose(device, cast, small)) for cast in casts]
    return [list(alike) for _, alike in groupby(chosen, key=lambda pair: pair[1].options)]


def _prologue(cast: Cast) -> Prologue | None:
    if isinstance(cast.prologue, Norm):
        return Prologue(None, cast.prologue.dtype == torch.float32, cast.prologue.offset, cast.prologue.round_first)
    return None if cast.prologue is None else Prologue(cast.prologue, cast.x.dtype == torch.float32)


def _work(device: Device, cast: Cast, kind: str, tile: Tile, tensors: tuple[Any, ...]) -> _Work:
    """An empty matrix still gets programs, which write the scales of its lines of no length."""
    (height, width), strides, (rows, columns, sums, _) = cast.x.shape, tensors[0].stride(), cast.targets[0]
    if isinstance(tile, config.StripsConfig):
        programs = cdiv(height, tile.height) * (rows is not None)
        programs += cdiv(width, tile.column_width) * (columns is not None or sums is not None)
    else:
        programs = tile.programs(cdiv(max(height, 1), getattr(tile, "turns", 1)), max(width, 1))
    shares = tile.shares(cast.x.shape, strides) if isinstance(tile, config.BlocksConfig) else ()
    encodings = tuple(target.encodings for target in cast.targets)
    job = Job(kind, tile, encodings, _prologue(cast), device.has_fp8, *shares)
    more = (*strides, cast.prologue.eps if isinstance(cast.prologue, Norm) else 0.0)
    return _Work(job, programs, tensors, (height, width, rows.encoding.line_bytes(width) if rows else 0), more)


def _launch(kernel: Any, works: Sequence[_Work]) -> None:
    sizes, first = [], 0
    for work in works:
        sizes.append((*pack_sizes(first, work.programs, *work.sizes), *work.more))
        first += work.programs
    if works:
        tile = works[0].job.tile
        constants = dict(JOBS=tuple(work.job for work in works), num_warps=tile.warps, maxnreg=tile.registers)
        Launch(kernel, first, (tuple(sizes),), constants)(tuple(work.tensors for work in works))


def _launch_batch(device: Device, batch: Batch, amaxes: Iterator[Tensor], clearing: list[_Work]) -> None:
    """`amaxes` has room for each scan in turn. The job of `clearing` them is taken by the first launch to find it."""
    scans, writes, sums = [], [], []
    for cast, tiles in batch:
        sources = [x if x is None or cast.prologue is None else x.contiguous() for x in (cast.x, *cast.others)]
        bands, width, targets = cdiv(max(cast.x.shape[0], 1), tiles.write.height), cast.x.shape[1], []
        for copies in cast.targets:
            parts: list[Tensor | None] = []
            for copy in copies[:2]:
                parts += (None,) * 3 if copy is None else (*copy[:2], next(amaxes) if tiles.scan else None)
            partial_sums = copies.sums
            if partial_sums is not None and tiles.kind != "strips":
                partial_sums = empty(cast.x, (bands, width), torch.float32)
                sums.append(partial(plan_sums(bands, width), partial_sums, copies.sums))
            targets.append((*parts, partial_sums, copies.seed if tiles.kind == "blocks" else None))
        writes.append(_work(device, cast, tiles.kind, tiles.write, (*sources, *targets)))
        if tiles.scan is not None:
            scanned = [(None, None, target[2], None, None, target[5]) for target in targets]
            scans.append(_work(device, cast, tiles.kind, tiles.scan, (*sources, *scanned)))
    if scans:
        _launch(cast_kernel, clearing)
        _launch(scan_kernel, scans)
    _launch(cast_kernel, writes if scans else writes + clearing)
    clearing.clear()
    for finish in sums:
        finish()


def schedule(device: Device, steps: Sequence[Step]) -> list[Callable[[], object]]:
    """The steps, with functions that launch them in place of the casts. All their scans are cleared at once."""
    scheduled: list[Any] = []
    for are_casts, run in groupby(steps, key=lambda step: isinstance(step, Cast)):
        alike: Any = list(run)
        scheduled += _batches(device, alike) if are_casts else alike
    casts = [cast for step in scheduled if isinstance(step, list) for cast, tiles in step if tiles.scan]
    copies = [copy for cast in casts for target in cast.targets for copy in target[:2] if copy is not None]
    ends = [0, *accumulate(round_up(copy.data.shape[0] if copy.encoding.folded else 1, 4) for copy in copies)]
    amaxes, clearing = [], []
    if copies:
        room = empty(casts[0].x, (ends[-1],), torch.float32)
        amaxes = [room[start:end] for start, end in pairwise(ends)]
        clearing = [_Work(Job("clear", config.CLEAR), config.CLEAR.programs(ends[-1], 1), (room,), (ends[-1], 0, 0))]
    launch = partial(_launch_batch, device, amaxes=iter(amaxes), clearing=clearing)
    return [partial(launch, step) if isinstance(step, list) else step for step in scheduled]


def expand(device: Device, copy: Operand, wanted: Encoding) -> Operand:
    result, source = allocate_expanded(copy, wanted), copy.encoding
    (lines, length), tile = result.data.shape, config.choose_expand(source)
    scalars = (lines, length // source.format.block)
    if wanted.folded and not source.folded:
        programs, constants = config.FOLD_SCALES.programs(lines, 1), config.FOLD_SCALES.constants()
        Launch(expand_kernels.fold_scales_kernel, programs, scalars, constants)(copy.scale, result.scale)
    constants = tile.constants(SOURCE=source, TARGET=wanted, NATIVE=device.has_fp8)
    write = Launch(expand_kernels.expand_kernel, tile.programs(lines, length), scalars, constants)
    write(copy.data, copy.scale, result.data, result.scale if wanted.folded else None)
    return result
