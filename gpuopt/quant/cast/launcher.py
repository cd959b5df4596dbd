"""Turning casts into as few launches as they allow."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, compress, groupby, pairwise
from typing import Any, NamedTuple

import torch

from gpuopt.ops.norm.reference import Norm
from gpuopt.ops.rows import widest_row
from gpuopt.ops.sums import plan_sums
from gpuopt.quant.cast import config, expand_kernels
from gpuopt.quant.cast.kernels import Job, cast_kernel, pack_sizes, scan_kernel
from gpuopt.quant.cast.prologues import Prologue
from gpuopt.quant.cast.request import Cast, Clear, Copies, NormTensors, Softmax, Step
from gpuopt.quant.formats import LOCAL_BLOCK
from gpuopt.quant.operand import Encoding, Operand, allocate_expanded, extent
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import Launch, Tile
from gpuopt.runtime.memory import cdiv, empty, round_up

Tensor = torch.Tensor


class _Work(NamedTuple):
    """A job with its arguments."""

    job: Job
    programs: int
    tensors: tuple[Any, ...]
    sizes: tuple[int, int, int, int]  # the height, the width, the bytes in a row of codes, and the turns
    more: tuple[float, ...] = (0, 0, 0, 0)  # the step between columns of codes, the strides, and any eps


class _Tiles(NamedTuple):
    """Of a cast's job in the cast kernel, and of its job in the scan before that. Either may be missing."""

    kind: str
    write: Tile | None
    scan: Tile | None = None
    rows_first: bool = False  # the scan writes the row copies

    @property
    def options(self) -> list[tuple[int, int | None] | None]:
        """What all the jobs of a launch have in common."""
        return [None if tile is None else (tile.warps, tile.registers) for tile in (self.write, self.scan)]


Batch = list[tuple[Cast, _Tiles]]  # casts that share their launches


def takes(device: Device, cast: Cast) -> bool:
    """Whether one job makes all of this cast."""
    families = {(e.format.scale, e.format.is_fp4, e.folded or e.local) for e in cast.encodings}
    if cast.prologue is None or len(families) != 1:
        return len(families) == 1
    needs_rows = isinstance(cast.prologue, Norm) and cast.targets[0].rows is not None
    return cast.encodings[0].format.is_mxfp8 and (not needs_rows or _fits_rows(device, cast))


def _fits_rows(device: Device, cast: Cast) -> bool:
    """Whether the only copy wanted is of rows, which a program can hold whole."""
    copies, *grads = cast.targets
    return copies.columns is None and copies.sums is None and not grads and cast.x.shape[1] <= widest_row(device)


def _lacks_amax(copies: Copies, axis: int) -> bool:
    """Whether a scan must find that of the rows (axis 0) or of the columns (1), or of the whole for their copy."""
    encoding = copies.encodings[axis]
    if axis == 1 and copies.amax is not None:
        return encoding is None
    return encoding is not None and (encoding.folded or encoding.header > 0)


def _if_local(copy: Operand | None) -> Operand | None:
    return copy if copy is not None and copy.encoding.local else None


def _covered(cast: Cast) -> tuple[int, int]:
    """An empty matrix still gets programs, which write the scales of its lines of no length."""
    height, width = cast.shape
    return max(height, 1), max(width, 1) if cast.groups is None else round_up(width, LOCAL_BLOCK)


def _choose(device: Device, cast: Cast, beside_strips: bool = False) -> _Tiles:
    x, encoding, prologue = cast.x, cast.encodings[0], cast.prologue
    row_major = x.stride(1) == 1 or prologue is not None
    scan_rows, scan_columns = (any(_lacks_amax(copies, axis) for copies in cast.targets) for axis in (0, 1))
    local_rows, local_columns = (any(_if_local(copies.pair[axis]) for copies in cast.targets) for axis in (0, 1))
    local_rows |= cast.sums_gains  # which it does a slice at a time too
    has_columns = any(copies.columns is not None or copies.sums is not None for copies in cast.targets)
    has_sums = cast.groups is not None or any(copies.sums is not None for copies in cast.targets)  # or the gains'
    square = config.choose_square(prologue, beside_strips, has_sums, encoding.swizzled)
    rows = (config.LOCAL_ROWS if scan_columns else square.rows) if local_rows else None
    whole_rows = isinstance(prologue, Norm) if local_rows else prologue is not None or (scan_rows and row_major)
    if whole_rows and encoding.format.is_mxfp8 and _fits_rows(device, cast):
        addend = NormTensors._make(cast.others).addend if isinstance(prologue, Norm) else None
        itemsize = x.itemsize + (0 if addend is None else addend.itemsize)
        rows = config.choose_rows(_covered(cast)[1], itemsize, prologue, scan_columns)
    if rows is not None and not has_columns:
        return _Tiles("rows", None, rows, True) if scan_columns else _Tiles("rows", rows)
    if local_rows and not scan_columns:
        return _Tiles("squares", square)
    packed = row_major and x.stride(0) % 16 == x.shape[1] % 16 == 0 and x.dtype == torch.bfloat16 and device.has_fp8
    write = square if local_columns else config.choose_cast(cast.encodings[-1], prologue, row_major, packed)
    scan = rows or (config.choose_scan(encoding, prologue) if scan_rows or scan_columns else None)
    return _Tiles("tiles" if encoding.format.is_mxfp8 else "blocks", write, scan, local_rows)


