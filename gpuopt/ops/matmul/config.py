"""Choosing a matmul kernel, its tile and its schedule, from a model of how long each would take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpuopt.runtime.device import Device
from gpuopt.runtime.memory import cdiv


@dataclass(frozen=True)
class MatmulConfig:
    gluon: bool
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    warps: int
    rate: float  # of a full wave of these tiles on an H100, against the best kernel for 16-bit or for FP8 operands
    tma: bool = False  # of the plain kernel; the Gluon ones always use it
    least_steps: int = 0  # that a tile takes, however short K is
    least_gain: float = 0.0  # the share of the time that splitting a tail must save

    def tiles(self, batch: int, M: int, N: int) -> int:
        return batch * cdiv(M, self.tile_m) * cdiv(N, self.tile_n)

    def constants(self) -> dict[str, int]:
        """What the kernel is launched with."""
        if self.gluon:
            # 168 registers for each of 12 warps fill an SM; the kernel then moves the loader's to the others.
            return dict(STAGES=self.stages, num_warps=self.warps, maxnreg=168)
        tile = dict(TILE_M=self.tile_m, TILE_N=self.tile_n, TILE_K=self.tile_k)
        return dict(tile, num_warps=self.warps, num_stages=self.stages)


class Schedule(NamedTuple):
    """The first `whole` tiles are each one unit of work. The `tail` after them are cut along K, `share` at a time."""

    whole: int
    tail: int
    splits: int
    share: int

    @property
    def units(self) -> int:
        return self.whole + self.tail * self.splits


SIXTEEN_BIT = (
    MatmulConfig(True, 128, 256, 64, stages=4, warps=4, rate=1.0, least_steps=4),
    MatmulConfig(True, 128, 128, 64, stages=6, warps=4, rate=0.85, least_steps=2),
    MatmulConfig(False, 128, 128, 64, stages=3, warps=8, rate=0.78, tma=True),
    MatmulConfig(False, 128, 128, 64, stages=3, warps=8, rate=0.68),
    MatmulConfig(False, 64, 128, 64, stages=4, warps=4, rate=0.6, tma=True),
    MatmulConfig(False, 64, 64, 64, stages=4, warps=4, rate=0.42),
)
# The same bytes in each step, which the tensor cores take at twice the rate.
INT8 = tuple(replace(config, tile_k=2 * config.tile_k, rate=2 * config.rate) for config in SIXTEEN_BIT)
TF32 = (
    MatmulConfig(False, 256, 64, 32, stages=3, warps=8, rate=0.15),
    MatmulConfig(False, 64, 64, 32, stages=3, warps=4, rate=0.1),
)
FLOAT32 = (
    MatmulConfig(False, 128, 128, 16, stages=3, warps=8, rate=0.055),
    MatmulConfig(False, 64, 64, 16, stages=3, warps=4, rate=0.04),
)

# In microseconds on an H100. Only their ratios matter.
_MULTIPLY_ADD = 3.5e-7  # on one SM
_UNIT = 0.3  # starting and ending a unit
_FINISH = 4.0  # the kernel that adds partial sums, before it reads any
_PARTIAL_SUM = 2.8e-6  # writing one and reading it back


def schedules(config: MatmulConfig, tiles: int, K: int, sms: int) -> Iterator[Schedule]:
    """No split, and the splits that spread a last, partly filled wave over more of the device or over a few waves."""
    yield Schedule(tiles, 0, 0, 0)
    tail, steps = tiles % sms, cdiv(K, config.tile_k)
    for waves in (0.25, 0.5, 1, 2, 3, 4):
        splits = min(int(waves * sms) // tail, steps) if tail else 0
        if splits > 1:
            share = cdiv(steps, splits)
            yield Schedule(tiles - tail, tail, cdiv(steps, share), share * config.tile_k)


def estimate(config: MatmulConfig, schedule: Schedule, K: int, sms: int) -> float:
    """Microseconds on an H100."""

    def waves(units: int, length: int) -> float:
        steps = max(cdiv(length, config.tile_k), config.least_steps)
        return cdiv(units, sms) * (_UNIT + area * steps * config.tile_k * _MULTIPLY_ADD / config.rate)

    area, parts = config.tile_m * config.tile_n, schedule.tail * schedule.splits
    finish = _FINISH + parts * area * _PARTIAL_SUM if parts else 0.0
    total = waves(schedule.whole, K) + waves(parts, schedule.share) + finish
    return total / (1 - config.least_gain) if parts else total


def choose_matmul(
    device: Device,
    sizes: Sequence[tuple[int, int, int, int]],
    configs: tuple[MatmulConfig, ...],
    loads_fit: bool,
    stores_fit: bool,
) -> tuple[MatmulConfig, Schedule]:
    """What finishes first, for products of these `sizes` of batch, M, N and K in one launch.

    The flags say which tensors TMA can address. A tail is split only if the products have one K.
    """
    K = max(size[3] for size in sizes)
    choices = [
        (config, schedule)
        for config in configs
        if (device.gluon and loads_fit and stores_fit) or not config.gluon
        if (device.capability >= 90 and loads_fit) or not config.tma
        for schedule in schedules(config, sum(config.tiles(*size[:3]) for size in sizes), K, device.sms)
        if not schedule.tail or all(size[3] == K for size in sizes)
    ]
    return min(choices, key=lambda choice: estimate(choice[0], choice[1], K, device.sms))
