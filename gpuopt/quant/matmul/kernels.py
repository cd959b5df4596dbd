"""The scaled matmuls in plain Triton, for every device, Triton release and shape that the Hopper kernel does not serve.

Each reads codes a [M, K] and b [N, K] and their scales, and writes a b^T plus the bias. One program makes one tile.
"""

import triton
import triton.language as tl

from gpuopt.quant.cast.layout import scale_pitch
from gpuopt.quant.cast.rounding import decode, e4m3, native_type
from gpuopt.runtime.tiles import inside, locate, offsets, span


@triton.jit
def _place(M: tl.tensor, N: tl.tensor, TILE_M: tl.constexpr, TILE_N: tl.constexpr) -> tl.tuple:
    i, j = locate(tl.program_id(0), tl.cdiv(M, TILE_M), tl.cdiv(N, TILE_N), 8)
    return span(i, TILE_M), span(j, TILE_N)


@triton.jit
def _emit(total: tl.tensor, out: tl.tensor, bias: tl.tensor, where: tl.tuple, M: tl.tensor, N: tl.tensor) -> None:
    rows, columns = where
    if bias is not None:
        total += tl.load(bias + columns, columns < N).to(tl.float32)[None, :]
    tl.store(out + offsets(rows, columns, N, 1), total, inside(rows, columns, M, N))


@triton.jit
def _scales(a_scale: tl.tensor, b_scale: tl.tensor, where: tl.tuple, M: tl.tensor, N: tl.tensor) -> tl.tensor:
    """The two are multiplied first: one alone could overflow a total that the other brings back."""
    rows, columns = where
    return tl.load(a_scale + rows, rows < M)[:, None] * tl.load(b_scale + columns, columns < N)[None, :]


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
    A: tl.constexpr,
    B: tl.constexpr,
    NATIVE: tl.constexpr,
    IMPRECISE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """FP8 with a float32 scale for each line, or for each block of TILE_K. Without FP8 cores, codes become bfloat16.

    Steps start from zero and are added to float32 totals, because FP8 accumulators drop low bits; both must fit in
    registers, which bounds the tile at 128 x 128.
    """
    if NATIVE:
        a = a.to(tl.pointer_type(native_type(A.format.element)))
        b = b.to(tl.pointer_type(native_type(B.format.element)))
    rows, columns = _place(M, N, TILE_M, TILE_N)
    steps = tl.arange(0, TILE_K)
    a_tile, b_tile = a + offsets(rows, steps, K, 1), b + offsets(steps, columns, 1, K)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for k in range(0, K, TILE_K):
        x = tl.load(a_tile, inside(rows, steps, M, K - k), 0.0)
        y = tl.load(b_tile, inside(steps, columns, K - k, N), 0.0)
        if not NATIVE:
            x = decode(x, e4m3(), False).to(tl.bfloat16)
            y = decode(y, e4m3(), False).to(tl.bfloat16)
        partial = tl.dot(x, y, max_num_imprecise_acc=IMPRECISE)
        if not A.folded:
            partial *= _scales(a_scale, b_scale, (rows, columns), M, N)
            a_scale += scale_pitch(M, A)
            b_scale += scale_pitch(N, B)
        total += partial
        a_tile += TILE_K
        b_tile += TILE_K

    if A.folded:
        total *= _scales(a_scale, b_scale, (rows, columns), M, N)
    _emit(total, out, bias, (rows, columns), M, N)


@triton.jit
def _load_scales(
    scale: tl.tensor, lines: tl.tensor, blocks: tl.tensor, count: tl.tensor, K: tl.tensor, ENCODING: tl.constexpr
) -> tl.tensor:
    """`tl.dot_scaled` tells MX from NVFP4 by the dtype of these."""
    present = inside(lines, blocks, count, K // ENCODING.format.block)
    stored = tl.load(scale + ENCODING.header + offsets(lines, blocks, 1, count), present, 0)
    return stored.to(tl.float8e4nv, bitcast=True) if ENCODING.header > 0 else stored


@triton.jit
def block_scaled_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    bias: tl.tensor,
    M: tl.int64,
    N: tl.int64,
    K: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """MX and NVFP4 as they are stored, on Blackwell's block-scaled instructions. K and TILE_K count bytes.

    The tile is 128 rows tall: on sm_100, Triton emulates a shorter one in bfloat16 without a word.
    """
    A_TYPE: tl.constexpr = tl.constexpr(A.format.element.name)
    B_TYPE: tl.constexpr = tl.constexpr(B.format.element.name)
    PACKED: tl.constexpr = A.format.element.per_byte
    BLOCKS: tl.constexpr = TILE_K * PACKED // A.format.block
    rows, columns = _place(M, N, TILE_M, TILE_N)
    steps, length = tl.arange(0, TILE_K), tl.cast(K, tl.int64) * PACKED
    a_tile, b_tile = a + offsets(rows, steps, K, 1), b + offsets(steps, columns, 1, K)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for k in range(0, K, TILE_K):
        x = tl.load(a_tile, inside(rows, steps, M, K - k), 0)
        y = tl.load(b_tile, inside(steps, columns, K - k, N), 0)
        blocks = span(k // TILE_K, BLOCKS)
        x_scale = _load_scales(a_scale, rows, blocks, M, length, A)
        y_scale = _load_scales(b_scale, columns, blocks, N, length, B)
        total = tl.dot_scaled(x, x_scale, A_TYPE, y, y_scale, B_TYPE, total)
        a_tile += TILE_K
        b_tile += TILE_K

    if A.header > 0:
        total *= tl.load(a_scale.to(tl.pointer_type(tl.float32))) * tl.load(b_scale.to(tl.pointer_type(tl.float32)))
    _emit(total, out, bias, (rows, columns), M, N)
