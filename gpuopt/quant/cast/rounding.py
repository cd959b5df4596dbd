"""The rounding rules as device functions. `reference.py` has the same rules in PyTorch.

Everything works on bit patterns: Triton's float maximum drops NaN, and its exp2 and division are approximate.
"""

import triton
import triton.language as tl


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """|x| as integers that order like the floats, with infinity and NaN above them all."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_byte(largest: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """The E8M0 scale for a block whose largest magnitude is given: 255, which is NaN, unless that is finite."""
    if ENCODING.round_up:
        ratio = largest.to(tl.float32, bitcast=True) * (1.0 / ENCODING.format.element.largest)
        bits = ratio.to(tl.uint32, bitcast=True)
        rounded = (tl.minimum(bits + 0x007FFFFF, 0x7FFFFFFF) >> 23).to(tl.int32)
        byte = tl.where(bits > 0x00400000, rounded, 0)  # the smallest scale, 2^-127, is a float32 subnormal
    else:
        byte = tl.where(
            largest < 0x7F800000, tl.maximum((largest >> 23) - ENCODING.format.element.max_exponent, 0), 255
        )
    return byte


@triton.jit
def scale_bits(byte: tl.tensor) -> tl.tensor:
    """2^(byte - 127) as float32 bits, which order like the bytes. Shifting right by 23 gives the byte back."""
    return (byte << 23) | tl.where((byte == 0) | (byte == 255), 0x00400000, 0)


@triton.jit
def scale_value(byte: tl.tensor) -> tl.tensor:
    return scale_bits(byte).to(tl.float32, bitcast=True)


@triton.jit
def scale_inverse(byte: tl.tensor) -> tl.tensor:
    """2^(127 - byte). No finite block has byte 254, whose inverse would be subnormal."""
    inverse = ((254 - byte) << 23).to(tl.float32, bitcast=True)
    return inverse * 0.0 + inverse  # byte 255 has given -inf, which this one instruction turns into NaN


@triton.constexpr_function
def native_type(element: tl.constexpr) -> tl.dtype:
    return {"e4m3": tl.float8e4nv, "e5m2": tl.float8e5}[element.name]


@triton.jit
def encode(x: tl.tensor, ENCODING: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Clamp, round to nearest with ties to even, and return the codes. NaN becomes 0x7F."""
    ELEMENT: tl.constexpr = ENCODING.format.element
    if NATIVE:
        codes = x.to(native_type(ELEMENT)).to(tl.uint8, bitcast=True)
    else:
        size = magnitude(x)
        clamped = tl.minimum(size.to(tl.float32, bitcast=True), ELEMENT.largest)
        binade = tl.maximum(clamped.to(tl.int32, bitcast=True) >> 23, 127 + ELEMENT.min_exponent)
        # Adding a float whose last bit weighs one step of this binade rounds, and leaves the count of steps.
        pivot = (binade + (23 - ELEMENT.mantissa_bits)) << 23
        steps = (clamped + pivot.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - pivot
        unsigned = ((binade - (127 + ELEMENT.min_exponent)) << ELEMENT.mantissa_bits) + steps
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = tl.where(size > 0x7F800000, 0x7F, unsigned | sign).to(tl.uint8)
    return codes


@triton.jit
def decode(codes: tl.tensor, ENCODING: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The codes' values in float32. A NaN code may come out finite: it only occurs under a NaN scale."""
    ELEMENT: tl.constexpr = ENCODING.format.element
    if NATIVE:
        values = codes.to(native_type(ELEMENT), bitcast=True).to(tl.float32)
    else:
        wide = codes.to(tl.int32)
        bits = ((wide & 0x80) << 24) | ((wide & 0x7F) << (23 - ELEMENT.mantissa_bits))
        values = bits.to(tl.float32, bitcast=True) * 2.0 ** (126 + ELEMENT.min_exponent)
    return values
