"""Device functions in two grades: PRECISE for a float32 result, and quicker ones whose error a 16-bit result hides."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

LOWEST = tl.constexpr(-3.4028234663852886e38)  # the least finite float32
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def as_stored(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Float32 x rounded to DTYPE, in float32."""
    if DTYPE == tl.bfloat16:  # Triton would round on the slow unit that exp uses, and then shift
        PTX: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        x = tl.inline_asm_elementwise(PTX, "=r,f", [x], tl.int32, is_pure=True, pack=1).to(tl.float32, bitcast=True)
    else:
        x = x.to(DTYPE).to(tl.float32)
    return x


@triton.jit
def exp(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    return libdevice.exp(x) if PRECISE else tl.exp2(x * LOG2_E)


@triton.jit
def sigmoid(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    total = 1.0 + exp(-x, PRECISE)
    if PRECISE:
        result = tl.div_rn(1.0, total)
    else:
        root = tl.rsqrt(total)  # one instruction, where a division is several
        result = root * root
    return result


@triton.jit
def normal_cdf(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    if PRECISE:
        result = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        # A minimax fit to log2 of the tail. Its relative error is 2e-5 until the tail is 2e-3, and its absolute error
        # 4e-8 from there on. It falls without bound, so it needs no clamp.
        a = tl.abs(x)
        slope = (((-4.30114814e-4 * a + 6.78919836e-3) * a - 5.11736063e-2) * a - 0.460481978) * a - 1.15075879
        tail = tl.exp2(slope * a - 1.0)
        result = tl.where(x < 0.0, tail, 1.0 - tail)
    return result
