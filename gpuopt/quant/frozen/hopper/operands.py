"""From codes in shared memory to the tensor cores' first operand in registers, as Gluon device functions.

The operand gives the four threads of a row a run of weights each, in turn: two of 16 bits, or four of 8. x is read from
shared memory in its own order, so each thread must pick out exactly its runs. It packs them into words like the stored
ones, which `decoders.py` decodes. Tensors of such words are [rows, words x 4 threads].
"""

import triton
import triton.language as tl

from gpuopt.quant.cast.rounding import scale_bits, scale_inverse
from gpuopt.quant.frozen.decoders import decode, pick
from gpuopt.runtime.gluon import Shared, gl, jit


@triton.constexpr_function
def _held(rows: int, count: int) -> gl.DistributedLinearLayout:
    """[rows, count, 4 threads], with the rows where the operand has them."""
    registers = [[0, 1 << bit, 0] for bit in range(count.bit_length() - 1)] + [[8, 0, 0]] + [[64, 0, 0]] * (rows > 64)
    lanes = [[0, 0, 1], [0, 0, 2], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0, 0], [32, 0, 0]], [], [rows, count, 4])


@triton.constexpr_function
def _in_turns(rows: int, width: int, turns: int = 4) -> gl.DistributedLinearLayout:
    """[rows, width], of which each of a row's threads has every fourth item. With one turn, each has them all."""
    held = _held(rows, width // turns)
    kinds = held.reg_bases, held.lane_bases, held.warp_bases
    flat = [[[row, turns * item + thread % turns] for row, item, thread in bases] for bases in kinds]
    return gl.DistributedLinearLayout(*flat, [], [rows, width])


@jit
def _load_common(source: Shared) -> gl.tensor:
    """All of a row's items, in each of its threads."""
    return source.load(_in_turns(source.shape[0], source.shape[1], 1)).to(gl.uint32, bitcast=True)


@jit
def _spread(common: gl.tensor) -> gl.tuple:
    """What a row's threads all have, as a tensor of words. And which of the four threads has each."""
    LAYOUT: gl.constexpr = _held(common.shape[0], common.shape[1])
    threads = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    common = gl.convert_layout(common, gl.SliceLayout(2, LAYOUT), assert_trivial=True)
    values, threads = gl.broadcast(common[:, :, None], threads.to(gl.uint32))
    return _as_words(values), _as_words(threads)


@jit
def _as_words(values: gl.tensor) -> gl.tensor:
    flat = values.reshape(values.shape[0], values.numel // values.shape[0])
    return gl.convert_layout(flat, _in_turns(flat.shape[0], flat.shape[1]), assert_trivial=True)


@jit
def _alternate(words: gl.tensor) -> gl.tuple:
    """Each thread's even items, and its odd ones."""
    even, odd = words.reshape(words.shape[0], words.shape[1] // 8, 2, 4).permute(0, 1, 3, 2).split()
    return _as_words(even), _as_words(odd)


@jit
def halves(words: gl.tensor) -> gl.tuple:
    """The first half of K, and the second."""
    first, second = words.reshape(words.shape[0], 2, words.shape[1] // 2).permute(0, 2, 1).split()
    return _as_words(first), _as_words(second)


@jit
def load_words(codes: Shared, RUN_BITS: gl.constexpr) -> gl.tensor:
    """Each thread's runs of codes. Runs of 16 bits and more are the items of `codes`, and shorter ones lie in words."""
    if RUN_BITS >= 16:
        words = codes.load(_in_turns(codes.shape[0], codes.shape[1]))
        if RUN_BITS == 16:
            low, high = _alternate(words.to(gl.uint16, bitcast=True).to(gl.uint32))
            words = pick(low, high, 0x5410)
    else:
        words, threads = _spread(_load_common(codes))
        if RUN_BITS == 8:
            low, high = _alternate(words)
            low, high = _alternate(pick(low, high, _alternate(threads)[0] * 0x11 + 0x40))
            words = pick(low, high, 0x5410)
        else:  # ternary's pairs are not adjacent bits. This makes the thread's two the first and the fifth
            words <<= 2 * threads
    return words.to(gl.uint32, bitcast=True)


@jit
def _cut(scales: gl.tensor, BITS: gl.constexpr) -> gl.tensor:
    """The two fields of each item, which are this many BITS wide."""
    return tl.interleave(scales & ((1 << BITS) - 1), scales >> BITS)


@jit
def _for_words(scales: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """A row's scales, repeated to give one to each of WIDTH words."""
    for _ in gl.static_range(3):
        if 4 * scales.shape[1] < WIDTH:
            scales = tl.interleave(scales, scales)
    return _spread(scales)[0]


@jit
def load_scales(scales: Shared, words: gl.tensor) -> gl.tensor:
    """The scale of each word, or its two."""
    fields = _cut(_load_common(scales), 16)
    if 4 * fields.shape[1] < words.shape[1]:
        fields = _cut(fields, 8)
    return _for_words(fields, words.shape[1])


@jit
def _as_operand(values: gl.tensor, RUNS: gl.constexpr, RESULT: gl.constexpr) -> gl.tensor:
    """Put in order the values of words that hold this many RUNS."""
    RUN: gl.constexpr = 32 // values.dtype.primitive_bitwidth
    runs = values.reshape(values.shape[0], values.shape[1] // (4 * RUNS * RUN), 4, RUNS, RUN).permute(0, 1, 3, 2, 4)
    return gl.convert_layout(runs.reshape(values.shape), gl.DotOperandLayout(0, RESULT, RUN), assert_trivial=True)


@jit
def decoded(
    words: gl.tensor, scales: gl.tensor, PACKING: gl.constexpr, TYPE: gl.constexpr, RESULT: gl.constexpr
) -> gl.tensor:
    """The operand in a 16-bit TYPE, short of the factor and the packing's gain."""
    values = decode((words, scales), None, PACKING)
    if PACKING.element == "ternary":
        for _ in gl.static_range(2):
            values = values.reshape(values.shape[0], values.shape[1] // 4, 2, 2).permute(0, 1, 3, 2).split()[0]
            values = values.reshape(values.shape[0], 2 * values.shape[1])
    values = _as_operand(values, values.shape[1] // words.shape[1] // 2, RESULT)
    return values if TYPE == gl.bfloat16 else values.to(gl.float32).to(TYPE)


@jit
def _e2m1_as_e4m3(words: gl.tensor) -> gl.tuple:
    """The low four codes of each word, and the high four. The sizes are looked up in a table of eight bytes."""
    low, high = gl.cast(0x3C383000, gl.uint32), gl.cast(0x4C484440, gl.uint32)
    sizes, raised = words & 0x77777777, words << 4
    first = pick(low, high, sizes) | (pick(raised, words, 0x5140) & 0x80808080)
    return first, pick(low, high, sizes >> 16) | (pick(raised, words, 0x7362) & 0x80808080)


@jit
def _rescaled(words: gl.tensor, ratios: gl.tensor) -> gl.tensor:
    """E4M3 codes times a float16, rounded to E4M3. The product is exact unless it rounds to zero anyway."""
    PTX: gl.constexpr = """{
        .reg .b16 a, b; .reg .b32 low, high, both;
        mov.b32 {a, b}, $1; mov.b32 both, {$2, $2};
        cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;
        mul.rn.f16x2 low, low, both; mul.rn.f16x2 high, high, both;
        cvt.rn.satfinite.e4m3x2.f16x2 a, low; cvt.rn.satfinite.e4m3x2.f16x2 b, high;
        mov.b32 $0, {a, b};
    }"""
    return gl.inline_asm_elementwise(PTX, "=r,r,h", [words, ratios], gl.uint32, is_pure=True, pack=1)


@jit
def _ratios(scales: gl.tensor, lines: gl.tensor, PACKING: gl.constexpr) -> gl.tuple:
    """Each word's scale over its line's, in float16: for the word's first run, and for any second."""
    inverse = scale_inverse(gl.convert_layout(lines, gl.SliceLayout(1, scales.type.layout), assert_trivial=True))
    if PACKING.scale == "e8m0":
        value = gl.maximum(scales << 23, scale_bits(0)).to(gl.float32, bitcast=True)
        first = (value * inverse[:, None]).to(gl.float16)
        second = first
    else:  # a line whose inverse is beyond float16 has only zeros
        PTX: gl.constexpr = """{
            .reg .b32 pair, both;
            cvt.rn.f16x2.e4m3x2 pair, $2; mov.b32 both, {$3, $3}; mul.rn.f16x2 pair, pair, both; mov.b32 {$0, $1}, pair;
        }"""
        operands = [scales.to(gl.uint16), gl.minimum(inverse, 32768.0).to(gl.float16)[:, None]]
        first, second = gl.inline_asm_elementwise(PTX, "=h,=h,h,h", operands, (gl.float16, gl.float16), True, 1)
    return first, second


@jit
def folded(
    words: gl.tensor, scales: gl.tensor, lines: gl.tensor, PACKING: gl.constexpr, RESULT: gl.constexpr
) -> gl.tensor:
    """The operand in E4M3, with the block scales over the E8M0 scales of the `lines` folded in."""
    first, second = _ratios(scales, lines, PACKING)
    if PACKING.element == "e4m3":
        words = _rescaled(words, first)
    else:
        low, high = _e2m1_as_e4m3(words)
        words = tl.interleave(_rescaled(low, first), _rescaled(high, second))
    PTX: gl.constexpr = "mov.b32 $0, $1;"
    spread = tl.interleave(words, words)
    codes = gl.inline_asm_elementwise(PTX, "=r,r,r,r,r", [tl.interleave(spread, spread)], gl.int8, True, 4)
    return _as_operand(codes.to(gl.float8e4nv, bitcast=True), 8 // PACKING.bits, RESULT)
