"""The kernel that finds the scales of a weight's rows, for the matmul to fold its block scales against."""

import triton
import triton.language as tl

from gpuopt.quant.frozen.fold.kernels import _line_bytes
from gpuopt.runtime.tiles import span


@triton.jit
def line_scales_kernel(
    scales: tl.tensor,
    lines: tl.tensor,
    N: tl.tensor,
    blocks: tl.tensor,
    PACKING: tl.constexpr,
    ENCODING: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Read block scales [N, blocks]; write the E8M0 scale that the fold gives each row."""
    rows = span(tl.program_id(0), HEIGHT)
    tl.store(lines + rows, _line_bytes(scales, rows, (N, blocks), (blocks, 1), WIDTH, PACKING, ENCODING), rows < N)
