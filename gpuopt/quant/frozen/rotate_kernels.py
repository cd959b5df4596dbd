"""QuIP#'s randomized Hadamard rotation and its inverse, as two small products on the tensor cores."""

import triton
import triton.language as tl

from gpuopt.runtime.tiles import tile_at


@triton.jit
def _sylvester(ORDER: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """(-1) ** popcount(i & j), for an order up to 256."""
    shared = tl.arange(0, ORDER)[:, None] & tl.arange(0, ORDER)[None, :]
    odd = (0x6996 >> ((shared ^ (shared >> 4)) & 15)) & 1
    return tl.where(odd == 1, -1.0, 1.0).to(TYPE)


@triton.jit
def rotate_kernel(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    signs: tl.tensor,
    mixer: tl.tensor,
    width: tl.tensor,
    A: tl.tensor,
    norm: tl.tensor,
    B: tl.constexpr,
    INVERSE: tl.constexpr,
    STRIP: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Read tokens of `width` and write them rotated, A * B wide; or the inverse, and add any bias. `norm` is A^-1/2.

    A token is an [A, B] matrix, with the mixer on its left and Sylvester's on its right. The mixer goes first, so that
    strips of the result need nothing from each other, and even one token spreads over several SMs.
    """
    TYPE: tl.constexpr = x.dtype.element_ty
    token, strip = tile_at(tl.program_id(0), A, STRIP)
    rows, columns = strip * STRIP + tl.arange(0, STRIP), tl.arange(0, B)
    x += token.to(tl.int64) * (A * B if INVERSE else width)
    out += token.to(tl.int64) * (width if INVERSE else A * B)

    mixed = tl.zeros((STRIP, B), tl.float32)
    for start in range(0, A, CHUNK):
        lines = start + tl.arange(0, CHUNK)
        places = lines[:, None] * B + columns[None, :]
        if INVERSE:
            values = tl.load(x + places, places < A * B, 0.0)
            entries = mixer + lines[None, :] * A + rows[:, None]
        else:
            values = tl.load(x + places, places < width, 0.0)
            values = _signed(values, tl.load(signs + places, places < width, 0))
            entries = mixer + rows[:, None] * A + lines[None, :]
        left = tl.load(entries, (rows < A)[:, None] & (lines < A)[None, :], 0)
        mixed = tl.dot(_signed(tl.full(left.shape, 1, tl.float32).to(TYPE), left), values, mixed, "ieee")

    result = tl.dot((mixed * norm).to(TYPE), _sylvester(B, TYPE), None, "ieee") * B**-0.5
    targets = rows[:, None] * B + columns[None, :]
    present = targets < (width if INVERSE else A * B)
    if INVERSE:
        result = _signed(result, tl.load(signs + targets, present, 0))
    if bias is not None:
        result += tl.load(bias + targets, present).to(tl.float32)
    tl.store(out + targets, result, present)


@triton.jit
def _signed(values: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """The values, negated where the int8 is negative."""
    BITS: tl.constexpr = values.dtype.primitive_bitwidth
    INTEGER: tl.constexpr = tl.int16 if BITS == 16 else tl.int32
    flips = signs.to(INTEGER) & tl.full((), -(2 ** (BITS - 1)), INTEGER)
    return (values.to(INTEGER, bitcast=True) ^ flips).to(values.dtype, bitcast=True)
