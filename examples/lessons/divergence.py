"""Control divergence: the 32 threads of a warp share one instruction stream.

If they disagree at a branch, the warp runs both sides, one after the other. Sorting the data makes them agree, and the
same kernel then runs one side. A select always pays for both, so it suits sides that are short or mostly shared.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

from benchmarks.measure import checked_error
from lessons.results import Card, Comparison
from lessons.timing import timed

USED_IN = {
    "gpuopt/ops/maths.py": "`normal_cdf` runs one polynomial for both signs, and selects only at the end",
    "gpuopt/ops/matmul/schedule.py": "`extent` branches on the unit of work, on which every thread agrees",
}
COUNT = 2**25
BLOCK = 256
# Enough multiply-adds that arithmetic sets the time, not memory, and that the assembler keeps the branch.
STEPS = tl.constexpr(256)

# Triton's `if` is for a whole program, so a branch for each thread has to be written in PTX. $1 is x and $0 the result.
BRANCH = tl.constexpr(f"""{{
    .reg .pred negative;
    .reg .f32 y;
    mov.f32 y, $1;
    setp.lt.f32 negative, $1, 0.0;
    @negative bra ROOT;
    {"fma.rn.f32 y, y, $1, 1.0;" * STEPS.value}
    bra DONE;
ROOT:
    {"fma.rn.f32 y, y, y, $1;" * STEPS.value}
DONE:
    mov.f32 $0, y;
}}""")


@triton.jit
def branch_kernel(source: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Iterate y = y y + x where x is negative, and y = y x + 1 elsewhere."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + index)
    tl.store(out + index, tl.inline_asm_elementwise(BRANCH, "=f,f", [x], tl.float32, is_pure=True, pack=1))


@triton.jit
def select_kernel(source: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Make both iterations for every element, and keep one."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + index)
    root, series = x, x
    for _ in tl.static_range(STEPS):
        root = tl.fma(root, root, x)
        series = tl.fma(series, x, 1.0)
    tl.store(out + index, tl.where(x < 0.0, root, series))


def iterate(kernel: Any, x: torch.Tensor) -> torch.Tensor:
    """There is a thread for each element, so a warp holds 32 neighbours."""
    out = torch.empty_like(x)
    kernel[(len(x) // BLOCK,)](x, out, BLOCK, num_warps=BLOCK // 32)
    return out


def fixed_points(x: torch.Tensor) -> torch.Tensor:
    """Where the iterations end, for x between -1/2 and 1/2."""
    return torch.where(x < 0, 0.5 - (0.25 - x).sqrt(), 1 / (1 - x))


def run(card: Card) -> Iterator[Comparison]:
    shuffled = torch.rand(COUNT, device=card.device) - 0.5
    ordered, order = shuffled.sort()
    works = {
        "divergent branch": partial(iterate, branch_kernel, shuffled),
        "uniform branch": partial(iterate, branch_kernel, ordered),
        "select": partial(iterate, select_kernel, shuffled),
    }
    divergent = works["divergent branch"]()
    checked_error("divergent branch", divergent, fixed_points(shuffled.double()), 1e-6)
    checked_error("uniform branch", works["uniform branch"](), divergent[order], 0)
    checked_error("select", works["select"](), divergent, 0)
    notes = {"divergent branch": "random signs", "uniform branch": "sorted beforehand", "select": "runs both sides"}
    yield Comparison(f"Two sides of {STEPS.value} multiply-adds", timed(works, notes))
