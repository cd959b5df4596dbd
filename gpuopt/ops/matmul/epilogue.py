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
