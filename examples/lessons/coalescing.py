"""Coalescing: memory is read in aligned sectors of 32 bytes, and a warp's load fetches each sector that it touches.

Along a row, 32 threads of 4 bytes use 4 sectors, or touch 5 if the row starts off a boundary. Down a column they touch
32, and use an eighth of each. The matrix is shaped so that no cache can save what is wasted: it is so tall that a
sector is long gone when the next column wants it, and there is a gap after each row, as there is around a tile.
"""

from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl

from benchmarks.measure import Work, checked_error, label
from lessons.results import Card, Comparison
from lessons.timing import timed

USED_IN = {
    "gpuopt/quant/cast/kernels.py": "reads a tile along its rows once, for both the row copy and the column copy",
    "gpuopt/ops/matmul/launcher.py": "copies a large unaligned operand into rows padded to 128 bytes",
}
HEIGHT, WIDTH, PITCH = 2**22, 32, 64  # a row starts every PITCH elements
BLOCK = 4096


@triton.jit(do_not_specialize=["start"])
def sum_kernel(
    memory: tl.tensor,
    sums: tl.tensor,
    start: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    ALONG_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up BLOCK elements of the matrix that begins at `start`. Neighbouring threads take neighbouring indices.

    The index is flat, since Triton would turn a 2-D tile to whichever way coalesces. It is not told whether `start` is
    aligned either, so every variant loads 4 bytes at a time.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if ALONG_ROWS:
        row, column = index // WIDTH, index % WIDTH
    else:
        row, column = index % HEIGHT, index // HEIGHT
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(memory + start + row * PITCH + column)))


def partial_sums(memory: torch.Tensor, start: int, along_rows: bool) -> torch.Tensor:
    sums = memory.new_empty(HEIGHT * WIDTH // BLOCK)
    sum_kernel[(len(sums),)](memory, sums, start, HEIGHT, WIDTH, PITCH, along_rows, BLOCK, num_warps=8)
    return sums


def run(card: Card) -> Iterator[Comparison]:
    # Integers add up to the same in any order.
    random = partial(torch.randint, 2**16, dtype=torch.int32, device=card.device)
    matrix, memories = random((HEIGHT, WIDTH)), [random((HEIGHT, PITCH)) for _ in range(2)]
    for start, memory in enumerate(memories):
        memory[:, start : start + WIDTH] = matrix
    works: dict[str, Work] = {}
    notes = {}
    for name, start, along_rows, sectors in (
        ("columns, unaligned", 1, False, 32),
        ("columns, aligned", 0, False, 32),
        ("rows, unaligned", 1, True, 5),
        ("rows, aligned", 0, True, 4),
    ):
        works[name], notes[name] = (
            partial(partial_sums, memories[start], start, along_rows),
            f"{sectors} sectors a load",
        )
        checked_error(name, works[name]().sum(), matrix.sum(), 0)
    yield Comparison(f"Sum, int32 {label((HEIGHT, WIDTH))}", timed(works, notes))
