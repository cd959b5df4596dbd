"""A decoder for each frozen format, as device functions. `reference.py` has the same in PyTorch.

A thread takes a span of SPAN adjacent weights. Decoders work on pairs, two bfloat16 in a 32-bit word, which halves
their instructions, and every value that they give is exact. Tensors are [spans, what a span holds].
"""

import triton
import triton.language as tl

from gpuopt.runtime.compat import triton_release

_NEEDS_ANCHOR = tl.constexpr(triton_release() >= (3, 8))
_BOTH = tl.constexpr(0x00010001)  # times 16 bits, makes a pair of them


@triton.jit
def _pair(BITS: tl.constexpr) -> tl.tensor:
    return tl.cast(BITS * _BOTH, tl.uint32)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    PTX: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], tl.uint32, is_pure=True, pack=1)


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _fma(a, b, _pair(0x8000))


@triton.jit
def pick(a: tl.tensor, b: tl.tensor, which: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of a and b, one for each nibble of which. Adding 8 gives eight copies of its top bit."""
    arguments = [a, b, tl.cast(which, tl.uint32)]
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", arguments, tl.uint32, is_pure=True, pack=1)


@triton.jit
def _in_turn(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@triton.jit
def _e4m3(words: tl.tensor) -> tl.tensor:
    """The values times 2^-120, which is what a code's bits under its sign read as, subnormals included."""
    extended = tl.interleave(pick(words, words, 0x9180), pick(words, words, 0xB3A2))
    return (extended << 4) & _pair(0x87F0)


@triton.jit
def _e2m1(words: tl.tensor) -> tl.tensor:
    """Likewise times 2^-126. One product copies each code to the place of the sign and to that of the other bits."""
    low, high = words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F
    codes = _in_turn(pick(low, high, 0x8480), pick(low, high, 0x8581), pick(low, high, 0x8682), pick(low, high, 0x8783))
    return (codes * 0x1040) & _pair(0x81C0)


@triton.jit
def _ternary(words: tl.tensor) -> tl.tensor:
    bytes = tl.interleave(words, words << 8)
    return _in_turn(bytes, bytes << 2, bytes << 4, bytes << 6) & _pair(0xC000)


@triton.jit
def _look_up(table: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The word for each of the four bytes of `rows`. A load for each keeps every word in the thread that wants it."""
    table = table.to(tl.pointer_type(tl.uint32))
    a, b = tl.load(table + (rows & 255)), tl.load(table + pick(rows, rows & 0, 0x4441))
    c, d = tl.load(table + pick(rows, rows & 0, 0x4442)), tl.load(table + (rows >> 24))
    return _in_turn(a, b, c, d)


@triton.jit
def _nibbles(words: tl.tensor, offset: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """offset + nibble * 2^EXPONENT. The low byte of a bfloat16 counts in steps of 2^-133."""
    low, high = _pair((260 + EXPONENT) << 7), _pair((256 + EXPONENT) << 7)
    upper = words >> 8
    a, b = _fma(words & _pair(0x0F), low, offset), _fma(words & _pair(0xF0), high, offset)
    c, d = _fma(upper & _pair(0x0F), low, offset), _fma(upper & _pair(0xF0), high, offset)
    return _in_turn(a, b, c, d)


@triton.jit
def _e8p(words: tl.tensor, table: tl.tensor) -> tl.tensor:
    rows, signs = tl.split(tl.reshape(words, (words.shape[0], 1, 2)))
    parity = signs << 4  # the eighth sign makes the count of them even
    parity ^= parity << 16
    parity ^= parity << 8
    parity ^= parity << 4
    negative = (signs & 0x0FFFFFFF) | (parity & 0xF0000000)
    flips = (_in_turn(negative, negative >> 1, negative >> 2, negative >> 3) & 0x11111111) * 7  # 7 - n mirrors 3.5 + m
    lowered = _in_turn(signs >> 28, signs >> 29, signs >> 30, signs >> 31) & 1
    offset = _pair(0xBD50) + lowered * _pair(0x20)  # -3.25 / 64 or -3.75 / 64
    return _nibbles(_look_up(table, rows) ^ flips, offset, -6)


@triton.jit
def _scaled(pairs: tl.tensor, SHORT: tl.constexpr, stored: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """Apply the block scales to pairs that are 2^SHORT too small."""
    if PACKING.scale == "e8m0":
        pairs = _times(pairs, _pair((127 + SHORT) << 7))
        scales = tl.maximum(stored.to(tl.uint32) << 7, 0x40) * _BOTH  # 2^-127 is subnormal
    else:  # these have room for all but 2^8 of it, which is left to the gain
        both, half = stored.to(tl.uint32), _pair((127 + (120 + SHORT - 8) // 2) << 7)
        scales = _times(_times(pick(both, both, 0x2120) << 4, half), half)
        scales = tl.interleave(pick(scales, scales, 0x1010), pick(scales, scales, 0x3232))
    for _ in tl.static_range(5):
        if scales.shape[1] < pairs.shape[1]:
            scales = tl.interleave(scales, scales)
    return _times(pairs, scales)


@triton.jit
def _read(
    part: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    pitch: tl.tensor,
    COUNT: tl.constexpr,
    TYPE: tl.constexpr,
    ALONE: tl.constexpr = False,
) -> tl.tensor:
    """COUNT adjacent items for each thread. Codes are read once, so they go past the caches' other contents."""
    places = (rows.to(tl.int64) * pitch + first)[:, None]
    part = part.to(tl.pointer_type(TYPE))
    if ALONE and _NEEDS_ANCHOR:
        # Triton lays values out as the load that they came from, and inline PTX is none. So one that never happens
        # seems to feed it. Without that, or a load of scales, every step of decoding goes through shared memory.
        never = tl.load(part + tl.max_contiguous(places + tl.arange(0, 1), (1, 1)), pitch < 0, 0)
        places = tl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l,r", [places, never], tl.int64, True, 1)
    if COUNT == 4:
        FOUR: tl.constexpr = "ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {$0, $1, $2, $3}, [$4];"
        a, b, c, d = tl.inline_asm_elementwise(
            FOUR, "=r,=r,=r,=r,l", [part + places], (tl.uint32, tl.uint32, tl.uint32, tl.uint32), True, 1
        )
        items = _in_turn(a, b, c, d)
    elif COUNT == 2:
        TWO: tl.constexpr = "ld.global.nc.L1::no_allocate.L2::128B.v2.b32 {$0, $1}, [$2];"
        a, b = tl.inline_asm_elementwise(TWO, "=r,=r,l", [part + places], (tl.uint32, tl.uint32), True, 1)
        items = tl.interleave(a, b)
    else:  # the hint keeps a neighbour's item from joining this one in a wider load
        items = tl.load(part + tl.max_contiguous(places + tl.arange(0, 1), (1, 1)))
    return items


@triton.jit
def fetch(
    parts: tl.tuple, rows: tl.tensor, spans: tl.tensor, across: tl.tensor, PACKING: tl.constexpr, SPAN: tl.constexpr
) -> tl.tuple:
    """What `decode` needs for these spans, of the `across` in a row: their codes, and any scales or second codes."""
    WORDS: tl.constexpr = SPAN * PACKING.bits // 32
    words = _read(parts[0], rows, spans * WORDS, across * WORDS, WORDS, tl.uint32, PACKING.element == "ternary")
    others = words
    if PACKING.block > 0:
        BLOCK: tl.constexpr = max(PACKING.block, SPAN)  # NVFP4's two scales are read as one number
        TYPE: tl.constexpr = tl.uint16 if PACKING.block < SPAN else tl.uint8
        others = _read(parts[1], rows // PACKING.lines, spans * SPAN // BLOCK, tl.cdiv(across * SPAN, BLOCK), 1, TYPE)
    elif PACKING.residual_bits > 0:
        MORE: tl.constexpr = PACKING.residual_bits
        others = _read(parts[2], rows, spans * MORE, across * MORE, MORE, tl.uint32)
    return words, others


@triton.jit
def decode(fetched: tl.tuple, table: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """The spans' weights in bfloat16, short of the factor and the packing's gain. A span of E8P is 32 weights."""
    words, others = fetched
    if PACKING.element == "e4m3":
        pairs = _scaled(_e4m3(words), 120, others, PACKING)
    elif PACKING.element == "e2m1":
        pairs = _scaled(_e2m1(words), 126, others, PACKING)
    elif PACKING.element == "ternary":
        pairs = _ternary(words)
    else:
        pairs = _e8p(words, table)
        if PACKING.residual_bits == 1:
            second = _nibbles(_look_up(table + 1024, others), _pair(0xBD00), -7)  # -2 / 64
        elif PACKING.residual_bits == 2:
            second = _e8p(others, table)
        if PACKING.residual_bits > 0:
            pairs = _fma(second, _pair(PACKING.residual_weight), pairs)
    return tl.interleave(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