def _by_strips(device: Device, cast: Cast) -> Iterator[tuple[Cast, _Tiles]]:
    """A small matrix's local copies, and then all that depends on its whole lines."""
    (copies,) = cast.targets
    local = Copies(_if_local(copies.rows), _if_local(copies.columns))
    rows, columns = (None if _if_local(copy) else copy for copy in copies.pair)
    rest = Copies(rows, columns, copies.sums, amax=copies.amax if copies.writes_amax else None)
    if local.is_wanted:
        yield (part := Cast(cast.x, (local,))), _choose(device, part, beside_strips=True)
    if rest.is_wanted:
        yield Cast(cast.x, (rest,)), _Tiles("strips", config.STRIPS)


def _batches(device: Device, casts: Sequence[Cast]) -> list[Batch]:
    """Small matrices go by strips only if all are, since beside a large one their tiles cost no launch."""
    small, chosen = all(config.in_one_launch(*cast.x.shape) for cast in casts if cast.prologue is None), Batch()
    for cast in casts:
        is_plain = cast.prologue is None and cast.groups is None
        by_strips = small and is_plain and (cast.encodings[0].folded or cast.encodings[0].local)
        chosen += _by_strips(device, cast) if by_strips else [(cast, _choose(device, cast))]
    return [list(alike) for _, alike in groupby(chosen, key=lambda pair: pair[1].options)]


def sources_of(cast: Cast) -> tuple[Any, ...]:
    """What `read_tiles` reads. A prologue's matrices must share their strides, which in groups they do already."""
    if cast.groups is not None:
        return cast.x, *(*cast.others, None, None)[:4], cast.groups.blocks, cast.groups.sources
    return tuple(x if x is None or cast.prologue is None else x.contiguous() for x in (cast.x, *cast.others))


def prologue_of(cast: Cast) -> Prologue | None:
    if isinstance(cast.prologue, Norm):
        return Prologue(None, cast.prologue.dtype == torch.float32, *cast.prologue[2:])
    if isinstance(cast.prologue, Softmax):
        return Prologue(None, cast.x.dtype == torch.float32, **cast.prologue._asdict())
    return None if cast.prologue is None else Prologue(cast.prologue, cast.x.dtype == torch.float32)


def _work(device: Device, cast: Cast, kind: str, tile: Tile, tensors: tuple[Any, ...]) -> _Work:
    (height, width), strides, copies = cast.shape, tensors[0][0].stride(), cast.targets[0]
    covered, groups = _covered(cast), cast.groups
    turns = tile.choose_turns(*covered, device.sms) if isinstance(tile, config.RowsConfig) else 1
    if groups is not None:
        turns = config.turns_in_groups(tile, turns)
    if isinstance(tile, config.StripsConfig):
        programs = cdiv(height, tile.height) * (copies.rows is not None)
        programs += cdiv(width, tile.column_width) * copies._replace(rows=None).is_wanted
    elif kind == "squares" and isinstance(tile, config.SquareConfig):
        programs = tile.square_programs(*covered)
    else:
        programs = tile.programs(cdiv(covered[0], turns), covered[1])
    shares = tile.shares(cast.x.shape, strides) if isinstance(tile, config.BlocksConfig) else (None, None)
    encodings = tuple(target.encodings for target in cast.targets)
    job = Job(kind, tile, encodings, prologue_of(cast), device.has_fp8, shares[0], shares[1])
    rows, columns = (next(filter(None, (c.pair[axis] for c in cast.targets[::-1])), None) for axis in (0, 1))
    pitch = columns.data.stride(0) if columns and columns.encoding.for_matmul and height else 0
    more = (pitch, *strides, cast.prologue.eps if isinstance(cast.prologue, Norm) else 0.0)
    row_bytes = rows.encoding.line_bytes(width) if rows else 0
    if groups is None:
        return _Work(job, programs, tensors, (height, width, row_bytes, turns), more)
    job = replace(job, parts=groups.parts, gathers=groups.sources is not None)
    sizes = height, width, rows.data.stride(0) if rows else 0, turns
    return _Work(job, programs, tensors, sizes, (*more, 16 + groups.size, 16 * cast.x.shape[0]))


def _launch(kernel: Any, works: Sequence[_Work]) -> None:
    sizes, first = [], 0
    for work in works:
        sizes.append((*pack_sizes(first, work.programs, *work.sizes), *work.more))
        first += work.programs
    if works:
        tile = works[0].job.tile
        constants = dict(JOBS=tuple(work.job for work in works), num_warps=tile.warps, maxnreg=tile.registers)
        Launch(kernel, first, (tuple(sizes),), constants)(tuple(work.tensors for work in works))


