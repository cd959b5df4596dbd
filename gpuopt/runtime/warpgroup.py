"""A warpgroup's matmul result in registers, as Gluon device functions."""

import triton

from gpuopt.runtime.gluon import gl, jit


@triton.constexpr_function
def mma_layout(width: int, depth: int = 16) -> gl.NVMMADistributedLayout:
    """`depth` is how much of K one instruction takes: 32 bytes."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, depth])


@jit
def split_columns(values: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    """The pieces that are WIDTH columns wide, from left to right. No value leaves its register."""
    if values.shape[1] > WIDTH:
        left, right = values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()
        pieces = split_columns(left, WIDTH) + split_columns(right, WIDTH)
    else:
        pieces = (gl.convert_layout(values, mma_layout(WIDTH), assert_trivial=True),)
    return pieces
