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
def _pairs(blocks: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(blocks, (blocks.shape[0], blocks.shape[1], blocks.shape[2] // 2, 2)))


@triton.jit
def _rounded(x: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    """x + OFFSET to the nearest integer, in the low bits of a float whose last bit weighs 1."""
    return (x + (2.0**23 + OFFSET)).to(tl.int32, bitcast=True)


@triton.jit
def encode_fp4(blocks: tl.tensor, multiplier: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """The packed codes of the blocks times `multiplier`: to nearest with ties to even, or by `noise`. NaN gives 6."""
    size = tl.abs(blocks * multiplier[:, :, None])
    if noise is None:
        # A code is the least of three lines in the value, one for each step size, and 7.
        codes = tl.minimum(tl.minimum(_rounded(size * 2, 0), _rounded(size, 2)), _rounded(size * 0.5, 4))
        codes = tl.minimum(codes, 0x4B000007)
    else:
        # Scaled so that E2M1's subnormals are float32's, the code is the top bits and the rest is a fraction of a step.
        clamped = tl.minimum(size, 6.0, propagate_nan=tl.PropagateNan.NONE)
        codes = ((clamped * 2.0**-126).to(tl.int32, bitcast=True) + noise) >> 22
    # Signs are shifted in from the right, one instruction each. What `_rounded` left above the codes falls off.
    low, high = _pairs(codes.to(tl.uint32))
    low_bits, high_bits = _pairs(blocks.to(tl.uint32, bitcast=True))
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
        even, odd = _pairs(blocks)
        blocks = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 1, 3, 2)), blocks.shape)
    blocks *= SIZE**-0.5
    return blocks.to(tl.bfloat16).to(tl.float32) if SOURCE == tl.bfloat16 else blocks


@triton.jit
def largest_finite(blocks: tl.tensor) -> tl.tensor:
    """The bits of the largest magnitude, leaving out infinity and NaN: one more binade makes those negative."""
    return tl.max(magnitude(blocks) + 0x00800000) - 0x00800000
