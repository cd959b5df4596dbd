"""Reading and writing a tile of one head's tokens, as device functions.

Tensors are [batch, head, token, width], with contiguous rows and the strides of the other three. An operand whose
strides are None is a TMA descriptor. `where` is a batch, a head and a tile.
"""

import triton
import triton.language as tl

from gpuopt.runtime.tiles import inside, offsets


@triton.constexpr_function
def padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def _addresses(
    base: tl.tensor, strides: tl.tuple, where: tl.tuple, length: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    batch, head, tile = where
    batch_stride, head_stride, row_stride = strides
    first = batch.to(tl.int64) * batch_stride + tl.cast(head, tl.int64) * head_stride
    first += tl.cast(tile, tl.int64) * ROWS * row_stride
    if WIDTH % 16 == 8:  # the strides are multiples of 8, and Triton only notices multiples of 16
        first, row_stride = first // 8 * 8, row_stride // 8 * 8
    rows, columns = tl.arange(0, ROWS), tl.arange(0, padded(WIDTH))
    return base + first + offsets(rows, columns, row_stride, 1), inside(rows, columns, length - tile * ROWS, WIDTH)


@triton.jit
def load_tokens(
    source: tl.tensor, strides: tl.tuple, where: tl.tuple, length: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A tile of one head's tokens, with zeros past its edges."""
    if strides is None:
        values = source.load([where[0], where[1], where[2] * ROWS, 0]).reshape(ROWS, padded(WIDTH))
    else:
        addresses, present = _addresses(source, strides, where, length, ROWS, WIDTH)
        values = tl.load(addresses, present, 0.0)
    return values


@triton.jit
def store_tokens(
    values: tl.tensor, target: tl.tensor, strides: tl.tuple, where: tl.tuple, length: tl.tensor, WIDTH: tl.constexpr
) -> None:
    addresses, present = _addresses(target, strides, where, length, values.shape[0], WIDTH)
    tl.store(addresses, values, present)
