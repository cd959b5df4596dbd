"""Choosing how many tokens a chunk has, and whose kernels multiply it."""

from dataclasses import dataclass

import torch

from gpuopt.runtime.memory import round_up

_LOGITS_BYTES = 512 * 2**20
# Each chunk reads and writes the weight's whole float32 gradient. With fewer tokens, that outlasts its matmul.
_FEWEST_TO_ACCUMULATE = 2048


@dataclass(frozen=True)
class SweepConfig:
    tokens: int
    cublas_products: bool  # the logits, and the gradient of x
    cublas_sums: bool  # the weight's gradient, which cuBLAS adds to as it multiplies


def choose_sweep(
    sizes: tuple[int, int, int],
    dtype: torch.dtype,
    accumulates: bool,
    limit: int | None,
    has_cublas: bool,
    step: int = 128,
) -> SweepConfig:
    """The fewest chunks, of about equal size, for `sizes` of tokens, features and classes.

    A chunk is a multiple of `step`, which is a matmul's tile, unless the `limit` is not.
    """
    tokens, features, classes = sizes
    if limit is None:
        limit = _LOGITS_BYTES // (max(classes, 1) * dtype.itemsize)
        if accumulates:  # logits the size of the weight add nothing to the peak, as backward makes a tensor that large
            limit = max(limit, features, _FEWEST_TO_ACCUMULATE)
        limit = max(limit - limit % step, step)
    chunks = max(-(-tokens // limit), 1)
    even = max(-(-tokens // chunks), 1)
    return SweepConfig(min(round_up(even, step), limit), has_cublas and dtype == torch.float32, has_cublas)
