"""A step of K of each scaled matmul, for the plain kernel in `ops/matmul`.

That serves every device, Triton release and shape that the Hopper kernel does not. A step takes a tile of codes of a
and one of b, the totals, the two operands' block scales, the tile's rows, columns and step, and M, N and K in bytes.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from gpuopt.ops.matmul.epilogue import apply_factors, load_term
from gpuopt.quant.cast.layout import scale_pitch, scale_places
from gpuopt.quant.cast.rounding import decode, e4m3
from gpuopt.quant.operand import Encoding
from gpuopt.runtime.tiles import inside, span


@dataclass(frozen=True)
class Operands:
    a: Encoding
    b: Encoding
    imprecise: int | None  # how much of K an FP8 dot may sum in its own accumulator


@triton.jit
def fp8_step(
    x: tl.tensor, y: tl.tensor, total: tl.tensor, scales: tl.tuple, at: tl.tuple, sizes: tl.tuple, OF: tl.constexpr
) -> tl.tensor:
    """FP8, with any float32 scales for blocks, which are whole steps. Without FP8 cores, codes become bfloat16.

    Steps start from zero and are added to float32 totals, because FP8 accumulators drop low bits; both must fit in
    registers, which bounds the tile at 128 x 128.
    """
    A: tl.constexpr = OF.a
    IMPRECISE: tl.constexpr = OF.imprecise
    if x.dtype == tl.uint8:
        x, y = decode(x, e4m3(), False).to(tl.bfloat16), decode(y, e4m3(), False).to(tl.bfloat16)
    partial = tl.dot(x, y, max_num_imprecise_acc=IMPRECISE)
    if scales[0] is not None:
        block, columns = at[2] // (A.block // x.shape[1]), 1.0
        rows = load_term(scales[0] + block * scale_pitch(sizes[0], A), at[0], sizes[0], 0)
        if scales[1] is not None:
            columns = load_term(scales[1] + block * scale_pitch(sizes[1], A), at[1], sizes[1], 1)
        partial = apply_factors(partial, rows, columns)
    return total + partial


@triton.jit
def _load_scales(
    scale: tl.tensor, lines: tl.tensor, blocks: tl.tensor, count: tl.tensor, K: tl.tensor, ENCODING: tl.constexpr
) -> tl.tensor:
    """Swizzled ones, four blocks to a word. `tl.dot_scaled` tells MX from NVFP4 by the dtype of these."""
    along = tl.cdiv(K * ENCODING.format.element.per_byte, 4 * ENCODING.format.block) * 4  # with their padding
    places = scale_places(lines, blocks, count, along, ENCODING)
    stored = tl.load(scale + ENCODING.header + places, inside(lines, blocks, count, along), 0)
    return stored.to(tl.float8e4nv, bitcast=True) if ENCODING.header > 0 else stored


@triton.jit
def block_scaled_step(
    x: tl.tensor, y: tl.tensor, total: tl.tensor, scales: tl.tuple, at: tl.tuple, sizes: tl.tuple, OF: tl.constexpr
) -> tl.tensor:
    """MX and NVFP4 as they are stored, on Blackwell's block-scaled instructions.

    The tile is 128 rows tall: on sm_100, Triton emulates a shorter one in bfloat16 without a word.
    """
    A: tl.constexpr = OF.a
    B: tl.constexpr = OF.b
    A_TYPE: tl.constexpr = tl.constexpr(A.format.element.name)
    B_TYPE: tl.constexpr = tl.constexpr(B.format.element.name)
    blocks = span(at[2], x.shape[1] * A.format.element.per_byte // A.format.block)
    x_scale = _load_scales(scales[0], at[0], blocks, sizes[0], sizes[2], A)
    y_scale = _load_scales(scales[1], at[1], blocks, sizes[1], sizes[2], B)
    return tl.dot_scaled(x, x_scale, A_TYPE, y, y_scale, B_TYPE, total)
