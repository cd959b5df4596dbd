"""Bank conflicts: shared memory has 32 banks, word n is in bank n % 32, and a bank serves one word at a time.

A transpose writes a tile there by rows and reads it back by columns. Stored plainly, a whole column is in one bank, so
a warp's read takes 32 turns. Swizzled, element (row, column) is kept at column ^ (row % 32), which spreads a row and a
column alike over every bank. On a card whose main memory is slow, the wait for it can hide the difference.

Triton swizzles by itself, so this kernel is in Gluon, where the layouts are the programmer's.
"""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.measure import checked_error, label
from lessons.results import Card, Comparison, Unavailable
from lessons.timing import timed

try:
    from triton.experimental.gluon import jit
    from triton.experimental.gluon import language as gl
except ImportError as error:
    raise Unavailable(f"this Triton has no Gluon where it is expected ({error})") from error

USED_IN = {
    "gpuopt/runtime/gluon.py": "gives each of the Hopper matmuls' tiles a swizzled layout",
    "gpuopt/runtime/ring.py": "allocates their shared memory in that layout",
}
SIZE, TILE, WARPS = 8192, 64, 8
PHASES = {"plain": 1, "swizzled": 32}


@jit
def transpose_kernel(
    x: gl.tensor, out: gl.tensor, SIZE: gl.constexpr, TILE: gl.constexpr, WARPS: gl.constexpr, PHASES: gl.constexpr
) -> None:
    """Read a tile of x along its rows, and write it along the rows of `out`. Both are coalesced."""
    # A warp's 32 threads lie along a row of the tile in the first layout, and down a column in the second.
    ACROSS: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    DOWN: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, WARPS], [0, 1])
    SHARED: gl.constexpr = gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=PHASES, order=[1, 0])
    top, left = gl.program_id(1) * TILE, gl.program_id(0) * TILE

    rows = top + gl.arange(0, TILE, gl.SliceLayout(1, ACROSS))
    columns = left + gl.arange(0, TILE, gl.SliceLayout(0, ACROSS))
    tile = gl.allocate_shared_memory(gl.float32, [TILE, TILE], SHARED)
    # Neither layout conflicts here. From Hopper on, the plain one even stores with fewer instructions.
    tile.store(gl.load(x + rows[:, None] * SIZE + columns[None, :]))

    rows = top + gl.arange(0, TILE, gl.SliceLayout(1, DOWN))
    columns = left + gl.arange(0, TILE, gl.SliceLayout(0, DOWN))
    gl.store(out + columns[None, :] * SIZE + rows[:, None], tile.load(DOWN))


def transpose(x: torch.Tensor, phases: int) -> torch.Tensor:
    out = torch.empty_like(x)
    transpose_kernel[(SIZE // TILE, SIZE // TILE)](x, out, SIZE, TILE, WARPS, phases, num_warps=WARPS)
    return out


def require_compiled(x: torch.Tensor, phases: int) -> None:
    """Gluon is experimental, and a change in it can raise anything. Nothing runs here, so no wrong result is hidden."""
    try:
        transpose_kernel.warmup(x, x, SIZE, TILE, WARPS, phases, num_warps=WARPS, grid=(1,))
    except Exception as error:
        last_line = str(error).strip().rpartition("\n")[2]
        raise Unavailable(f"this Triton's Gluon does not compile it ({type(error).__name__}: {last_line})") from error


def run(card: Card) -> Iterator[Comparison]:
    x = torch.randn(SIZE, SIZE, device=card.device)
    for name, phases in PHASES.items():
        require_compiled(x, phases)
        checked_error(f"{name} transpose", transpose(x, phases), x.T, 0)
    works = {name: partial(transpose, x, phases) for name, phases in PHASES.items()}
    notes = {"plain": "32-way conflicts", "swizzled": "no conflicts"}
    yield Comparison(f"Transpose, float32 {label((SIZE, SIZE))}", timed(works, notes))
