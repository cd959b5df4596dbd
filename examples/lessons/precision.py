"""Low precision: tensor cores multiply narrower numbers faster, and the result is further from the truth.

All four products are PyTorch's, so only the format differs. The operands are cast before the clock starts.
"""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.measure import Work, checked_error, label
from lessons.results import Card, Comparison, Row
from lessons.timing import timed

USED_IN = {
    "gpuopt/quant/linear/passes.py": "a Linear's three products take 8- or 4-bit operands",
    "gpuopt/quant/matmul/hopper/loop.py": "multiplies in FP8, and moves the partial sums to float32 as it goes",
}
M, N, K = 8192, 4096, 4096
LIMITS = {"float32": 2e-5, "TF32": 2e-3, "bf16": 1e-2, "FP8": 6e-2}  # of the relative error
CHECKED_ROWS = 256  # float64 is slow on most cards


def float32_product(a: torch.Tensor, b: torch.Tensor, precision: str) -> torch.Tensor:
    """At "high" precision the tensor cores run it, on 10 of each operand's 23 mantissa bits. That is TF32."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        return a @ b
    finally:
        torch.set_float32_matmul_precision(before)


def to_fp8(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """E4M3 codes, and the scale that brings the largest magnitude to the top of their range."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    scale = x.abs().max() / largest
    return (x / scale).clamp(-largest, largest).to(torch.float8_e4m3fn), scale


def run(card: Card) -> Iterator[Comparison]:
    x, weight = torch.randn(M, K, device=card.device), torch.randn(N, K, device=card.device)
    works: dict[str, Work] = {
        "float32": partial(float32_product, x, weight.T, "highest"),
        "TF32": partial(float32_product, x, weight.T, "high"),
        "bf16": partial(torch.mm, x.bfloat16(), weight.bfloat16().T),
    }
    skipped = []
    if card.capability >= 89:
        (a, a_scale), (b, b_scale) = to_fp8(x), to_fp8(weight)
        works["FP8"] = partial(torch._scaled_mm, a, b.T, a_scale, b_scale, out_dtype=torch.bfloat16)
    else:
        skipped.append(Row("FP8", None, "needs Ada, Hopper or newer"))

    true = x[:CHECKED_ROWS].double() @ weight.double().T
    errors = {name: checked_error(name, work()[:CHECKED_ROWS], true, LIMITS[name]) for name, work in works.items()}
    rows = timed(works, {name: f"error {error:.1e}" for name, error in errors.items()})
    yield Comparison(f"Matmul, {label((M, N, K))}", rows + skipped)
