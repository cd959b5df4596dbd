"""The FP8 matmul in plain Triton, for every card, Triton release and shape that the Hopper kernel does not serve."""

import triton
import triton.language as tl

from gpuopt.quant.cast.rounding import native_type
from gpuopt.runtime.tiles import inside, locate, offsets, span


@triton.jit(do_not_specialize=["M"])
def plain_fp8_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    A_ELEMENT: tl.constexpr,
    B_ELEMENT: tl.constexpr,
    IMPRECISE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """Read folded FP8 operands a [M, K] and b [N, K]; write a b^T, times the scales, plus the bias.

    One program makes one tile. FP8 steps start from zero and are added to float32 totals, because FP8 accumulators
    drop low bits; both must fit in registers, which bounds the tile at 128 x 128.
    """
    a = a.to(tl.pointer_type(native_type(A_ELEMENT)))
    b = b.to(tl.pointer_type(native_type(B_ELEMENT)))
    i, j = locate(tl.program_id(0), tl.cdiv(M, TILE_M), tl.cdiv(N, TILE_N), 8)
    rows, columns, steps = span(i, TILE_M), span(j, TILE_N), tl.arange(0, TILE_K)
    a_tile, b_tile = a + offsets(rows, steps, K, 1), b + offsets(steps, columns, 1, K)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for k in range(0, K, TILE_K):
        x = tl.load(a_tile, inside(rows, steps, M, K - k), 0.0)
        y = tl.load(b_tile, inside(steps, columns, K - k, N), 0.0)
        total += tl.dot(x, y, max_num_imprecise_acc=IMPRECISE)
        a_tile += TILE_K
        b_tile += TILE_K

    # The scales are multiplied first: one alone could overflow a total that the other brings back.
    total *= tl.load(a_scale + rows, rows < M)[:, None] * tl.load(b_scale + columns, columns < N)[None, :]
    if bias is not None:
        total += tl.load(bias + columns, columns < N).to(tl.float32)[None, :]
    tl.store(out + offsets(rows, columns, N, 1), total, inside(rows, columns, M, N))
