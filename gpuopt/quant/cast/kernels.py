"""The scan and the cast. A launch of either does several jobs, each on its own matrix and by its own programs.

A job's tensors are its sources, and then a target for each matrix that it quantizes: the codes, the scales and the
amax of the row copy, the same of the column copy, the partial sums and the seed. Its `matrix` is the height, the
width, the two strides, the bytes in a row of codes and from one column of codes to the next, the turns and any eps.
For sliced copies, those bytes are from one slice to the next.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from gpuopt.quant.cast import blocks, mxfp8
from gpuopt.quant.cast.grouped import tile_of
from gpuopt.quant.cast.prologues import Prologue
from gpuopt.quant.operand import Encoding
from gpuopt.runtime.launch import Tile
from gpuopt.runtime.tiles import span


@dataclass(frozen=True)
class Job:
    kind: str  # "tiles", "rows", "squares" or "strips" for MXFP8; "blocks" for the other formats; or "clear"
    tile: Tile
    encodings: tuple[tuple[Encoding | None, Encoding | None], ...] = ()  # of each target's rows and columns
    prologue: Prologue | None = None
    native: bool = False  # the device has FP8 types
    row_share: blocks.Share | None = None
    column_share: blocks.Share | None = None
    parts: int = 0  # of each group of rows, if there are groups
    gathers: bool = False


def pack_sizes(first: int, programs: int, height: int, width: int, row_bytes: int, turns: int) -> tuple[int, ...]:
    """Triton compiles a kernel anew for each number in a tuple that is 1, or that is not a multiple of 16.

    So it is told nothing of what follows the token count, and only the alignment of widths. A size must not be a
    constant 1 anyway: the masked elements would then be known to be equal, and ptxas 12.8 packs garbage beside an FP8
    conversion that is used twice.
    """
    return 16 * first, 16 * programs, 16 * height, 16 + width, 16 + row_bytes, 16 * turns


@triton.constexpr_function
def _job(jobs: tuple[Job, ...], n: int) -> Job:
    return jobs[n]


@triton.jit
def _do(
    tensors: tl.tuple, sizes: tl.tuple, program: tl.tensor, JOB: tl.constexpr, SCAN: tl.constexpr, ALONE: tl.constexpr
) -> None:
    """Do this program's part of a job, if it has one."""
    index, sources, targets = program - (sizes[0] >> 4).to(tl.int32), tensors[0], tensors[1:]
    height, width, row_bytes = (sizes[2] >> 4).to(tl.int64), sizes[3].to(tl.int64) - 16, sizes[4].to(tl.int64) - 16
    turns = (sizes[5] >> 4).to(tl.int32)
    matrix = (height, width, sizes[7], sizes[8], row_bytes, sizes[6], turns, sizes[9])  # type: tl.tuple
    if JOB.parts:
        matrix += (sizes[10] - 16, (sizes[11] >> 4).to(tl.int64))
    if ALONE or (index >= 0) & (index < sizes[1] >> 4):
        if SCAN and JOB.kind == "blocks":
            blocks.scan_tile(sources[0], targets[0], index, matrix, JOB)
        elif JOB.kind == "tiles":
            i, j = tile_of(index, matrix, JOB.tile.height, JOB.tile.width, JOB)
            mxfp8.cast_tile(sources, targets, i, j, matrix, JOB)
        elif JOB.kind == "rows":
            place = (
                (index, 0) if JOB.tile.whole else tile_of(index, matrix, JOB.tile.height * turns, JOB.tile.width, JOB)
            )
            mxfp8.cast_rows(sources, targets, place, matrix, JOB)
        elif JOB.kind == "squares":
            mxfp8.cast_square(sources, targets, index, matrix, JOB)
        elif JOB.kind == "strips":
            mxfp8.cast_strip(sources[0], targets[0], index, matrix, JOB)
        elif JOB.kind == "blocks":
            blocks.cast_tile(sources[0], targets[0], index, matrix, JOB)
        else:
            places = span(index, JOB.tile.height)
            tl.store(sources[0] + places, 0.0, places < height)


@triton.jit
def scan_kernel(tensors: tl.tuple, sizes: tl.tuple, JOBS: tl.constexpr) -> None:
    """Read matrices; raise the cleared amax of each line, or of the whole, that a copy takes its scale from.

    A row copy whose scales need no such scan is written meanwhile. A maximum ignores order, so the atomics are
    repeatable. Programs go last to first: the end of a matrix is what was written last and is still in the cache, and
    the start is what the next kernel reads first.
    """
    for n in tl.static_range(len(sizes)):
        _do(tensors[n], sizes[n], tl.num_programs(0) - 1 - tl.program_id(0), _job(JOBS, n), True, len(sizes) == 1)


@triton.jit
def cast_kernel(tensors: tl.tuple, sizes: tl.tuple, JOBS: tl.constexpr) -> None:
    """Read matrices and what was scanned of them; write their copies and sums. One job may clear for later scans."""
    for n in tl.static_range(len(sizes)):
        _do(tensors[n], sizes[n], tl.program_id(0), _job(JOBS, n), False, len(sizes) == 1)
