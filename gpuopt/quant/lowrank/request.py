"""What the low-rank kernels are asked for. Their operands are rounded to `DTYPE`, and their sums are float32."""

from typing import NamedTuple

import torch

from gpuopt.runtime.memory import round_up

Tensor = torch.Tensor
DTYPE = torch.bfloat16  # whatever the model's: a gradient times a small factor would underflow in float16
DROP_BITS = 16  # of the probability that an element is dropped


def padded_rank(rank: int) -> int:
    """How many columns the factors of a `LowRank` are stored with."""
    return 16 if rank <= 16 else round_up(rank, 32)


def drop_threshold(probability: float) -> int:
    return round(probability * 2**DROP_BITS)


class Thin(NamedTuple):
    """out = gain * (matrix @ factor), or the same of the matrix's transpose. Both are only a few columns wide.

    They have any strides. `out` may have more columns than the factor, which get zeros, or fewer.
    """

    factor: Tensor
    out: Tensor
    transposed: bool = False
    gain: float = 1.0
    mask: Tensor | None = None  # of the matrix's elements that count, as in a `LowRank`


class Sum(NamedTuple):
    """out = gain * the sum of `depth` parts that lie one below the other, or with no depth a copy of one.

    Columns are as in a `Thin`.
    """

    parts: Tensor
    out: Tensor
    depth: int | None = None
    gain: float = 1.0
