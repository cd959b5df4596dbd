"""Fusion: each PyTorch operator is a kernel that reads its inputs from memory and writes its result back.

For light arithmetic those passes are all of the time. One kernel keeps what lies between in registers, and makes only
two passes.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton
import triton.language as tl

import gpuopt
from benchmarks.measure import checked_error, label
from lessons.results import Card, Comparison
from lessons.timing import timed

USED_IN = {
    "gpuopt/ops/activation/kernels.py": "a bias, an activation and a gate in one pass",
    "gpuopt/ops/softmax/kernels.py": "holds a row in registers from its maximum to its division",
    "gpuopt/quant/cast/prologues.py": "a norm or an activation inside the cast to MXFP8",
}
SHAPE = 16384, 4096
BLOCK = 1024

Function = Callable[[torch.Tensor], torch.Tensor]


def gelu_by_formula(x: torch.Tensor) -> torch.Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def softmax_by_formula(x: torch.Tensor) -> torch.Tensor:
    powers = (x - x.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True)


def squares_by_formula(x: torch.Tensor) -> torch.Tensor:
    return x.sin() ** 2 + x.cos() ** 2


@triton.jit
def squares_kernel(source: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + index)
    sine, cosine = tl.sin(x), tl.cos(x)
    tl.store(out + index, sine * sine + cosine * cosine)


def fused_squares(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    squares_kernel[(x.numel() // BLOCK,)](x, out, BLOCK)
    return out


# The formula, its kernels, their passes over a tensor of x's size, and the same as one kernel.
PAIRS: dict[str, tuple[Function, int, int, Function]] = {
    "GELU": (gelu_by_formula, 8, 18, partial(gpuopt.gelu, approximate="tanh")),
    "Softmax": (softmax_by_formula, 5, 8, partial(gpuopt.softmax, dim=-1)),
    "sin^2 + cos^2": (squares_by_formula, 5, 11, fused_squares),
}


def run(card: Card) -> Iterator[Comparison]:
    x = torch.randn(SHAPE, device=card.device)
    for title, (formula, kernels, passes, fused) in PAIRS.items():
        checked_error(f"fused {title}", fused(x), formula(x), 1e-5)
        works = {"by formula": partial(formula, x), "fused": partial(fused, x)}
        notes = {"by formula": f"{kernels} kernels, {passes} passes", "fused": "1 kernel, 2 passes"}
        yield Comparison(f"{title}, float32 {label(SHAPE)}", timed(works, notes))
