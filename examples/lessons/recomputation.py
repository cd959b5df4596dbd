"""Recomputation: backward can work a value out again, where forward would have had to save it.

Inside a kernel that is bound by memory the arithmetic is free, so this saves time as well as memory. Across a layer
it repeats matmuls, so it buys memory with time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch.utils.checkpoint import checkpoint

from benchmarks import measure
from lessons.results import Card, Comparison
from lessons.timing import timed

USED_IN = {
    "gpuopt/ops/attention/kernels.py": "backward works the probabilities out again from one number for each row",
    "gpuopt/ops/activation/kernels.py": "backward works the activation out again from its input",
    "gpuopt/quant/linear/op.py": "can quantize the weight again in backward, and save no copy of it",
}
COUNT = 2**26
BLOCK = 1024
LAYERS, TOKENS, WIDTH = 8, 16384, 1024

Tensor = torch.Tensor


@triton.jit
def forward_kernel(x: tl.tensor, first: tl.tensor, second: tl.tensor, y: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Read x and write y. Saving the first two sigmoids is two more writes."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a = tl.sigmoid(tl.load(x + index))
    b = tl.sigmoid(a)
    if first is not None:
        tl.store(first + index, a)
        tl.store(second + index, b)
    tl.store(y + index, tl.sigmoid(b))


@triton.jit
def backward_kernel(
    x: tl.tensor, first: tl.tensor, second: tl.tensor, dy: tl.tensor, dx: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Read dy, and either the two saved sigmoids or x; write dx."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if first is not None:
        a, b = tl.load(first + index), tl.load(second + index)
    else:
        a = tl.sigmoid(tl.load(x + index))
        b = tl.sigmoid(a)
    c = tl.sigmoid(b)  # reading y back would cost either method one more pass
    tl.store(dx + index, tl.load(dy + index) * c * (1 - c) * b * (1 - b) * a * (1 - a))


def sigmoids(x: Tensor, dy: Tensor, save: bool) -> tuple[Tensor, Tensor]:
    """Three stacked sigmoids of x, and x's gradient."""
    y, dx, grid = torch.empty_like(x), torch.empty_like(x), (len(x) // BLOCK,)
    saved = [torch.empty_like(x) if save else None for _ in range(2)]
    forward_kernel[grid](x, *saved, y, BLOCK)
    backward_kernel[grid](x, *saved, dy, dx, BLOCK)
    return y, dx


def compare_sigmoids(card: Card) -> Comparison:
    x, dy = torch.randn(2, COUNT, device=card.device)
    works = {"saved": partial(sigmoids, x, dy, True), "recomputed": partial(sigmoids, x, dy, False)}
    leaf = x.detach().requires_grad_()
    y = leaf.sigmoid().sigmoid().sigmoid()
    expected = y.detach(), *torch.autograd.grad(y, leaf, dy)
    for name, work in works.items():
        for ours, theirs in zip(work(), expected, strict=True):
            measure.checked_error(f"{name} sigmoids", ours, theirs, 1e-5)
    return Comparison(
        "Three sigmoids, forward + backward", timed(works, {"saved": "8 passes", "recomputed": "5 passes"})
    )


def layer(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return x + F.linear(F.gelu(F.linear(x, up)), down)


def gradients(x: Tensor, dy: Tensor, weights: Sequence[Tensor], checkpointed: bool) -> tuple[Tensor, ...]:
    """Forward and backward through the layers. A checkpointed layer keeps only its input."""
    # New leaves belong to the current stream, and the random state is left alone: a CUDA graph needs both.
    leaves = [weight.detach().requires_grad_() for weight in weights]
    for up, down in zip(leaves[::2], leaves[1::2], strict=True):
        if checkpointed:
            x = checkpoint(layer, x, up, down, use_reentrant=False, preserve_rng_state=False)
        else:
            x = layer(x, up, down)
    return torch.autograd.grad(x, leaves, dy)


def compare_checkpointing(card: Card) -> Comparison:
    random = partial(torch.randn, device=card.device, dtype=torch.bfloat16)
    weights = [random(shape) * shape[1] ** -0.5 for shape in [(4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)] * LAYERS]
    step = partial(gradients, random(TOKENS, WIDTH), random(TOKENS, WIDTH), weights)
    works = {"saved": partial(step, False), "checkpointed": partial(step, True)}
    for ours, theirs in zip(works["checkpointed"](), works["saved"](), strict=True):
        measure.checked_error("checkpointed gradient", ours, theirs, 1e-2)
    peaks = {name: measure.peak_bytes(work) for name, work in works.items()}
    rows = [replace(row, peak_bytes=peaks[row.name]) for row in timed(works)]
    return Comparison(f"{LAYERS} MLPs, forward + backward", rows)


def run(card: Card) -> Iterator[Comparison]:
    yield compare_sigmoids(card)
    yield compare_checkpointing(card)
