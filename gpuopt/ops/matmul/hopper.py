"""The warp-specialized matmul for Hopper, in Gluon, on 16-bit operands in any layout or on int8 ones.

It is persistent. One warp loads operands with TMA, which also pads and clips every edge. Two warpgroups each multiply
64 rows of a tile. A 16-bit result waits in registers, and is activated and stored a piece at a time while the tensor
cores start on the next tile.
"""

from typing import TypeAlias

from gpuopt.ops.activation.formulas import activate
from gpuopt.ops.matmul.epilogue import apply_factors, load_term
from gpuopt.ops.matmul.schedule import corner, extent
from gpuopt.runtime.gluon import (
    Descriptor,
    Shared,
    gl,
    jit,
    tma_load,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from gpuopt.runtime.ring import Ring, await_slot, claim, make_buffers, make_ring, release, slot
from gpuopt.runtime.warpgroup import mma_layout, send, split_columns, store_part

Work: TypeAlias = gl.tuple  # M, N, K, then the schedule's whole, tail, share and units
Outputs: TypeAlias = gl.tuple  # out, linear, bias, partial_sums, a_factor, b_factor

TILE_M = gl.constexpr(128)
HALF_M = gl.constexpr(64)


@jit
def _fetch(source: Descriptor, where: gl.tuple, loaded: Shared, target: Shared, TRANSPOSED: gl.constexpr) -> None:
    batch, row, column = where
    tma_load(source, [batch, column, row] if TRANSPOSED else [batch, row, column], loaded, target)


@jit
def _load(a: Descriptor, b: Descriptor, buffers: gl.tuple, ring: Ring, work: Work, PLAN: gl.constexpr) -> None:
    top, bottom, wide = buffers
    M, N, K, whole, tail, share, units = work
    count = 0
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        tile, start, end = extent(unit, whole, tail, share, K)
        if unit < whole:  # a step for each piece, even if it is past K and all zeros
            end = gl.maximum(end, PLAN.first_steps * PLAN.tile_k)
        batch, i, j = corner(tile, M, N, TILE_M, PLAN.tile_n)
        a_batch, b_batch = batch % a.shape[0], batch % b.shape[0]
        for k in range(start, end, PLAN.tile_k):
            loaded = claim(ring, count, 2 * a.block_type.nbytes + b.block_type.nbytes)
            _fetch(a, (a_batch, i * TILE_M, k), loaded, slot(top, count), PLAN.a_transposed)
            _fetch(a, (a_batch, i * TILE_M + HALF_M, k), loaded, slot(bottom, count), PLAN.a_transposed)
            _fetch(b, (b_batch, k, j * PLAN.tile_n), loaded, slot(wide, count), PLAN.b_transposed)
            count += 1


@jit
def _operand(buffers: Shared, count: gl.tensor, TRANSPOSED: gl.constexpr) -> Shared:
    matrix = slot(buffers, count).reshape([buffers.shape[2], buffers.shape[3]])
    return matrix.permute((1, 0)) if TRANSPOSED else matrix


@jit
def _step(
    buffers: gl.tuple, ring: Ring, count: gl.tensor, product: gl.tensor, FIRST: gl.constexpr, PLAN: gl.constexpr
) -> gl.tensor:
    """Queue a step of K behind the one before, and hand that one's slot back when it is done."""
    await_slot(ring, count)
    a, b = _operand(buffers[0], count, PLAN.a_transposed), _operand(buffers[1], count, PLAN.b_transposed)
    if FIRST:
        product = warpgroup_mma(a, b, product, use_acc=False, is_async=True)
    else:
        product = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(warpgroup_mma(a, b, product, is_async=True),)))
        release(ring, count - 1)
    return product


@jit
def _store(
    pieces: gl.tuple, INDEX: gl.constexpr, where: gl.tuple, staging: Shared, outputs: Outputs, PLAN: gl.constexpr
) -> None:
    ACTIVATION: gl.constexpr = PLAN.activation
    out, linear = outputs[:2]
    values = pieces[INDEX]
    place = (where[0], where[1], where[2] + INDEX * values.shape[1])
    if linear is not None:
        send(values, linear, place, staging, 0)
    if ACTIVATION is not None:
        values = activate(values.to(gl.float32), ACTIVATION, False).to(staging.dtype)
    send(values, out, place, staging, INDEX % 2 if linear is None else 1)


