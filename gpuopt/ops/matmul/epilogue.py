"""What every matmul, plain or Gluon, does to its totals. Loads come apart, so that a kernel can start them early."""

import triton
import triton.language as tl

from gpuopt.ops.activation.formulas import activate
from gpuopt.runtime.tiles import inside, offsets


@triton.jit
def load_term(source: tl.tensor, lines: tl.tensor, count: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A value for each row (AXIS 0), for each column (1) or for the whole result (None). With no source, 1."""
    if source is None:
        term = 1.0
    elif AXIS is None:
        term = tl.load(source)
    else:
        values = tl.load(source + lines, lines < count, 0.0)
        term = values[:, None] if AXIS == 0 else values[None, :]
    return term


@triton.jit
def apply_factors(total: tl.tensor, a_factor: tl.tensor, b_factor: tl.tensor) -> tl.tensor:
    """In float32. The two are multiplied first: one alone could overflow a total that the other brings back."""
    return total.to(tl.float32) * (a_factor * b_factor)


@triton.jit
def add_bias(total: tl.tensor, bias: tl.tensor, columns: tl.tensor, N: tl.tensor) -> tl.tensor:
    if bias is not None:
        total += load_term(bias, columns, N, 1).to(tl.float32)
    return total


@triton.jit
def apply_mask(
    tile: tl.tensor, mask: tl.tensor, rows: tl.tensor, column: tl.tensor, M: tl.tensor, N: tl.tensor
) -> tl.tensor:
    """Zero where a mask of M rows of N bits is clear. The tile starts at this column, and is whole words wide."""
    if mask is not None:
        words, across = (column >> 5) + tl.arange(0, tile.shape[1] // 32), (N + 31) >> 5
        bits = tl.load(mask + offsets(rows, words, across, 1), inside(rows, words, M, across), 0)
        kept = bits[:, :, None] & (1 << tl.arange(0, 32))[None, None, :] != 0
        tile = tl.where(tl.reshape(kept, tile.shape), tile, 0.0)
    return tile


@triton.jit
def add_low_rank(
    total: tl.tensor, term: tl.tuple, where: tl.tuple, M: tl.tensor, N: tl.tensor, RANK: tl.constexpr
) -> tl.tensor:
    """`where` is the tile's rows, its columns and the first of those."""
    left, right, mask = term[0], term[1], term[2] if len(term) > 2 else None
    rows, columns, column = where
    for start in tl.range(0, RANK, 16, num_stages=1):
        ranks = start + tl.arange(0, 16)
        x = tl.load(left + offsets(rows, ranks, RANK, 1), rows[:, None] < M, 0.0)
        y = tl.load(right + offsets(ranks, columns, 1, RANK), columns[None, :] < N, 0.0)
        total += apply_mask(tl.dot(x, y), mask, rows, column, M, N)
    return total


@triton.jit
def store_result(
    total: tl.tensor,
    out: tl.tensor,
    linear: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    where: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """Add the bias to a scaled tile, activate it, add the residual and store it, without TMA."""
    batch, rows, columns = where
    places, present = offsets(batch.to(tl.int64) * M + rows, columns, N, 1), inside(rows, columns, M, N)
    result = add_bias(total, bias, columns, N).to(out.dtype.element_ty)
    if linear is not None:
        tl.store(linear + places, result, present)
    if ACTIVATION is not None:
        result = activate(result.to(tl.float32), ACTIVATION, result.dtype == tl.float32)
    if residual is not None:
        result = result.to(tl.float32) + tl.load(residual + places, present).to(tl.float32)
    tl.store(out + places, result, present)
