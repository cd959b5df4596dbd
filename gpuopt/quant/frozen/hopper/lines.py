"""The scales of a tile's rows once they are folded, as Gluon device functions.

They are found while the first codes are on their way.
"""

from gpuopt.quant.frozen.fold.kernels import line_byte
from gpuopt.quant.frozen.hopper.feed import Work
from gpuopt.runtime.gluon import gl, jit
from gpuopt.runtime.warpgroup import mma_layout

_ITEMS = gl.constexpr(256)  # of each row, that are loaded at once


@jit
def _larger_halves(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("max.u16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.uint32, is_pure=True, pack=1)


@jit
def line_bytes(tops: gl.tensor, row: gl.tensor, work: Work, PLAN: gl.constexpr) -> gl.tensor:
    """In E8M0, for a warpgroup's rows from this one on. The scales of a row's own blocks are read as words."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0])
    PACKING: gl.constexpr = PLAN.packing
    N, pitch = work[1], gl.cast(work[7], gl.int32)
    if PACKING.lines == 1:
        tops, pitch = tops.to(gl.pointer_type(gl.uint32)), pitch >> 2
    rows = gl.minimum(row + gl.arange(0, PLAN.rows // 2, gl.SliceLayout(1, LAYOUT)), N - 1)
    firsts, top = tops + (rows // PACKING.lines).to(gl.int64) * pitch, gl.zeros_like(rows).to(gl.uint32)
    for start in range(0, pitch, _ITEMS):
        items = start + gl.arange(0, _ITEMS, gl.SliceLayout(0, LAYOUT))[None, :]
        stored = gl.load(firsts[:, None] + items, items < pitch, 0).to(gl.uint32)
        top = _larger_halves(top, gl.reduce(_larger_halves(stored, stored << 8), 1, _larger_halves))
    top = gl.maximum(top >> 24, top >> 8 & 255).to(gl.int32)
    ENCODING: gl.constexpr = PLAN.encoding
    return line_byte(gl.convert_layout(top, gl.SliceLayout(1, mma_layout(16))), PACKING, ENCODING)
