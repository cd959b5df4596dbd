"""BitNet's casts. They are bound by memory, so tiles are small and many are in flight on each SM.

Rows of codes are `pitch` long, which may be more than `width`: the rest is written as zeros.
"""

import triton
import triton.language as tl

from gpuopt.quant.bitnet import reference
from gpuopt.quant.cast.rounding import abs_bits
from gpuopt.runtime.tiles import inside, load_tile, offsets, span, tile_at

_FLOOR = tl.constexpr(reference.FLOOR)
_LARGEST_CODE = tl.constexpr(float(reference.LARGEST_CODE))
_PIVOT = tl.constexpr(1.5 * 2**23)  # its last bit weighs 1, so adding it rounds, and its low byte is zero


@triton.jit
def _floored(size: tl.tensor) -> tl.tensor:
    """The value of a `abs_bits`, no less than the floor, or NaN unless it is finite."""
    floored = tl.maximum(size.to(tl.float32, bitcast=True), _FLOOR).to(tl.int32, bitcast=True)
    return tl.where(size < 0x7F800000, floored, 0x7FFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _codes(values: tl.tensor, multiplier: tl.tensor, LIMIT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The products rounded to integers, ties to even: in int8 if that is DTYPE, or else in float32."""
    # The clamp also keeps the product and the sum from fusing, which would skip the product's own rounding.
    clamped = tl.minimum(tl.maximum(values * multiplier, -LIMIT), LIMIT)
    shifted = tl.where(multiplier == multiplier, clamped + _PIVOT, _PIVOT)
    return shifted.to(tl.int32, bitcast=True).to(tl.int8) if DTYPE == tl.int8 else shifted - _PIVOT


@triton.jit
def _place(width: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    i, j = tile_at(tl.program_id(0), width, WIDTH)
    return span(i, HEIGHT), span(j, WIDTH)


@triton.jit
def sum_magnitudes_kernel(
    weight: tl.tensor,
    partial_sums: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    strides: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a tile of the weight; write the sum of its magnitudes, in float64."""
    rows, columns = _place(width, HEIGHT, WIDTH)
    values = load_tile(weight, strides, rows, columns, inside(rows, columns, height, width))
    tl.store(partial_sums + tl.program_id(0), tl.sum(tl.sum(tl.abs(values).to(tl.float64), 0), 0))


@triton.jit(do_not_specialize=["tiles", "count"])
def gamma_kernel(
    partial_sums: tl.tensor, gamma: tl.tensor, tiles: tl.int32, count: tl.int64, WIDTH: tl.constexpr
) -> None:
    """Read the tiles' sums; write the mean over `count` weights. One program adds them all, in a fixed order."""
    totals = tl.zeros((WIDTH,), tl.float64)
    for start in range(0, tiles, WIDTH):
        places = start + tl.arange(0, WIDTH)
        totals += tl.load(partial_sums + places, places < tiles, 0.0)
    tl.store(gamma, _floored(abs_bits((tl.sum(totals, 0) / count.to(tl.float64)).to(tl.float32))))


@triton.jit
def cast_ternary_kernel(
    weight: tl.tensor,
    gamma: tl.tensor,
    out: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    pitch: tl.int64,
    strides: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a tile of the weight; write -1, 0 or 1 for each, in the dtype of `out`."""
    rows, columns = _place(pitch, HEIGHT, WIDTH)
    values = load_tile(weight, strides, rows, columns, inside(rows, columns, height, width))
    codes = _codes(values, tl.div_rn(1.0, tl.load(gamma)), 1.0, out.dtype.element_ty)
    tl.store(out + offsets(rows, columns, pitch, 1), codes, inside(rows, columns, height, pitch))


@triton.jit
def _read_tokens(x: tl.tensor, strides: tl.tuple, where: tl.tuple, columns: tl.tensor) -> tl.tensor:
    rows, height, width = where[:3]
    return load_tile(x, strides, rows, columns, inside(rows, columns, height, width))


@triton.jit
def _write_tokens(
    out: tl.tensor, where: tl.tuple, columns: tl.tensor, values: tl.tensor, multiplier: tl.tensor
) -> None:
    rows, height, _, pitch = where
    result = _codes(values, multiplier[:, None], _LARGEST_CODE, out.dtype.element_ty)
    if out.dtype.element_ty != tl.int8:
        result *= tl.div_rn(1.0, multiplier)[:, None]
    tl.store(out + offsets(rows, columns, pitch, 1), result, inside(rows, columns, height, pitch))


@triton.jit(do_not_specialize=["height"])
def cast_tokens_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    pitch: tl.int64,
    strides: tl.tuple,
    WHOLE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read rows of x; write their int8 codes and scales, or to a floating `out` the values that those stand for.

    A tile is WHOLE rows wherever those fit in registers. Wider rows are read twice, the second time from the end,
    which is what the cache still has.
    """
    rows = span(tl.program_id(0), HEIGHT)
    where, tiles = (rows, height, width, pitch), tl.cdiv(pitch, WIDTH).to(tl.int32)
    if WHOLE:
        values = _read_tokens(x, strides, where, tl.arange(0, WIDTH))
        sizes = abs_bits(values)
    else:
        sizes = tl.zeros((HEIGHT, WIDTH), tl.int32)
        for j in range(tiles):
            sizes = tl.maximum(sizes, abs_bits(_read_tokens(x, strides, where, span(j, WIDTH))))
    multiplier = tl.div_rn(1.0, _floored(tl.max(sizes, 1))) * _LARGEST_CODE
    if WHOLE:
        _write_tokens(out, where, tl.arange(0, WIDTH), values, multiplier)
    else:
        for j in range(tiles):
            columns = span(tiles - 1 - j, WIDTH)
            _write_tokens(out, where, columns, _read_tokens(x, strides, where, columns), multiplier)
    if scales is not None:
        tl.store(scales + rows, tl.div_rn(1.0, multiplier), rows < height)


@triton.jit(do_not_specialize=["height"])
def decode_tokens_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    height: tl.int64,
    width: tl.int64,
    pitch: tl.int64,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read a tile of codes and its rows' scales; write the values that they stand for."""
    rows, columns = _place(width, HEIGHT, WIDTH)
    found = tl.load(codes + offsets(rows, columns, pitch, 1), inside(rows, columns, height, pitch))
    # Converting an integer takes a slow unit. Adding it to the pivot's bits does not.
    values = (found.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - _PIVOT
    values *= tl.load(scales + rows, rows < height)[:, None]
    tl.store(out + offsets(rows, columns, width, 1), values, inside(rows, columns, height, width))
