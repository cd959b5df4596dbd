"""Device functions for the tile that a cast reads: of a matrix, or of what a norm, an activation or a loss makes.

Each result is first rounded to the dtype that it would have been stored in, so the copies are those that the separate
kernels would make. The sources are a `Cast`'s x and its others. Matrices among them share their strides.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from gpuopt.ops.activation.formulas import activate, activate_backward
from gpuopt.ops.cross_entropy.kernels import logits_gradient
from gpuopt.ops.maths import as_stored
from gpuopt.ops.matmul.epilogue import load_term
from gpuopt.ops.norm.kernels import biased, center_of, centered, load_stats, normalize, rstd_of, store_stats
from gpuopt.runtime.tiles import inside, load_tile, offsets


@dataclass(frozen=True)
class Prologue:
    activation: str | None  # None for a norm or a loss
    in_float32: bool  # its results are; otherwise they have the dtype of x
    offset: float = 0.0
    round_first: bool = False
    centered: bool = False
    classes: int | None = None  # of a loss, which has these two as well
    smoothed: bool = False
    capped: bool = False


@triton.jit
def _rounded(values: tl.tensor, x: tl.tensor, PROLOGUE: tl.constexpr) -> tl.tensor:
    if not PROLOGUE.in_float32:
        values = as_stored(values, x.dtype.element_ty)
    return values


@triton.jit
def _normalized(
    tile: tl.tensor, sources: tl.tuple, where: tl.tuple, matrix: tl.tuple, NORM: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """If the rows are WHOLE, their stats are written in place of being read."""
    OFFSET: tl.constexpr = NORM.offset
    ROUND_FIRST: tl.constexpr = NORM.round_first
    CENTERED: tl.constexpr = NORM.centered
    x, weight, stats, bias, addend, total = sources
    rows, columns, present = where
    height, width, strides = matrix[0], matrix[1], matrix[2:4]
    if addend is not None:
        tile = as_stored(tile + load_tile(addend, strides, rows, columns, present), x.dtype.element_ty)
        tl.store(total + offsets(rows, columns, strides[0], strides[1]), tile, present)
    if WHOLE:
        mean = center_of(tile, present, width, x.dtype.element_ty)
        tile = centered(tile, mean, present, CENTERED)
        rstd = rstd_of(tile * tile, width, matrix[7])
        store_stats(stats, (rstd, mean), rows, height, CENTERED)
    else:
        rstd, mean = load_stats(stats, rows, height, CENTERED)
        tile = centered(tile, mean, present, CENTERED)
    result = normalize(tile, rstd, weight, columns, width, x.dtype.element_ty, OFFSET, ROUND_FIRST)
    if bias is not None:
        result = tl.where(present, biased(result, bias, columns, width), 0.0)
    return result


@triton.jit
def read_tiles(
    sources: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    matrix: tl.tuple,
    JOB: tl.constexpr,
    WHOLE: tl.constexpr,
    gathered: tl.tensor = None,
    gains: tl.tensor = None,
) -> tl.tuple:
    """The result, x's gradient, the factor's and the terms of the gain's, in float32.

    A gradient that there is none of means nothing. With gains, dy is contiguous whatever the others' strides.
    """
    PROLOGUE: tl.constexpr = JOB.prologue
    x, factor, third = sources[:3]
    height, width, strides = matrix[0], matrix[1], matrix[2:4]
    present = inside(rows, columns, height, width)
    tile = load_tile(
        x, strides, rows if gathered is None else tl.load(gathered + rows, rows < height, 0), columns, present
    )
    result, dx, dfactor, dgain = tile, tile, tile, tile
    if PROLOGUE is not None:
        KIND: tl.constexpr = PROLOGUE.activation
        PRECISE: tl.constexpr = PROLOGUE.in_float32
        if PROLOGUE.classes is not None:
            result = logits_gradient(tile, factor, rows, columns, height, PROLOGUE)
        elif KIND is None:
            result = _normalized(tile, sources, (rows, columns, present), matrix, PROLOGUE, WHOLE)
        else:
            up = 1.0 if factor is None else load_tile(factor, strides, rows, columns, present)
            activated = activate(tile, KIND, PRECISE)
            result = activated * up
            gain = 1.0 if gains is None else load_term(gains, rows, height, 0).to(tl.float32)
            if third is not None:
                dy = load_tile(third, strides if gains is None else (width, 1), rows, columns, present)
                dgain = dy * result
                dy *= gain
                dx = _rounded(activate_backward(dy * up, tile, KIND, PRECISE), x, PROLOGUE)
                dfactor = _rounded(dy * activated, x, PROLOGUE)
            result *= gain
        result = _rounded(result, x, PROLOGUE)
    return result, dx, dfactor, dgain
