"""The weight-only matmul, and the kernel that writes out a frozen weight for long inputs and for backward."""

import triton
import triton.language as tl

from gpuopt.quant.frozen.decoders import decode, fetch
from gpuopt.runtime.tiles import inside, offsets, span, tile_at


@triton.jit
def _deal(COUNT: tl.constexpr, WARPS: tl.constexpr) -> tl.tuple:
    """COUNT places for each thread. For each: which of these it is, its line among eight, and its span of a step."""
    place = tl.arange(0, COUNT * 32 * WARPS)
    return place // (32 * WARPS), place % 32 // 4, place // 32 % WARPS * 4 + place % 4


@triton.jit
def _as_operand(held: tl.tensor, WARPS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Spans that `_deal` placed, as [warps, lines, 4 spans], in the order that moves nothing between threads.

    A tensor-core operand gives each of a line's four threads RUN adjacent values in turn. Both operands are reordered
    alike, and a sum does not mind.
    """
    GROUPS: tl.constexpr = held.shape[0] // (32 * WARPS)
    SPAN: tl.constexpr = held.shape[1]
    runs = tl.reshape(held, (GROUPS, WARPS, 8, 4, SPAN // RUN, RUN))
    return tl.reshape(tl.permute(runs, (1, 0, 2, 4, 3, 5)), (WARPS, GROUPS * 8, 4 * SPAN))


@triton.jit
def _read_inputs(
    x: tl.tensor, corner: tl.tuple, sizes: tl.tuple, TOKENS: tl.constexpr, WARPS: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """Each thread's spans of x, 16 bytes at a time, with zeros past the ends."""
    WIDTH: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    PIECES: tl.constexpr = SPAN // WIDTH
    piece, line, first = _deal(TOKENS // 8 * PIECES, WARPS)
    tokens = (corner[0] + piece // PIECES * 8 + line)[:, None]
    columns = ((corner[1] + first) * SPAN + piece % PIECES * WIDTH)[:, None] + tl.arange(0, WIDTH)
    pieces = tl.load(x + tokens.to(tl.int64) * sizes[1] + columns, (tokens < sizes[0]) & (columns < sizes[1]), 0.0)
    pieces = tl.permute(tl.reshape(pieces, (TOKENS // 8, PIECES, 32 * WARPS, WIDTH)), (0, 2, 1, 3))
    return tl.reshape(pieces, (TOKENS * 4 * WARPS, SPAN))


@triton.jit
def _leading(values: tl.tensor) -> tl.tensor:
    """float32 cut to bfloat16, which takes a fraction of the time of rounding."""
    return (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit(do_not_specialize=["M"])
def frozen_matmul_kernel(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    factor: tl.tensor,
    residual: tl.tensor,
    table: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    PACKING: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    WARPS: tl.constexpr,
    SPAN: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Read x [M, K] and a packed weight [N, K]; write x W^T plus the bias.

    With few tokens the time is that of reading the codes, so there must be many reads in flight, yet one launch and a
    fixed order of summing. A program takes only ROWS rows, and its warps divide K between them as a batch of products.
    Codes go from global memory to the tensor cores in the registers of the thread that read them.
    """
    j, i = tile_at(tl.program_id(0), M, TOKENS)
    group, line, first = _deal(ROWS // 8, WARPS)
    # Past the ends a thread reads the last weights again, which meet zeros or are not stored.
    rows = tl.minimum(j * ROWS + group * 8 + line, N - 1)
    across = tl.cdiv(K, 64) * (64 // SPAN)
    RUN: tl.constexpr = 8 if PACKING.block >= SPAN and not AHEAD else 4  # as Triton does, by the narrowest load
    TERMS: tl.constexpr = (x.dtype.element_ty.fp_mantissa_width + 8) // 8

    # Read first, since after the loop nothing would hide the wait.
    tokens, columns = span(i, TOKENS), span(j, ROWS)
    gain = 1.0 if factor is None else tl.load(factor.to(tl.pointer_type(tl.float32)))
    shift = 0.0 if bias is None else tl.load(bias + columns, columns < N)[None, :]

    total = tl.zeros((WARPS, ROWS, TOKENS), tl.float32)
    if AHEAD:
        coming = fetch((codes, scales, residual), rows, tl.minimum(first, across - 1), across, PACKING, SPAN)
    for start in range(0, across, 4 * WARPS):
        spans = start + first
        if AHEAD:
            fetched = coming
            following = tl.minimum(spans + 4 * WARPS, across - 1)
            coming = fetch((codes, scales, residual), rows, following, across, PACKING, SPAN)
        else:
            fetched = fetch((codes, scales, residual), rows, tl.minimum(spans, across - 1), across, PACKING, SPAN)
        rest = _read_inputs(x, (i * TOKENS, start), (M, K), TOKENS, WARPS, SPAN)
        weights = _as_operand(decode(fetched, table, PACKING), WARPS, RUN)
        for term in tl.static_range(TERMS):  # a float16 is exactly the sum of two bfloat16, and a float32 of three
            part = rest if TERMS == 1 else _leading(rest.to(tl.float32))
            inputs = tl.permute(_as_operand(part, WARPS, RUN), (0, 2, 1))
            if TERMS < 3:
                total = tl.dot(weights, inputs, total)
            else:  # tensor cores cut their sums short, which float32 would show. Triton folds a plain sum into them
                total = tl.fma(tl.dot(weights, inputs), 1.0, total)
            if term + 1 < TERMS:
                rest = rest.to(tl.float32) - part.to(tl.float32)

    result = tl.trans(tl.sum(total, 0))
    if factor is not None:
        result *= gain * PACKING.gain
    if bias is not None:
        result += tl.cast(shift, tl.float32)
    tl.store(out + offsets(tokens, columns, N, 1), result, inside(tokens, columns, M, N))


@triton.jit
def unpack_kernel(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    residual: tl.tensor,
    table: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    PACKING: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Read a packed weight [N, K], where K counts the padding; write its values without the factor."""
    i, j = tile_at(tl.program_id(0), K, WIDTH)
    place, across = tl.arange(0, HEIGHT * WIDTH // SPAN), K // SPAN
    lines = tl.minimum(i * HEIGHT + place // (WIDTH // SPAN), N - 1)
    spans = tl.minimum(j * (WIDTH // SPAN) + place % (WIDTH // SPAN), across - 1)
    values = decode(fetch((codes, scales, residual), lines, spans, across, PACKING, SPAN), table, PACKING)
    rows, columns = span(i, HEIGHT), span(j, WIDTH)
    values = tl.reshape(values, (HEIGHT, WIDTH)).to(tl.float32) * PACKING.gain
    tl.store(out + offsets(rows, columns, K, 1), values, inside(rows, columns, N, K))
