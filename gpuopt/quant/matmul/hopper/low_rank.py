"""Adding a `LowRank` to a warpgroup's totals, as Gluon device functions.

Shared memory is full, so the factors go from the cache to registers, and are multiplied by Ampere's instruction. That
holds its result as Hopper's does. A `place` is the first row and column of the totals, and the sizes of the term.
"""

import triton

from gpuopt.runtime.gluon import gl, jit, mma_v2
from gpuopt.runtime.warpgroup import join_columns, mma_layout, split_columns

_WORD = gl.constexpr(32)  # columns that are multiplied at once, which share a word of a mask


@triton.constexpr_function
def _step(rank: int) -> int:
    """How much of the rank is multiplied at once. A wider load touches no more lines of the cache."""
    return min(rank, 32)


@triton.constexpr_function
def _layout(operand: int | None = None, rank: int = 0) -> gl.NVMMADistributedLayout | gl.DotOperandLayout:
    """A thread has a quarter of a step of each operand, which is one load."""
    result = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    return result if operand is None else gl.DotOperandLayout(operand, result, _step(rank) // 4)


@jit
def _load_factor(
    factor: gl.tensor, first: gl.tensor, count: gl.tensor, RANK: gl.constexpr, SIDE: gl.constexpr
) -> gl.tensor:
    """From the `first` of its lines on. The offsets from there are constants, or they would take registers."""
    lines = gl.arange(0, _WORD if SIDE else 64, gl.SliceLayout(1 - SIDE, _layout(SIDE, RANK))).expand_dims(1 - SIDE)
    ranks = gl.arange(0, _step(RANK), gl.SliceLayout(SIDE, _layout(SIDE, RANK))).expand_dims(SIDE)
    return gl.load(factor + first.to(gl.int64) * RANK + (lines * RANK + ranks), lines < count - first, 0.0)


@jit
def fetch(term: gl.tuple, place: gl.tuple, start: gl.tensor, RANK: gl.constexpr, WIDTH: gl.constexpr) -> gl.tuple:
    """A step of the left factor; that of the right for each word of columns; and any words of the mask."""
    row, column, M, N = place
    ys, words = (), ()  # type: tuple[gl.tuple, gl.tuple]
    for n in gl.static_range(WIDTH // _WORD):
        ys += (_load_factor(term[1] + start, gl.to_tensor(column + n * _WORD), N, RANK, 1),)
        if len(term) > 2:
            rows, word, across = row + gl.arange(0, 64, gl.SliceLayout(1, _layout())), (column >> 5) + n, (N + 31) >> 5
            words += (gl.load(term[2] + rows.to(gl.int64) * across + word, (rows < M) & (word < across), 0),)
    return _load_factor(term[0] + start, gl.to_tensor(row), M, RANK, 0), ys, words


@jit
def _add_step(total: gl.tensor, fetched: gl.tuple) -> gl.tensor:
    x, ys, words = fetched
    pieces, results = split_columns(total, _WORD), ()  # type: tuple[gl.tuple, gl.tuple]
    for n in gl.static_range(len(ys)):
        piece = gl.convert_layout(pieces[n], _layout(), assert_trivial=True)
        result = mma_v2(x, ys[n], piece)
        if len(words) > 0:
            bits = 1 << gl.arange(0, _WORD, gl.SliceLayout(0, _layout()))
            result = gl.where(words[n][:, None] & bits[None, :] != 0, result, piece)
        results += (gl.convert_layout(result, mma_layout(_WORD), assert_trivial=True),)
    return join_columns(results)


@jit
def add(total: gl.tensor, first: gl.tuple, term: gl.tuple, place: gl.tuple, RANK: gl.constexpr) -> gl.tensor:
    """`first` is what `fetch` gave for the first step, if that has been called."""
    STEP: gl.constexpr = _step(RANK)
    if first is not None:
        total = _add_step(total, first)
    for start in range(0 if first is None else STEP, RANK, STEP):
        total = _add_step(total, fetch(term, place, gl.multiple_of(start, STEP), RANK, total.shape[1]))
    return total
