"""Device functions for a cast whose rows are in `Groups`.

Its sources are x, any factor, any dy, the gains, the room for their gradient, and the groups' `blocks` and `sources`.
Its `matrix` ends with the groups' `size` and the rows of x. Jobs work on the rows of the copies, padding included.
"""

import triton
import triton.language as tl

from gpuopt.quant.cast.layout import SLICE
from gpuopt.quant.cast.prologues import read_tiles
from gpuopt.runtime.tiles import tile_at


@triton.jit
def tile_of(index: tl.tensor, matrix: tl.tuple, height: tl.tensor, WIDTH: tl.constexpr, JOB: tl.constexpr) -> tl.tuple:
    """The row and column of a job's index-th tile, in groups or not.

    Tiles of gathered rows go down before they go across. Several groups read each row, and the cache holds a strip.
    """
    if JOB.gathers:
        j, i = tile_at(index, matrix[0], height)
    else:
        i, j = tile_at(index, tl.cdiv(matrix[1], SLICE) * SLICE if JOB.parts else tl.maximum(matrix[1], 1), WIDTH)
    return i, j


@triton.jit
def group_at(sources: tl.tuple, row: tl.tensor, matrix: tl.tuple, JOB: tl.constexpr) -> tl.tuple:
    """Where the columns of a row's group start among all groups', what to add to get x's row, and where those end."""
    if not JOB.parts:
        found = (0, 0, matrix[0])
    else:
        block = (row // SLICE).to(tl.int32)
        if sources[5] is None:
            each = tl.cdiv(matrix[8], SLICE)
            part = block // each
            group, shift, end = part // JOB.parts, part * (matrix[8] - each * SLICE), (part + 1) * matrix[8]
        else:
            entry = sources[5] + 4 * block
            group, shift, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        found = (group * matrix[1], shift, end)
    return found


@triton.jit
def read_rows(
    sources: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    matrix: tl.tuple,
    group: tl.tuple,
    JOB: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tuple:
    """What `read_tiles` gives, for rows of the copies."""
    if JOB.parts:
        within = (group[2],) + matrix[1:]
        tiles = read_tiles(sources, rows + group[1], columns, within, JOB, WHOLE, sources[6], sources[3])
    else:
        tiles = read_tiles(sources, rows, columns, matrix, JOB, WHOLE)
    return tiles


@triton.jit
def store_gain_sums(
    terms: tl.tensor, sources: tl.tuple, rows: tl.tensor, j: tl.tensor, matrix: tl.tuple, group: tl.tuple
) -> None:
    """Those of some rows in the j-th slice, if they are wanted."""
    if sources[4] is not None:
        tl.static_assert(terms.shape[1] == SLICE)
        rows += group[1]
        tl.store(sources[4] + tl.cast(j, tl.int64) * matrix[9] + rows, tl.sum(terms, 1), rows < group[2])
