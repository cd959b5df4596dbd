"""Attention's exponentials, as device functions. Scores are not scaled, and a logsumexp is in the same units."""

import triton
import triton.language as tl

from gpuopt.ops.maths import LOG2_E


@triton.jit
def weigh(scores: tl.tensor, base: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """exp((scores - base) * scale).

    Scaling first would save an instruction. But a row's largest score would then differ from its base by a rounding,
    which for huge scores is enough to overflow.
    """
    return tl.exp2((scores - base) * (scale * LOG2_E))


@triton.jit
def to_logsumexp(row_max: tl.tensor, total: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """The base at which a row's weights add up to 1, given that at `row_max` they add up to `total`."""
    return row_max + tl.log2(total) / (scale * LOG2_E)
