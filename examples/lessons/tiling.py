"""Tiling: a program that works out a whole tile of a product loads each operand once, and uses it many times.

Tiles then run in waves, as many at a time as the card holds. One row more than a full wave starts a second wave, in
which most of the card is idle. The library cuts those last tiles along K, and spreads the pieces over the card.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl

import gpuopt
from benchmarks.measure import Work, checked_error, label
from lessons.results import Card, Comparison
from lessons.timing import timed

USED_IN = {
    "gpuopt/ops/matmul/kernels.py": "the tiled matmul",
    "gpuopt/ops/matmul/config.py": "chooses a tile, and how to split the last wave, from a model of the waves",
    "gpuopt/ops/matmul/schedule.py": "gives each program its tile and its share of K",
}
SIZE, BLOCK = 2048, 256
SMALL_TILE = dict(TILE_M=64, TILE_N=64, TILE_K=16, num_warps=4, num_stages=3)
# Its sums alone fill half of a processor's registers, so one program fits, and a wave is a tile for each processor.
LARGE_TILE = dict(TILE_M=128, TILE_N=256, TILE_K=64, num_warps=8, num_stages=3)
WAVE_K = 8192

Tensor = torch.Tensor


@triton.jit
def naive_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, N: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A thread makes one element, with two loads for each multiply-add. The loads are coalesced."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a_row, b_column = a + index // N * K, b + index % N
    total = tl.zeros([BLOCK], tl.float32)
    for k in range(K):
        total += tl.load(a_row + k) * tl.load(b_column + k * N)
    tl.store(out + index, total)


@triton.jit(do_not_specialize=["M"])
def tiled_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
) -> None:
    """A program makes one tile, from tiles of a and b that its threads share. N and K are whole numbers of tiles."""
    rows = (tl.program_id(1) * TILE_M + tl.arange(0, TILE_M))[:, None]
    columns = (tl.program_id(0) * TILE_N + tl.arange(0, TILE_N))[None, :]
    total = tl.zeros([TILE_M, TILE_N], tl.float32)
    for first in range(0, K, TILE_K):
        k = first + tl.arange(0, TILE_K)
        left, right = tl.load(a + rows * K + k[None, :], rows < M, 0.0), tl.load(b + k[:, None] * N + columns)
        # "ieee" keeps float32 off the tensor cores, which the naive kernel cannot use.
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + rows * N + columns, total, rows < M)


def naive(a: Tensor, b: Tensor) -> Tensor:
    (M, K), N = a.shape, b.shape[1]
    out = a.new_empty(M, N)
    naive_kernel[(M * N // BLOCK,)](a, b, out, N, K, BLOCK, num_warps=BLOCK // 32)
    return out


def tiled(a: Tensor, b: Tensor, tile: dict[str, int]) -> Tensor:
    (M, K), N = a.shape, b.shape[1]
    out = a.new_empty(M, N)
    tiled_kernel[(N // tile["TILE_N"], triton.cdiv(M, tile["TILE_M"]))](a, b, out, M, N, K, **tile)
    return out


def compare_tiling(card: Card) -> Comparison:
    a, b = torch.randn(2, SIZE, SIZE, device=card.device)
    works = {"naive": partial(naive, a, b), "tiled": partial(tiled, a, b, SMALL_TILE)}
    true = a.double() @ b.double()
    for name, work in works.items():
        checked_error(f"{name} matmul", work(), true, 2e-5)
    notes = {"naive": "a thread for each element", "tiled": "{TILE_M}x{TILE_N} tiles".format(**SMALL_TILE)}
    return Comparison(f"Matmul, float32 {label((SIZE,) * 3)}", timed(works, notes))


def compare_waves(card: Card) -> Comparison:
    across = math.gcd(card.sms, 4)
    M, N = card.sms // across * LARGE_TILE["TILE_M"], across * LARGE_TILE["TILE_N"]
    a, b = (torch.randn(shape, device=card.device, dtype=torch.bfloat16) for shape in ((M + 1, WAVE_K), (WAVE_K, N)))
    works: dict[str, Work] = {
        "tiled, a full wave": partial(tiled, a[:M], b, LARGE_TILE),
        "tiled, one row more": partial(tiled, a, b, LARGE_TILE),
        "gpuopt, a full wave": partial(gpuopt.matmul, a[:M], b),
        "gpuopt, one row more": partial(gpuopt.matmul, a, b),
    }
    true = a.double() @ b.double()
    for name, work in works.items():
        out = work()
        checked_error(name, out, true[: len(out)], 1e-2)
        checked_error(f"the last row of {name}", out[-1], true[len(out) - 1], 1e-2)  # too small a part to show above
    notes = {
        "tiled, a full wave": f"{card.sms} tiles",
        "tiled, one row more": f"{card.sms + across} tiles",
    }
    return Comparison(f"Waves, bf16 {label((M, N, WAVE_K))}", timed(works, notes))


def run(card: Card) -> Iterator[Comparison]:
    yield compare_tiling(card)
    yield compare_waves(card)
