"""Device functions that only FP4 needs: its rounding, the noise for it, and the Hadamard transform.

Each works on float32 [lines, blocks, elements]. `rules.py` has the same rules in PyTorch.
"""

import triton
import triton.language as tl

from gpuopt.quant import formats
from gpuopt.quant.cast.rounding import magnitude
from gpuopt.runtime.tiles import span

_SIGNS = tl.constexpr(formats.HADAMARD_SIGNS)
_ROUNDS = tl.constexpr(formats.PHILOX_ROUNDS)


@triton.jit
def pairs(blocks: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(blocks, (blocks.shape[0], blocks.shape[1], blocks.shape[2] // 2, 2)))


@triton.jit
def _halves(x: tl.tensor, factor: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """Twice x times factor, plus OFFSET, to the nearest integer: the low bits of a float whose last bit weighs 1/2."""
    return (x * factor + (2.0**22 + OFFSET / 2)).to(tl.int32, bitcast=True)


@triton.jit
def round_to_nearest(blocks: tl.tensor, multiplier: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """The code of each magnitude times `multiplier`, with ties to even, in the low byte.

    A code is the least of three straight lines in the value, one for each step size, and 7.
    """
    size, factor = tl.abs(blocks), multiplier[:, :, None]
    if ENCODING.format.has_tensor_scale:  # this product is not exact, and the format rounds it to float32 first
        size, factor = tl.abs(blocks * factor), 1.0
    codes = tl.minimum(
        tl.minimum(_halves(size, factor, 0), _halves(size, factor * 0.5, 2)), _halves(size, factor * 0.25, 4)
    )
    if ENCODING.scale_rounding != "up":
        codes = tl.minimum(codes, 0x4A800007)
    return codes


@triton.jit
def round_by_noise(blocks: tl.tensor, multiplier: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """Scaled so that E2M1's subnormals are float32's, a value's top bits are its code and the rest a part of a step."""
    size = tl.minimum(tl.abs(blocks * multiplier[:, :, None]), 6.0)
    return ((size * 2.0**-126).to(tl.int32, bitcast=True) + noise) >> 22


@triton.jit
def pack(codes: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """Two codes to a byte, with the signs of `blocks`. Under a NaN scale, a byte means nothing."""
    low, high = pairs(codes.to(tl.uint32))
    low_bits, high_bits = pairs(blocks.to(tl.uint32, bitcast=True))
    return ((((((high_bits >> 28) & 8) | high) << 1) | (low_bits >> 31)) * 8 + low).to(tl.uint8)


@triton.jit
def draw_noise(seed: tl.tensor, i: tl.tensor, j: tl.tensor, like: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """22 random bits for each element of tile (i, j). Philox serves 8 adjacent ones, counting by their place.

    Two elements share a word. Each sees uniform bits, and the top ten of either are not the other's top ten.
    """
    LINES: tl.constexpr = like.shape[0]
    GROUPS: tl.constexpr = like.shape[1] * like.shape[2] // 8
    zero = tl.zeros((LINES, GROUPS, 1), tl.uint32)
    line, group = span(i, LINES).to(tl.uint32)[:, None, None], span(j, GROUPS).to(tl.uint32)[None, :, None]
    a, b, c, d = tl.philox(tl.load(seed), zero + group, zero + line, zero + (1 if TRANSPOSED else 0), zero, _ROUNDS)
    place = tl.arange(0, 8)[None, None, :]
    word = tl.where(place < 4, tl.where(place < 2, a, b), tl.where(place < 6, c, d))
    return tl.reshape(tl.where(place % 2 == 0, word & 0x3FFFFF, word >> 10).to(tl.int32), like.shape)


@triton.constexpr_function
def _stages(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def rotate(blocks: tl.tensor, SOURCE: tl.constexpr) -> tl.tensor:
    """The random Hadamard transform of each block, rounded to bfloat16 if that is the SOURCE dtype."""
    SIZE: tl.constexpr = blocks.shape[2]
    blocks *= (1 - 2 * ((tl.full((SIZE,), _SIGNS, tl.int32) >> tl.arange(0, SIZE)) & 1)).to(tl.float32)[None, None, :]
    for _ in tl.static_range(_stages(SIZE)):
        even, odd = pairs(blocks)
        blocks = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 1, 3, 2)), blocks.shape)
    blocks *= SIZE**-0.5
    return blocks.to(tl.bfloat16).to(tl.float32) if SOURCE == tl.bfloat16 else blocks


@triton.jit
def largest_finite(blocks: tl.tensor) -> tl.tensor:
    """The bits of the largest magnitude, leaving out infinity and NaN: one more binade makes those negative."""
    return tl.maximum(tl.max(magnitude(blocks) + 0x00800000), 0x00800000) - 0x00800000
