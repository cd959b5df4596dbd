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
    """Where the columns of a row's group start among all groups', what to add to get x's row, and where those end.

    In groups, its first row follows, and its first line of swizzled scales.
    """
    if not JOB.parts:
        found = (0, 0, matrix[0])  # type: tl.tuple
    else:
        block = (row // SLICE).to(tl.int32)
        if sources[5] is None:
            each = tl.cdiv(matrix[8], SLICE)
            part = block // each
            group, shift, end = part // JOB.parts, part * (matrix[8] - each * SLICE), (part + 1) * matrix[8]
            firsts = (part * each * SLICE, 0)
        else:
            entry = sources[5] + 5 * block
            group, shift, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
            firsts = (tl.load(entry + 3), tl.load(entry + 4))
        found = (group * matrix[1], shift, end) + firsts
    return found


@triton.jit
def rows_of_group(place: tl.tuple, pitch: tl.tensor, group: tl.tuple, HEIGHT: tl.constexpr) -> tl.tuple:
    """Where a group's codes and scales start in a swizzled row copy, and a tile's place among its rows alone."""
    first = group[3].to(tl.int64) + group[1]
    within = (place[0] - group[3] // HEIGHT, place[1], group[2] - first, place[3])
    return first * pitch, group[4].to(tl.int64) * (pitch // 32), within


@triton.jit
def columns_of_group(
    place: tl.tuple, group: tl.tuple, HEIGHT: tl.constexpr, STACKED: tl.constexpr, HALF: tl.constexpr
) -> tl.tuple:
    """The same of a column copy, where each group's scales are swizzled by themselves.

    Its codes lie beside those of the group before, with their padding, or if STACKED below them. HALF says which
    half of a copy's lines these are, if they are not all.
    """
    j, i, width, _ = place
    start = tl.multiple_of(group[3].to(tl.int64), SLICE)
    size = group[2] - start - group[1]
    if STACKED:
        codes, scales, length = (start + group[1]) * width, start + group[1], size
    else:
        length = tl.maximum(tl.cdiv(size, SLICE), 1) * SLICE
        codes, scales = start, start if HALF is None else 2 * start + HALF * length
    return codes, scales * (width // 32), (j, i - start // HEIGHT, width, length)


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
