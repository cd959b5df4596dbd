"""The rounding rules as device functions. `rules.py` has the same rules in PyTorch.

They work on bit patterns: `tl.max` drops NaN, and Triton's exp2 and division are approximate.
"""

import triton
import triton.language as tl

from gpuopt.quant import formats

NV_RANGE = tl.constexpr(formats.NV_RANGE)
_FLOAT32_MAX = tl.constexpr(formats.FLOAT32_MAX)


@triton.jit
def abs_bits(x: tl.tensor) -> tl.tensor:
    """|x| as integers that order like the floats, with infinity and NaN above them all."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The amax along an axis, or NaN. A float maximum takes |x| for free."""
    return tl.reduce(tl.abs(x), AXIS, larger)


@triton.jit
def scale_byte(amax: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """The E8M0 scale for a block whose amax is given: 255, which is NaN, unless that is finite."""
    if ENCODING.scale_rounding == "up":
        ratio = amax.to(tl.float32, bitcast=True) * (1.0 / ENCODING.format.element.max_value)
        bits = ratio.to(tl.uint32, bitcast=True)
        rounded = (tl.minimum(bits + 0x007FFFFF, 0x7FFFFFFF) >> 23).to(tl.int32)
        byte = tl.where(bits > 0x00400000, rounded, 0)  # the smallest scale, 2^-127, is a float32 subnormal
    else:
        byte = tl.where(amax < 0x7F800000, tl.maximum((amax >> 23) - ENCODING.format.element.max_exponent, 0), 255)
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


@triton.jit
def widen_scaled(values: tl.tensor, power: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """bfloat16 values times a float32 power of two, which as two bfloat16 is itself and a zero: one instruction.

    Adding -0 keeps the sign of a zero. `zero` is not a constant, or ptxas would build that anew for each element.
    """
    PTX: tl.constexpr = "{.reg .b32 t; mov.b32 t, {$1, $1}; fma.rn.bf16x2 t, t, $2, $3; mov.b32 $0, t;}"
    minus_zero = zero.to(tl.int32, bitcast=True) | ~0x7FFFFFFF
    operands = [values.to(tl.int16, bitcast=True), power.to(tl.int32, bitcast=True), minus_zero]
    return tl.inline_asm_elementwise(PTX, "=f,h,r,r", operands, tl.float32, is_pure=True, pack=1)


@triton.constexpr_function
def e4m3() -> formats.Element:
    """A function, because the interpreter cannot read the attributes of a global constant."""
    return formats.E4M3


@triton.constexpr_function
def native_type(element: tl.constexpr) -> tl.dtype:
    return {"e4m3": tl.float8e4nv, "e5m2": tl.float8e5}[element.name]


@triton.constexpr_function
def _packing(element: tl.constexpr) -> str:
    convert = f"cvt.rn.satfinite.{element.name}x2.f32"
    return f"{{ .reg .b16 low, high; {convert} low, $3, $1; {convert} high, $4, $2; mov.b32 $0, {{low, high}}; }}"


@triton.jit
def encode(x: tl.tensor, ELEMENT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """Clamp, round to nearest with ties to even, and return the FP8 codes. NaN becomes 0x7F."""
    if NATIVE:
        codes = x.to(native_type(ELEMENT)).to(tl.uint8, bitcast=True)
    else:
        size = abs_bits(x)
        clamped = tl.minimum(size.to(tl.float32, bitcast=True), ELEMENT.max_value)
        binade = tl.maximum(clamped.to(tl.int32, bitcast=True) >> 23, 127 + ELEMENT.min_exponent)
        # Adding a float whose last bit weighs one step of this binade rounds, and leaves the count of steps.
        pivot = (binade + (23 - ELEMENT.mantissa_bits)) << 23
        steps = (clamped + pivot.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - pivot
        unsigned = ((binade - (127 + ELEMENT.min_exponent)) << ELEMENT.mantissa_bits) + steps
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = tl.where(size > 0x7F800000, 0x7F, unsigned | sign).to(tl.uint8)
    return codes


@triton.jit
def encode_words(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The native codes of lines, four to an int32. For columns, `encode` would pair neighbours in a row."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 4, 2, 2)))
    PTX: tl.constexpr = _packing(ELEMENT)
    return tl.inline_asm_elementwise(PTX, "=r,f,f,f,f", tl.split(even) + tl.split(odd), tl.int32, is_pure=True, pack=1)


@triton.jit
def decode(codes: tl.tensor, ELEMENT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The values of the codes in the low bits, in float32. A NaN code may come out finite: its scale is NaN too."""
    BITS: tl.constexpr = 8 // ELEMENT.per_byte
    if NATIVE and BITS == 8:
        values = codes.to(native_type(ELEMENT), bitcast=True).to(tl.float32)
    else:
        wide = codes.to(tl.int32)
        SIGN: tl.constexpr = 1 << (BITS - 1)
        bits = ((wide & SIGN) << (32 - BITS)) | ((wide & (SIGN - 1)) << (23 - ELEMENT.mantissa_bits))
        values = bits.to(tl.float32, bitcast=True) * 2.0 ** (126 + ELEMENT.min_exponent)
    return values


@triton.jit
def _or_nan(values: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.where(valid, values.to(tl.int32, bitcast=True), 0x7FFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _capped_ratio(NUMERATOR: tl.constexpr, denominator: tl.tensor) -> tl.tensor:
    """The quotient, or the largest float32. Zeros are common, and would take the division's slow path."""
    ratio = tl.div_rn(NUMERATOR, tl.where(denominator == 0, 1.0, denominator))
    return tl.where(denominator == 0, _FLOAT32_MAX, tl.minimum(ratio, _FLOAT32_MAX))


@triton.jit
def block_scale(amax: tl.tensor, tensor_amax: tl.tensor, ENCODING: tl.constexpr, NATIVE: tl.constexpr) -> tl.tuple:
    """Each block's scale as it is stored, and what the block is multiplied by. Both are NaN unless it is finite.

    `amax` is the `abs_bits` of [lines, blocks]. `tensor_amax` is read only for a format with a tensor scale.
    """
    SHARED: tl.constexpr = ENCODING.format.lines
    if SHARED > 1:
        squares = tl.reshape(amax, (amax.shape[0] // SHARED, SHARED, amax.shape[1]))
        amax = tl.reshape(tl.broadcast_to(tl.max(squares, 1, keep_dims=True), squares.shape), amax.shape)
    size, finite = amax.to(tl.float32, bitcast=True), amax < 0x7F800000

    if ENCODING.format.scale.name == "e8m0":
        stored = scale_byte(amax, ENCODING)
        multiplier = scale_inverse(stored)
    elif ENCODING.format.scale.name == "e4m3":
        gain = _capped_ratio(NV_RANGE, tl.load(tensor_amax))
        stored = encode(_or_nan(size * (gain * (1.0 / ENCODING.format.element.max_value)), finite), e4m3(), NATIVE)
        codes = tl.arange(0, 128).to(tl.uint8)  # division is slow, and a tile has more blocks than there are scales
        table = _or_nan(_capped_ratio(1.0, decode(codes, e4m3(), NATIVE) * tl.div_rn(1.0, gain)), codes != 0x7F)
        multiplier = tl.reshape(tl.gather(table, tl.ravel(stored.to(tl.int32)), 0), stored.shape)
    else:
        LARGEST: tl.constexpr = ENCODING.format.element.max_value
        multiplier = tl.minimum(tl.div_rn(LARGEST, tl.where(amax == 0, LARGEST, size)), _FLOAT32_MAX)
        if ENCODING.scale_rounding == "up":
            byte = tl.where(finite, 254 - (multiplier.to(tl.int32, bitcast=True) >> 23), 255)
            stored, multiplier = scale_value(byte), scale_inverse(byte)
        else:
            multiplier = _or_nan(multiplier, finite)
            stored = tl.div_rn(1.0, multiplier)
    return stored, multiplier


@triton.jit
def scale_factor(stored: tl.tensor, ENCODING: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """The float32 values of stored block scales."""
    if ENCODING.format.scale.name == "e8m0":
        stored = scale_value(stored.to(tl.int32))
    elif ENCODING.format.scale.name == "e4m3":
        stored = _or_nan(decode(stored, e4m3(), NATIVE), stored != 0x7F)
    return stored