@jit
def _multiply(
    buffers: gl.tuple, ring: Ring, outputs: Outputs, work: Work, FIRST_ROW: gl.constexpr, PLAN: gl.constexpr
) -> None:
    M, N, K, whole, tail, share, units = work
    bias, partial_sums, a_factor, b_factor = outputs[2:]
    staging = buffers[2]
    TILE_N: gl.constexpr = PLAN.tile_n
    TILE_K: gl.constexpr = PLAN.tile_k
    INTEGER: gl.constexpr = buffers[0].dtype == gl.int8
    # Triton has no int8 instruction 256 wide, so such a tile takes two.
    LAYOUT: gl.constexpr = mma_layout(128, 32) if INTEGER else mma_layout(TILE_N)
    PIECES: gl.constexpr = TILE_N // staging.shape[3]
    FIRST_STEPS: gl.constexpr = PLAN.first_steps
    zero = gl.zeros((HALF_M, TILE_N), gl.int32 if INTEGER else gl.float32, LAYOUT)
    rows, columns = gl.arange(0, HALF_M, gl.SliceLayout(1, LAYOUT)), gl.arange(0, TILE_N, gl.SliceLayout(0, LAYOUT))
    pieces, where, count = split_columns(zero.to(staging.dtype), staging.shape[3]), (0, 0, 0), 0
    A_AXIS: gl.constexpr = 0 if PLAN.by_row else None
    factor = load_term(b_factor, columns, N, None)

    for tile in range(gl.program_id(0), whole, gl.num_programs(0)):
        product = zero
        for index in gl.static_range(FIRST_STEPS):
            product = _step(buffers, ring, count, product, index == 0, PLAN)
            count += 1
            if PLAN.deferred and tile != gl.program_id(0):
                _store(pieces, index, where, staging, outputs, PLAN)
        batch, i, j = corner(tile, M, N, TILE_M, TILE_N)
        where = (batch, i * TILE_M + FIRST_ROW, j * TILE_N)
        row_factors = load_term(a_factor, where[1] + rows, M, A_AXIS)  # while the steps run
        for _ in range(FIRST_STEPS * TILE_K, K, TILE_K):
            product = _step(buffers, ring, count, product, False, PLAN)
            count += 1
        if bias is not None:  # loaded while the last step runs
            shift = load_term(bias, where[2] + columns, N, 1)
        total = warpgroup_mma_wait(0, deps=(product,))
        release(ring, count - 1)
        total = apply_factors(total, row_factors, factor)
        if bias is not None:
            total += shift.to(gl.float32)
        pieces = split_columns(total.to(staging.dtype), staging.shape[3])
        if not PLAN.deferred:
            for index in gl.static_range(PIECES):
                _store(pieces, index, where, staging, outputs, PLAN)
    if PLAN.deferred and gl.program_id(0) < whole:
        for index in gl.static_range(PIECES):
            _store(pieces, index, where, staging, outputs, PLAN)

    if partial_sums is not None:
        for unit in range(whole + gl.program_id(0), units, gl.num_programs(0)):
            cut, start, end = extent(unit, whole, tail, share, K)
            cut_rows = corner(cut, M, N, TILE_M, TILE_N)[1] * TILE_M + FIRST_ROW + rows
            row_factors = load_term(a_factor, cut_rows, M, A_AXIS)
            product = _step(buffers, ring, count, zero, True, PLAN)
            count += 1
            for _ in range(start + TILE_K, end, TILE_K):
                product = _step(buffers, ring, count, product, False, PLAN)
                count += 1
            total = warpgroup_mma_wait(0, deps=(product,))
            release(ring, count - 1)
            store_part(apply_factors(total, row_factors, factor), partial_sums, unit - whole, FIRST_ROW, 0, TILE_N)
    tma_store_wait(0)


@jit(do_not_specialize=["M", "K", "whole", "tail", "share", "units"])
def hopper_matmul_kernel(
    a: Descriptor,
    b: Descriptor,
    out: Descriptor,
    linear: Descriptor,
    bias: gl.tensor,
    partial_sums: gl.tensor,
    a_factor: gl.tensor,
    b_factor: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    whole: gl.tensor,
    tail: gl.tensor,
    share: gl.tensor,
    units: gl.tensor,
    STAGES: gl.constexpr,
    PLAN: gl.constexpr,
) -> None:
    """Read a and b; write the whole tiles, and the tail's partial sums. If there is a tail, `whole` is full waves."""
    top, bottom, wide = make_buffers(a, STAGES), make_buffers(a, STAGES), make_buffers(b, STAGES)
    top_out, bottom_out, ring = make_buffers(out, 2), make_buffers(out, 2), make_ring(STAGES)
    work = (M, N, K, whole, tail, share, units)
    gl.warp_specialize(
        [
            (
                _multiply,
                ((top, wide, top_out), ring, (out, linear, bias, partial_sums, a_factor, b_factor), work, 0, PLAN),
            ),
            (
                _multiply,
                (
                    (bottom, wide, bottom_out),
                    ring,
                    (out, linear, bias, partial_sums, a_factor, b_factor),
                    work,
                    HALF_M,
                    PLAN,
                ),
            ),
            (_load, (a, b, (top, bottom, wide), ring, work, PLAN)),
        ],
        [4, 1],
        [232, 40],
    )