def _scanned(copies: Copies, tiles: _Tiles) -> list[bool]:
    """Whether the scan raises an amax for the rows, and one for the columns."""
    scans = tiles.scan is not None
    return [scans and not tiles.rows_first and _lacks_amax(copies, 0), scans and _lacks_amax(copies, 1)]


def _launch_batch(device: Device, batch: Batch, amaxes: Iterator[Tensor], clearing: list[_Work]) -> None:
    """`amaxes` has room for each scan in turn. The job of `clearing` them is taken by the first launch to find it."""
    scans, writes, sums, nothing = [], [], [], (None, None, None)
    for cast, tiles in batch:
        sources, (height, width), in_scan, in_write = sources_of(cast), cast.shape, [], []
        for copies in cast.targets:
            found = [next(amaxes) if scanned else None for scanned in _scanned(copies, tiles)]
            given = copies.amax if copies.columns is not None or tiles.kind == "strips" else None
            rows = nothing if copies.rows is None else (*copies.rows[:2], found[0])
            columns = (*(copies.columns or nothing)[:2], given if found[1] is None or not copies.columns else found[1])
            partial_sums = copies.sums
            if partial_sums is not None and tiles.write is not None and tiles.kind != "strips" and not cast.groups:
                bands = cdiv(max(height, 1), tiles.write.height)
                partial_sums = empty(cast.x, (bands, width), torch.float32)
                sums.append(partial(plan_sums(bands, width), partial_sums, copies.sums))
            seed = copies.seed if tiles.kind == "blocks" else None
            in_scan.append((*(rows if tiles.rows_first else (None, None, found[0])), None, None, found[1]))
            in_write.append((*(nothing if tiles.rows_first else rows), *columns, partial_sums, seed))
        if tiles.scan is not None:
            kind = "blocks" if tiles.kind == "blocks" else "rows"
            scans.append(_work(device, cast, kind, tiles.scan, (sources, *in_scan)))
        if tiles.write is not None:
            writes.append(_work(device, cast, tiles.kind, tiles.write, (sources, *in_write)))
    if scans:
        _launch(cast_kernel, clearing)
        _launch(scan_kernel, scans)
    _launch(cast_kernel, writes if scans else writes + clearing)
    clearing.clear()
    for finish in sums:
        finish()


def _amax_count(copy: Operand) -> int:
    return copy.scale.shape[0] if copy.scale is not None and copy.encoding.folded else 1


def _amaxes(batches: Sequence[Batch], others: list[Tensor]) -> tuple[list[Tensor], list[_Work]]:
    """Room for each amax that these casts scan for, in turn, and the jobs that clear it and the `others`."""
    wanted: list[Any] = []  # a cast's own room, or the size of a temporary
    for cast, tiles in chain.from_iterable(batches):
        for copies in cast.targets:
            for copy in compress(copies.pair, _scanned(copies, tiles)):
                wanted.append(copies.amax if copy is None else _amax_count(copy))
    ends = [0, *accumulate(round_up(size, 4) if isinstance(size, int) else 0 for size in wanted)]
    cleared = [room for room in wanted if not isinstance(room, int)]
    if len(cleared) < len(wanted):
        cleared.append(shared := empty(cast.x, (ends[-1],), torch.float32))
        wanted = [shared[i:j] if isinstance(w, int) else w for w, (i, j) in zip(wanted, pairwise(ends), strict=True)]
    cleared += others
    job, sizes = Job("clear", config.CLEAR), [room.shape[0] for room in cleared]
    works = zip(cleared, sizes, strict=True)
    return wanted, [_Work(job, config.CLEAR.programs(size, 1), ((room,),), (size, 0, 0, 0)) for room, size in works]


def schedule(device: Device, steps: Sequence[Step]) -> list[Callable[[], object]]:
    """The steps, with functions that launch them in place of the casts. All their scans are cleared at once."""
    scheduled: list[Any] = []
    to_run = [step for step in steps if not isinstance(step, Clear)]
    for are_casts, run in groupby(to_run, key=lambda step: isinstance(step, Cast)):
        alike: Any = list(run)
        scheduled += _batches(device, alike) if are_casts else alike
    rooms = [step.room for step in steps if isinstance(step, Clear)]
    assert not rooms or isinstance(steps[0], Cast), "no launch would clear these in time"
    amaxes, clearing = _amaxes([step for step in scheduled if isinstance(step, list)], rooms)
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


def place_scales(device: Device, grid: Tensor, factor: Tensor | None, copy: Operand) -> None:
    (lines, length), tile = extent(copy), config.PLACE_SCALES
    programs = tile.programs(max(lines, 1), max(cdiv(length, copy.encoding.block), 1))
    scalars, constants = (lines, length, grid.stride(0)), tile.constants(ENCODING=copy.encoding)
    Launch(expand_kernels.place_scales_kernel, programs, scalars, constants)(grid, factor, copy.scale)
