"""Device functions for FP4: its rounding, the noise for it, and the Hadamard transform.

Each works on [lines, blocks, elements]. `rules.py` has the same rules in PyTorch. These casts are bound by their count
of instructions, so they name a few that Triton never picks. Every device from sm_80 on has them.
`tests/interpreter.py` has each in NumPy.
"""

import triton
import triton.language as tl

from gpuopt.quant import formats
from gpuopt.quant.cast.rounding import widen_scaled
from gpuopt.runtime.tiles import span

_SIGNS = tl.constexpr(formats.HADAMARD_SIGNS)
_ROUNDS = tl.constexpr(formats.PHILOX_ROUNDS)


@triton.jit
def pairs(blocks: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(blocks, (blocks.shape[0], blocks.shape[1], blocks.shape[2] // 2, 2)))


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.bfloat16:  # as a shift, this takes one instruction for either half of a register
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def _on_words(PTX: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], tl.int32, is_pure=True, pack=1)


@triton.jit
def scale_to_halves(blocks: tl.tensor, multiplier: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """Half of each element times `multiplier`, in float32. Its power of two goes first, which rounds nothing."""
    bits = multiplier.to(tl.int32, bitcast=True)[:, :, None]
    zero = multiplier[:, :, None] * 0.0  # or NaN
    power = (bits & 0x7F800000).to(tl.float32, bitcast=True) * 0.5 + zero
    if blocks.dtype == tl.bfloat16:
        halves = widen_scaled(blocks, power, zero)
    else:
        halves = widen(blocks) * power
    if ENCODING.format.has_tensor_scale:
        halves *= ((bits & 0x007FFFFF) | 0x3F800000).to(tl.float32, bitcast=True)
    return halves


@triton.jit
def _size(x: tl.tensor) -> tl.tensor:
    """|x|, which costs the next instruction nothing. After inline PTX, `tl.abs` becomes a mask of its own."""
    return tl.inline_asm_elementwise("abs.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _line(halves: tl.tensor, SLOPE: tl.constexpr, OFFSET: tl.constexpr) -> tl.tensor:
    """The nearest integer to |halves| * SLOPE + OFFSET: the bits of a subnormal float32 count its steps."""
    slope, offset = tl.cast(SLOPE, tl.float32, bitcast=True), tl.cast(OFFSET, tl.float32, bitcast=True)
    return (_size(halves) * slope + offset).to(tl.int32, bitcast=True)


@triton.jit
def round_to_nearest(halves: tl.tensor) -> tl.tensor:
    """The code of each magnitude, with ties to even: the least of three straight lines, one for each step size."""
    PTX: tl.constexpr = "{.reg .s32 t; min.s32 t, $1, $2; min.s32 $0, t, $3;}"  # side by side, ptxas fuses them
    return _on_words(PTX, _line(halves, 4, 0), _line(halves, 2, 2), _line(halves, 1, 4))


@triton.jit
def round_by_noise(halves: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Scaled so that E2M1's subnormals are float32's, a magnitude is its code and then 22 bits of a step.

    One instruction weighs two bytes of `noise` and adds them. Each leads for one element and trails for its neighbour.
    """
    bits = (_size(halves) * 2.0**-125).to(tl.int32, bitcast=True)
    place = tl.arange(0, halves.shape[2])[None, None, :]
    weights = tl.where(place % 2 == 0, 0x40000040, 0x00404000)
    low = _on_words("dp2a.lo.u32.u32 $0, $1, $2, $3;", weights, noise, bits)
    high = _on_words("dp2a.hi.u32.u32 $0, $1, $2, $3;", weights, noise, bits)
    return (tl.where(place % 4 < 2, low, high).to(tl.uint32) >> 22).to(tl.int32)


@triton.jit
def _nibbles(x: tl.tensor) -> tl.tensor:
    """Each 8 integers as one word, clamped to the range from -8 to 7."""
    PTX: tl.constexpr = "cvt.pack.sat.s4.s32.b32 $0, $1, $2, $3;"
    even, odd = pairs(x)
    x04, x26 = pairs(even)
    x15, x37 = pairs(odd)
    x0, x4 = pairs(x04)
    x1, x5 = pairs(x15)
    x2, x6 = pairs(x26)
    x3, x7 = pairs(x37)
    return _on_words(PTX, x1, x0, _on_words(PTX, x3, x2, _on_words(PTX, x5, x4, _on_words(PTX, x7, x6, 0))))


@triton.jit
def pack(codes: tl.tensor, halves: tl.tensor) -> tl.tensor:
    """Two codes to a byte, capped at 7. The signs come from `halves`, whose bits are negative where it is."""
    word = _nibbles(codes) | (_nibbles(halves.to(tl.int32, bitcast=True)) & ~0x77777777)
    return tl.interleave(tl.interleave(word, word >> 16), tl.interleave(word >> 8, word >> 24)).to(tl.uint8)


@triton.jit
def philox(counter: tl.tuple, seed: tl.tensor) -> tl.tuple:
    """Four random words for four of a counter. It is spelled out because `tl.philox` computes each product twice."""
    a, b, c, d = counter
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(_ROUNDS):
        first, second = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, c = (second >> 32).to(tl.uint32) ^ b ^ low, (first >> 32).to(tl.uint32) ^ d ^ high
        b, d = second.to(tl.uint32), first.to(tl.uint32)
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return a, b, c, d


@triton.jit
def draw_noise(seed: tl.tensor, i: tl.tensor, j: tl.tensor, like: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """For each element of tile (i, j), the random word that it shares with three neighbours.

    `rules.draw_noise` describes the layout.
    """
    LINES: tl.constexpr = like.shape[0]
    GROUPS: tl.constexpr = like.shape[1] * like.shape[2] // 32
    zero = tl.zeros((LINES, GROUPS, 1), tl.uint32)
    line, group = span(i, LINES).to(tl.uint32)[:, None, None], span(j, GROUPS).to(tl.uint32)[None, :, None]
    a, b, c, d = philox((zero + group, zero + line, zero + (1 if TRANSPOSED else 0), zero), seed)
    place = tl.arange(0, 32)[None, None, :]
    word = tl.where(place % 16 < 8, tl.where(place % 8 < 4, a, b), tl.where(place % 8 < 4, c, d))
    return tl.reshape(tl.where(place < 16, word, word ^ a ^ b ^ c ^ d).to(tl.int32), like.shape)


@triton.constexpr_function
def _stages(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def butterflies(blocks: tl.tensor) -> tl.tensor:
    """The random Hadamard transform of each float32 block, times the square root of its size."""
    SIZE: tl.constexpr = blocks.shape[2]
    blocks *= (1 - 2 * ((tl.full((SIZE,), _SIGNS, tl.int32) >> tl.arange(0, SIZE)) & 1)).to(tl.float32)[None, None, :]
    for _ in tl.static_range(_stages(SIZE)):
        even, odd = pairs(blocks)
        blocks = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 1, 3, 2)), blocks.shape)
    return blocks


@triton.jit
def rotate(blocks: tl.tensor) -> tl.tensor:
    """The random Hadamard transform of each block: bfloat16 for bfloat16, and otherwise float32."""
    SIZE: tl.constexpr = blocks.shape[2]
    values = butterflies(widen(blocks)) * SIZE**-0.5
    if blocks.dtype == tl.bfloat16:  # Triton would round one at a time, with a slower instruction
        PTX: tl.constexpr = "{.reg .b32 t; cvt.rn.bf16x2.f32 t, $3, $2; mov.b32 {$0, $1}, t;}"
        even, odd = pairs(values)
        even, odd = tl.inline_asm_elementwise(PTX, "=h,=h,f,f", [even, odd], (tl.int16, tl.int16), is_pure=True, pack=1)
        values = tl.interleave(even, odd).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def finite_amax(blocks: tl.tensor) -> tl.tensor:
    """The amax, leaving out infinity and NaN: with the sign shifted out, one more binade wraps those."""
    amax = tl.max(blocks.to(tl.uint32, bitcast=True) * 2 + 0x01000000)
    return ((tl.maximum(amax, 0x01000000) - 0x01000000) >> 1).to(tl.float32, bitcast=True)
