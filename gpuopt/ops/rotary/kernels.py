"""The rotary kernels. A tile is both halves of some heads, which are adjacent and so share their cosines' reads.

A tensor is its address and its four strides. Its first three dimensions make the rows.
"""

import triton
import triton.language as tl

from gpuopt.ops.maths import as_stored
from gpuopt.ops.norm.kernels import normalize, row_mean, rstd_of, weighted
from gpuopt.runtime.tiles import inside, offsets


@triton.jit
def _place(tile: tl.tensor, shape: tl.tuple, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A tile's rows, their three indices, and which of a half's elements exist. `shape` starts with the row count."""
    INDEX: tl.constexpr = tl.uint32 if shape[0].dtype == tl.int32 else tl.int64  # which divides much faster
    rows = tile.to(INDEX) * HEIGHT + tl.arange(0, HEIGHT).to(INDEX)
    middle, inner = shape[1].to(INDEX), shape[2].to(INDEX)
    indices = (rows // inner // middle, rows // inner % middle, rows % inner)
    return rows, indices, inside(rows, tl.arange(0, WIDTH), shape[0], shape[3])


@triton.jit
def _load(source: tl.tensor, strides: tl.tuple, place: tl.tuple, half: tl.tensor) -> tl.tuple:
    """Both halves, in float32."""
    indices, present = place[1], place[2]
    rows = indices[0].to(tl.int64) * strides[0] + indices[1].to(tl.int64) * strides[1]
    rows += indices[2].to(tl.int64) * strides[2]
    first = source + offsets(rows, tl.arange(0, present.shape[1]), 1, strides[3])
    second = first + tl.cast(half, tl.int64) * strides[3]
    return tl.load(first, present, 0.0).to(tl.float32), tl.load(second, present, 0.0).to(tl.float32)


@triton.jit
def _store(target: tl.tensor, halves: tl.tuple, place: tl.tuple, half: tl.tensor) -> None:
    first = target + offsets(place[0], tl.arange(0, place[2].shape[1]), 2 * half, 1)
    tl.store(first, halves[0], place[2])
    tl.store(first + half, halves[1], place[2])


@triton.jit(do_not_specialize=["height", "middle", "inner"])
def rotary_kernel(
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    height: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    half: tl.tensor,
    strides: tl.tuple,
    eps: tl.float32,
    OFFSET: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    ROUND_NORMED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read heads and their cosines and sines; normalize them if there is a weight; write them rotated."""
    place = _place(tl.program_id(0), (height, middle, inner, half), HEIGHT, WIDTH)
    low, high = _load(x, strides[0], place, half)
    cosines, sines = _load(cos, strides[1], place, half), _load(sin, strides[2], place, half)
    if weight is not None:
        SOURCE: tl.constexpr = x.dtype.element_ty
        rstd, columns = rstd_of(low * low + high * high, tl.cast(2 * half, tl.int32), eps), tl.arange(0, WIDTH)[None, :]
        low = normalize(low, rstd, weight, columns, half, SOURCE, OFFSET, ROUND_FIRST)
        high = normalize(high, rstd, weight + half, columns, half, SOURCE, OFFSET, ROUND_FIRST)
        if ROUND_NORMED:
            low, high = as_stored(low, SOURCE), as_stored(high, SOURCE)
    _store(y, (low * cosines[0] - high * sines[0], high * cosines[1] + low * sines[1]), place, half)


@triton.jit(do_not_specialize=["height", "middle", "inner", "turns"])
def rotary_backward_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    partial_sums: tl.tensor,
    height: tl.tensor,
    middle: tl.tensor,
    inner: tl.tensor,
    half: tl.tensor,
    turns: tl.int32,
    strides: tl.tuple,
    eps: tl.float32,
    OFFSET: tl.constexpr,
    ROUND_FIRST: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read dy and rotate it back; with a weight, normalize x again. Write dx and the weight's partial sums.

    A program takes `turns` tiles in a row and keeps its sums in registers, so that few partial sums are written.
    """
    columns, width = tl.arange(0, WIDTH), tl.cast(2 * half, tl.int32)
    low_sums, high_sums = tl.zeros((HEIGHT, WIDTH), tl.float32), tl.zeros((HEIGHT, WIDTH), tl.float32)
    for turn in range(turns):
        place = _place(tl.program_id(0) * turns + turn, (height, middle, inner, half), HEIGHT, WIDTH)
        grads = _load(dy, strides[0], place, half)
        cosines, sines = _load(cos, strides[2], place, half), _load(sin, strides[3], place, half)
        low, high = grads[0] * cosines[0] + grads[1] * sines[1], grads[1] * cosines[1] - grads[0] * sines[0]
        if weight is not None:
            SOURCE: tl.constexpr = x.dtype.element_ty
            inputs = _load(x, strides[1], place, half)
            rstd = rstd_of(inputs[0] * inputs[0] + inputs[1] * inputs[1], width, eps)
            rstd = tl.where(place[0] < height, rstd, 0.0)[:, None]  # with an eps of 0, a missing row's is infinite
            normed = (inputs[0] * rstd, inputs[1] * rstd)
            low_sums += low * (as_stored(normed[0], SOURCE) if ROUND_FIRST else normed[0])
            high_sums += high * (as_stored(normed[1], SOURCE) if ROUND_FIRST else normed[1])
            low = weighted(low, weight, columns[None, :], half, OFFSET)
            high = weighted(high, weight + half, columns[None, :], half, OFFSET)
            overlap = row_mean(normed[0] * low + normed[1] * high, width)[:, None]
            low, high = (low - normed[0] * overlap) * rstd, (high - normed[1] * overlap) * rstd
        _store(dx, (low, high), place, half)
    if partial_sums is not None:
        first = partial_sums + tl.program_id(0).to(tl.int64) * width + columns
        tl.store(first, tl.sum(low_sums, 0), columns < half)
        tl.store(first + half, tl.sum(high_sums, 0), columns < half)
