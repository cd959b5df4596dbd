"""BlockLDLQ: rounding 8 input features at a time, each group making up for the errors of the others.

Weights are transposed here, [K, N], so that a group is contiguous. Everything needs `full_precision`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from gpuopt.quant.frozen.quip.codebooks import E8P, GROUP, RESIDUAL_WEIGHT, Search, combine

_SWEEPS = 2  # the authors make 10; on layers of SmolLM2, the other eight lower the loss by under 2%
_PANEL = 128  # features whose feedback from all the others is one large product
_VECTORS = 2**18  # searched at once where there is no feedback


class Codes(NamedTuple):
    first: E8P
    second: E8P | torch.Tensor | None


def _round(search: Search, target: torch.Tensor, bits: int) -> tuple[Codes, torch.Tensor]:
    """The codes of [8, N], and the values that a kernel decodes from them."""
    first, coarse = search.e8p(target)
    if bits == 2:
        return Codes(first, None), coarse
    residual = (target - coarse).div_(RESIDUAL_WEIGHT[bits])
    second, fine = search.e8p(residual) if bits == 4 else search.small(residual)
    return Codes(first, second), combine(coarse, fine, bits)


def _merge(join: Callable[..., torch.Tensor], *parts: Any) -> Any:
    """Join several `Codes` field by field."""
    if isinstance(parts[0], tuple):
        return type(parts[0])(*(_merge(join, *fields) for fields in zip(*parts, strict=True)))
    return None if parts[0] is None else join(*parts)


def _side_by_side(*groups: torch.Tensor) -> torch.Tensor:
    return torch.stack(groups, 1)


def _choose(taken: torch.Tensor, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    return torch.where(taken if new.ndim == 2 else taken[..., None], new, old)


def _diagonal_blocks(square: torch.Tensor) -> torch.Tensor:
    """A view, [G, 8, 8]."""
    return square.unflatten(1, (-1, GROUP)).unflatten(0, (-1, GROUP)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _targets(
    weight: torch.Tensor, error: torch.Tensor, matrix: torch.Tensor, upper: bool
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """From the last group to the first: what to round, the weights, and the errors, which the caller then rewrites.

    The target of group k is W_k plus the sum of M_kk^-1 M_kj E_j over the other groups j. With the Hessian's upper
    Cholesky factor for M, that is BlockLDLQ's. With the Hessian itself, it is the best value given all the others.
    """
    inverses = torch.linalg.inv_ex(_diagonal_blocks(matrix)).inverse
    for start in reversed(range(0, len(weight), _PANEL)):
        end = min(start + _PANEL, len(weight))
        rows = matrix[start:end].unflatten(0, (-1, GROUP))
        feedback = (inverses[start // GROUP : end // GROUP] @ rows).flatten(0, 1)
        _diagonal_blocks(feedback[:, start:end]).zero_()
        targets = torch.addmm(weight[start:end], feedback[:, end:], error[end:])
        if not upper:
            targets.addmm_(feedback[:, :start], error[:start])
        panel = (targets, feedback[:, start:end], weight[start:end], error[start:end])
        for target, near, exact, own in reversed(list(zip(*(part.split(GROUP) for part in panel), strict=True))):
            yield target.addmm_(near, panel[-1]), exact, own


def _first_pass(search: Search, weight: torch.Tensor, error: torch.Tensor, factor: torch.Tensor, bits: int) -> Codes:
    groups = []
    for target, exact, own in _targets(weight, error, factor.T, upper=True):
        codes, values = _round(search, target, bits)
        torch.sub(exact, values, out=own)
        groups.append(codes)
    return _merge(_side_by_side, *reversed(groups))


def _sweep(
    search: Search, weight: torch.Tensor, error: torch.Tensor, hessian: torch.Tensor, bits: int
) -> tuple[Codes, torch.Tensor]:
    """New codes, and how much each lowered the loss. Only those with a gain were taken.

    The paper takes them all. But two greedy stages can miss the point that a group already has, so at 4 bits the loss
    would rise with each sweep.
    """
    groups, gains = [], []
    blocks = reversed(_diagonal_blocks(hessian).contiguous().unbind())
    for (target, exact, own), block in zip(_targets(weight, error, hessian, upper=False), blocks, strict=True):
        codes, values = _round(search, target, bits)
        new = exact - values
        step = own - new
        gain = (block @ step).mul_(torch.add(step, target - values, alpha=2)).sum(0)
        torch.where(gain > 0, new, own, out=own)
        groups.append(codes)
        gains.append(gain)
    return _merge(_side_by_side, *reversed(groups)), _side_by_side(*reversed(gains))


def round_to_nearest(weight: torch.Tensor, bits: int) -> Codes:
    """No group waits for another, so many are searched at once."""
    search, rows, found = Search(weight.device), weight.shape[1], []
    for groups in weight.unflatten(0, (-1, GROUP)).split(max(_VECTORS // rows, 1)):
        codes = _round(search, groups.permute(1, 2, 0).flatten(1), bits)[0]
        found.append(_merge(lambda field: field.unflatten(0, (rows, -1)), codes))
    return _merge(lambda *fields: torch.cat(fields, 1), *found)


def block_ldlq(weight: torch.Tensor, hessian: torch.Tensor, factor: torch.Tensor, bits: int) -> Codes:
    """Codes whose error E keeps the loss tr(E^T H E) low, given H and its lower Cholesky factor."""
    search, error = Search(weight.device), torch.zeros_like(weight)
    codes = _first_pass(search, weight, error, factor, bits)
    for _ in range(_SWEEPS):
        new, gains = _sweep(search, weight, error, hessian, bits)
        taken = gains > 0
        if not taken.any():
            break
        codes = _merge(partial(_choose, taken), new, codes)
    return codes
