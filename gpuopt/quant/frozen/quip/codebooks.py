"""QuIP#'s codebooks for groups of 8 weights, and their nearest points. Stored models depend on the tables' order."""

import itertools
from typing import NamedTuple

import torch
from torch.nn.functional import max_pool2d

GROUP = 8
# 1 / 2.04 and 1 / 3.45, the paper's scales of the second stage, rounded to bfloat16.
RESIDUAL_WEIGHT = {3: 0.490234375, 4: 0.2890625}

# The table's rows of squared norm 12. The top bit is coordinate 0; a 1 stands for 3/2 and a 0 for 1/2.
_OUTER_ROWS = bytes.fromhex("8F 4F 2F 1F EC EA E6 E9 E5 E3 DC DA D6 D9 D5 D3 BC BA B6 B9 B5 73 7C 7A 76 79 75 37 CE")
# A search writes 2 KiB of scores for each vector. A CPU wants them in its cache, and a GPU wants few launches.
_CPU_CHUNK, _CHUNK = 2048, 65536


class E8P(NamedTuple):
    """A point is a row of `magnitudes()`, with signs that make its sum even, and then shifted by a quarter."""

    index: torch.Tensor  # type: ignore[assignment]  # uint8 [..., G]
    negative: torch.Tensor  # bool [..., G, 8]
    lowered: torch.Tensor  # bool [..., G]: the shift is -1/4, else +1/4


def _rows(values: tuple[float, ...], norms: tuple[int, ...]) -> list[tuple[float, ...]]:
    return [row for row in itertools.product(values, repeat=GROUP) if sum(x * x for x in row) in norms]


def _make_magnitudes() -> torch.Tensor:
    outer = [tuple(0.5 + (mask >> bit & 1) for bit in reversed(range(GROUP))) for mask in _OUTER_ROWS]
    return torch.tensor(_rows((0.5, 1.5, 2.5), (2, 4, 6, 8, 10)) + outer, dtype=torch.float32, device="cpu")


def _make_small_points() -> torch.Tensor:
    halves = [row for row in _rows((-0.5, 0.5), (2,)) if sum(row) % 2 == 0]
    axes = [tuple(length * (i == axis) for i in range(GROUP)) for length in (2, -2) for axis in range(GROUP)]
    return torch.tensor([*_rows((0, -1, 1), (0, 2)), *halves, *axes[:-1]], dtype=torch.float32, device="cpu")


_MAGNITUDES, _SMALL_POINTS = _make_magnitudes(), _make_small_points()


def magnitudes() -> torch.Tensor:
    """E8P's table, float32 [256, 8]: the 227 rows of {1/2, 3/2, 5/2} with squared norm up to 10, and 29 with 12."""
    return _MAGNITUDES.clone()


def small_points() -> torch.Tensor:
    """The second codebook at 3 bits, float32 [256, 8]: the origin, E8's 240 shortest vectors, and 15 of +-2 e_i."""
    return _SMALL_POINTS.clone()


def combine(first: torch.Tensor, second: torch.Tensor, bits: int) -> torch.Tensor:
    """The value of two stages as the kernels decode it. The sum is exact in float32, so it is rounded only once."""
    return torch.add(first.float(), second.float(), alpha=RESIDUAL_WEIGHT[bits]).bfloat16().float()


def _best_rows(weights: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
    """For each column of `weights @ features`, with any batch stacked along its rows, the row of the largest."""
    found = []
    for chunk in features.split(_CPU_CHUNK if features.is_cpu else _CHUNK, -1):
        scores = (weights @ chunk).flatten(0, -2)
        if scores.is_cpu and scores.numel():  # pooling is vectorized there, and ten times as fast as argmax
            image = scores[None, :, None].permute(0, 3, 1, 2)
            found.append(max_pool2d(image, (len(scores), 1), return_indices=True)[1].flatten())
        else:
            found.append(scores.argmax(0))
    return found[0] if len(found) == 1 else torch.cat(found)


class Search:
    """The codes and the values of the points nearest to the columns of a float32 [8, M]. Needs `full_precision`."""

    def __init__(self, device: torch.device) -> None:
        table, small = _MAGNITUDES.to(device), _SMALL_POINTS.to(device)
        self._table, self._small = table.T.contiguous(), small.T.contiguous()
        self._shifts = torch.tensor([0.25, -0.25], dtype=torch.float32, device=device).view(2, 1, 1)
        self._coordinates = torch.arange(GROUP, device=device)[:, None]
        self._one = table.new_ones(())
        parity = 1 - 2 * (table.sum(1, keepdim=True) % 2)
        weights = torch.cat([2 * table, parity, -torch.ones_like(parity), -table.square().sum(1, keepdim=True)], 1)
        self._weights = weights.expand(2, -1, -1)
        self._small_weights = torch.cat([2 * small, -small.square().sum(1, keepdim=True)], 1)

    def e8p(self, v: torch.Tensor) -> tuple[E8P, torch.Tensor]:
        """One product scores all 256 rows under both shifts, each with its best signs.

        Those are the input's, with one flipped if the sum is odd. A flip is charged as that of a 1/2 at the input's
        smallest coordinate. This is too little for a row that has more there, but such a row still loses, to the row
        with 1 less there, which is in the table and needs no flip. So the winner is exact.
        """
        shifted = v - self._shifts
        sizes, signs = shifted.abs(), self._one.copysign(shifted)
        smallest = sizes.amin(1, keepdim=True)
        cost = torch.addcmul(smallest, self._shifts, v.sum(0), value=-2)
        features = torch.cat([sizes, signs.prod(1, keepdim=True) * smallest, cost, self._one.expand_as(cost)], 1)
        best = _best_rows(self._weights, features)

        index, shift = best & 255, self._shifts.view(2)[best >> 8]
        chosen = v - shift
        points = self._table.gather(1, index.expand(GROUP, -1)).copysign_(chosen)
        flip = 1 - 2 * (points.sum(0, keepdim=True) % 2)
        cheapest = chosen.abs_().min(0, keepdim=True).indices
        points = torch.where(self._coordinates == cheapest, points * flip, points)
        return E8P(index.to(torch.uint8), (points < 0).T, shift < 0), points.add_(shift)

    def small(self, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        index = _best_rows(self._small_weights, torch.cat([v, self._one.expand(1, v.shape[1])]))
        return index.to(torch.uint8), self._small.gather(1, index.expand(GROUP, -1))
