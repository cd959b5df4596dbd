"""Thin products and masks in plain PyTorch: the oracle for the kernels, and the path on devices without them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from gpuopt.quant.cast import rules
from gpuopt.quant.cast.request import Cast
from gpuopt.quant.cast.unfused import write_out
from gpuopt.quant.lowrank.request import DROP_BITS, DTYPE, Sum, Thin
from gpuopt.quant.operand import LowRank
from gpuopt.runtime.device import Device

Tensor = torch.Tensor


def masked(matrix: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return matrix
    bits = (mask[:, :, None] >> torch.arange(32, dtype=torch.int32, device=mask.device)) & 1
    return matrix.masked_fill(bits.flatten(1)[:, : matrix.shape[1]] == 0, 0.0)


def _product(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=torch.float32)
    return torch.mm(a.to(DTYPE).float(), b.to(DTYPE).float(), out=out)  # autocast leaves a call with `out` in float32


def value_of(term: LowRank) -> Tensor:
    return masked(_product(term.left, term.right.T), term.mask)


# The rest take their launcher's arguments, and write the same outputs.


def makes_copies(cast: Cast) -> bool:
    return False


def room(device: Device, cast: Cast, thin: Thin) -> Sum:
    shape = thin.out.shape[0], thin.factor.shape[1]
    return Sum(thin.out.new_empty(shape, dtype=torch.float32), thin.out, gain=thin.gain)


def multiply(device: Device, cast: Cast, products: Sequence[Sequence[Thin]], sums: Sequence[Sequence[Sum]]) -> None:
    steps, matrices = write_out(device, cast, bool(products[0]))
    for step in steps:
        step()
    for matrix, thins, rooms in zip(matrices, products, sums, strict=False):
        for thin, (parts, *_) in zip(thins, rooms, strict=True):
            assert matrix is not None
            kept = masked(matrix, thin.mask)
            parts.copy_(_product(kept.T if thin.transposed else kept, thin.factor))


def add_up(device: Device, sums: Sequence[Sum]) -> None:
    for parts, out, _, gain in sums:
        out.copy_(F.pad(parts.float() * gain, (0, out.shape[1] - parts.shape[1])))


def draw_mask(device: Device, seed: Tensor, stream: int, threshold: int, mask: Tensor) -> None:
    row, word = torch.meshgrid(*(torch.arange(size, device=seed.device) for size in mask.shape), indexing="ij")
    dropped = torch.zeros_like(row)
    for draw in range(DROP_BITS // 4):
        for place, bits in enumerate(rules.philox([word, row, row * 0 + stream, row * 0 + draw], seed), 4 * draw):
            dropped = dropped | bits if threshold >> place & 1 else dropped & bits
    mask.copy_(~dropped)
