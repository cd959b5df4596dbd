"""The matmul in plain Triton, for every device, dtype and layout that the Hopper kernel does not serve.

Strides are row, column, batch.
"""

import triton
import triton.language as tl

from gpuopt.ops.matmul.epilogue import add_low_rank, apply_factors, load_term, store_result
from gpuopt.ops.matmul.schedule import corner, extent, grouped_rows, grouped_tile, grouped_units
from gpuopt.runtime.tiles import inside, offsets, span


@triton.jit
def _fetch(
    source: tl.tensor_descriptor, batch: tl.tensor, row: tl.tensor, column: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    block = source.load([batch, column, row] if TRANSPOSED else [batch, row, column])
    matrix = block.reshape(block.shape[1], block.shape[2])
    return matrix.T if TRANSPOSED else matrix


@triton.jit
def _to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to nearest. The tensor cores would cut the low bits off, which shrinks every product."""
    return tl.where(x == x, ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)


@triton.jit(do_not_specialize=["whole", "tail"])
def tiled_matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    linear: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    partial_sums: tl.tensor,
    a_factor: tl.tensor,
    b_factor: tl.tensor,
    a_blocks: tl.tensor,
    b_blocks: tl.tensor,
    low_rank: tl.tuple,
    table: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.int64,
    whole: tl.int32,
    tail: tl.int32,
    share: tl.int64,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    group_sizes: tl.tuple,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    A_AXIS: tl.constexpr,
    B_AXIS: tl.constexpr = None,
    TRANSPOSED: tl.constexpr = None,
    TF32: tl.constexpr = False,
    ACTIVATION: tl.constexpr = None,
    STEP: tl.constexpr = None,
    OPERANDS: tl.constexpr = None,
    RANK: tl.constexpr = 0,
    ALONG_K: tl.constexpr = False,
) -> None:
    """Read a tile's rows of a and columns of b; write the tile, or its partial sums if the unit is a part of one.

    If TRANSPOSED is given, a and b are TMA descriptors, and it says for each whether its columns are contiguous.
    Quantized OPERANDS bring a STEP in place of the dot, which reads any scales of their blocks.
    With a `table` the product is in groups, and its operands are sliced: a slice is then what the strides call a batch.
    """
    unit = tl.program_id(0)
    if table is None:
        tile, start, end = extent(unit, whole, tail, share, K) if partial_sums is not None else (unit, K * 0, K)
        batch, i, j = corner(tile, M, N, TILE_M, TILE_N)
    else:
        if not ALONG_K:  # noqa: SIM102
            if unit >= grouped_units(table, group_sizes, TILE_N):
                return
        entry, row, column, start, end = grouped_tile(unit, table, group_sizes, TILE_M, TILE_N, ALONG_K)
        group, shift, last = grouped_rows(entry, table, group_sizes, ALONG_K)
        batch, i, j, group = unit * 0, row // TILE_M, column // TILE_N, group.to(tl.int64)
        b_factor += group * group_sizes[5]
        if bias is not None:
            bias += group * N
    rows, columns, steps = span(i, TILE_M), span(j, TILE_N), tl.arange(0, TILE_K)
    if table is not None:
        a += offsets(rows, steps, a_strides[0], 1)
        b += offsets(steps, group * group_sizes[4] + columns, 1, b_strides[1])
    elif TRANSPOSED is None:
        a += batch.to(tl.int64) * a_strides[2] + offsets(rows, start + steps, a_strides[0], a_strides[1])
        b += batch.to(tl.int64) * b_strides[2] + offsets(start + steps, columns, b_strides[0], b_strides[1])

    INTEGER: tl.constexpr = (a.dtype.element_ty if TRANSPOSED is None else a.dtype) == tl.int8
    total = tl.zeros((TILE_M, TILE_N), tl.int32 if INTEGER else tl.float32)
    for step in range(tl.cdiv(end - start, TILE_K).to(tl.int32)):
        k = start + tl.cast(step, tl.int64) * TILE_K
        if table is not None:
            which, within = k // a_strides[0], tl.multiple_of(k % a_strides[0], TILE_K)
            x = tl.load(a + (which * a_strides[2] + within), rows[:, None] < M, 0.0)
            y = tl.load(b + (which * b_strides[2] + within), columns[None, :] < N, 0.0)
        elif TRANSPOSED is None:
            left = tl.minimum(K - k, TILE_K).to(tl.int32)
            x = tl.load(a, inside(rows, steps, M, left), 0.0)
            y = tl.load(b, inside(steps, columns, left, N), 0.0)
            a += tl.cast(a_strides[1], tl.int64) * TILE_K
            b += tl.cast(b_strides[0], tl.int64) * TILE_K
        else:
            x = _fetch(a, batch % a.shape[0], i * TILE_M, k.to(tl.int32), TRANSPOSED[0])
            y = _fetch(b, batch % b.shape[0], k.to(tl.int32), j * TILE_N, TRANSPOSED[1])
        if STEP is not None:
            total = STEP(x, y, total, (a_blocks, b_blocks), (rows, columns, k // TILE_K), (M, N, K), OPERANDS)
        elif TF32:
            total = tl.dot(_to_tf32(x), _to_tf32(y), total, input_precision="tf32")
        else:
            total = tl.dot(x, y, total, input_precision="ieee", out_dtype=total.dtype)

    total = apply_factors(total, load_term(a_factor, rows, M, A_AXIS), load_term(b_factor, columns, N, B_AXIS))
    if low_rank is not None:  # to a tile's first part alone
        total = add_low_rank(total, low_rank, (rows, columns, j * TILE_N), tl.where(start == 0, M, 0), N, RANK)
    if table is not None:
        store_result(total, out, linear, bias, residual, (batch, rows + shift, columns), last, N, ACTIVATION)
    elif partial_sums is None or unit < whole:
        store_result(total, out, linear, bias, residual, (batch, rows, columns), M, N, ACTIVATION)
    elif partial_sums is not None:
        tl.store(partial_sums + offsets(span(unit - whole, TILE_M), tl.arange(0, TILE_N), TILE_N, 1), total)


@triton.jit(do_not_specialize=["M", "whole", "tail", "splits"])
def finish_tail_kernel(
    partial_sums: tl.tensor,
    out: tl.tensor,
    linear: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    whole: tl.int32,
    tail: tl.int32,
    splits: tl.int32,
    ACTIVATION: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Read the partial sums of a few rows of a tile that was cut along K; add them in order, and write the rows.

    A program takes few rows and four parts at a time, so that even a single tile keeps many loads in flight.
    """
    which, strip = tl.program_id(0) // (TILE_M // ROWS), tl.program_id(0) % (TILE_M // ROWS)
    partial_sums += offsets(span(tl.program_id(0), ROWS), tl.arange(0, TILE_N), TILE_N, 1)
    total = tl.zeros((ROWS, TILE_N), tl.float32)
    for first in range(0, splits, 4):
        for offset in tl.static_range(4):
            part = first + offset
            total += tl.load(partial_sums + part * tail.to(tl.int64) * (TILE_M * TILE_N), part < splits, 0.0)
    batch, i, j = corner(whole + which, M, N, TILE_M, TILE_N)
    rows = i.to(tl.int64) * TILE_M + span(strip, ROWS)
    store_result(total, out, linear, bias, residual, (batch, rows, span(j, TILE_N)), M, N, ACTIVATION)
