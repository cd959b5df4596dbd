"""When Hopper's frozen matmul is used, and with what tile and schedule, from a model of how long each would take."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpuopt.ops.matmul.config import MatmulConfig, Schedule, schedules
from gpuopt.quant.frozen.layout import ROW_MULTIPLE, Packing
from gpuopt.quant.operand import Encoding
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT
from gpuopt.runtime.memory import ALIGNMENT, cdiv, round_up

Sizes = tuple[int, int, int]  # tokens, out-features and in-features
STEP = 128  # of K


def _tile(tokens: int, rows: int) -> MatmulConfig:
    return MatmulConfig(True, tokens, rows, STEP, stages=0, warps=4, rate=1.0)


TILES = (_tile(32, 128), _tile(64, 128), _tile(128, 128), _tile(256, 128))
FP8_TILES = TILES


@dataclass(frozen=True)
class FrozenPlan:
    """What the kernel is compiled for."""

    packing: Packing
    tokens: int
    rows: int
    weight_slots: int
    input_slots: int
    local: bool  # x has a scale for each 256 of K
    resident: int = 1
    mode: int = 0

    @property
    def scale_words(self) -> int:
        return _scale_words(self.packing)

    @property
    def registers(self) -> int:
        return (240 if self.local and self.tokens * self.rows > 16384 else 232) if self.resident == 1 else 104

    @property
    def loader_registers(self) -> int:
        return (504 if self.resident == 1 else 240) - 2 * self.registers


class Choice(NamedTuple):
    tile: MatmulConfig
    schedule: Schedule
    microseconds: float


def _scale_words(packing: Packing) -> int:
    """That a row has in each step, unless rows share their scales."""
    return STEP // (4 * packing.block) if packing.block and packing.lines == 1 else 0


def plan_for(device: Device, packing: Packing, tile: MatmulConfig, encoding: Encoding | None) -> FrozenPlan:
    """The rings fill the shared memory that the epilogue leaves, and reach about equally far along K."""
    tokens, rows, local = tile.tile_m, tile.tile_n, encoding is not None and encoding.local
    room = device.shared_bytes - 128 * rows - 2048
    weight_bytes, input_bytes = (
        rows * (STEP * packing.bits // 8 + 4 * _scale_words(packing)),
        tokens * (128 + 4 * local),
    )
    per_step = 2 if encoding is None else 1
    input_slots = min(
        per_step * room // (weight_bytes + per_step * input_bytes), (room - 3 * weight_bytes) // input_bytes, 8
    )
    weight_slots = min((room - input_slots * input_bytes) // weight_bytes, 12)
    return FrozenPlan(packing, tokens, rows, weight_slots, input_slots, local, 1, int(encoding is None))


def _estimate(
    device: Device, packing: Packing, sizes: Sizes, fp8: bool, tile: MatmulConfig, schedule: Schedule
) -> float:
    _, N, K = sizes
    area, parts = tile.tile_m * tile.tile_n, schedule.tail * schedule.splits
    step = max(area * (2.6e-5 if fp8 else 4.2e-5), tile.tile_n * 3.3e-3)

    def waves(units: int, length: int) -> float:
        return cdiv(units, device.sms) * (1.0 + cdiv(length, STEP) * step)

    reading = N * K * packing.bits / 8 / 2.6e6
    return (
        6
        + max(waves(schedule.whole, K) + waves(parts, schedule.share), reading)
        + (3 + parts * area * 2e-6 if parts else 0)
    )


@functools.lru_cache(PLANS_KEPT)
def choose(device: Device, packing: Packing, sizes: Sizes, fp8: bool) -> Choice:
    choices = [
        Choice(tile, schedule, _estimate(device, packing, sizes, fp8, tile, schedule))
        for tile in (FP8_TILES if fp8 else TILES)
        for schedule in schedules(tile, tile.tiles(1, *sizes[:2]), sizes[2], device.sms)
    ]
    return min(choices, key=lambda choice: choice.microseconds)


def _fits(device: Device, packing: Packing, sizes: Sizes) -> bool:
    """Rows of scales must be whole words, and offsets within a tile of them must fit 32 bits."""
    whole_words = not _scale_words(packing) or round_up(sizes[2], ROW_MULTIPLE) % (4 * packing.block) == 0
    return device.gluon and not packing.is_rotated and whole_words and 0 < min(sizes) and max(sizes) < 2**26


def takes_values(device: Device, packing: Packing, sizes: Sizes, dtype: torch.dtype) -> bool:
    if (
        not 16 < sizes[0] <= 1024
        or dtype.itemsize != 2
        or 2 * sizes[2] % ALIGNMENT
        or not _fits(device, packing, sizes)
    ):
        return False
    return not (dtype == torch.float16 and packing.scale == "e8m0" and sizes[0] <= 128)


def takes_codes(device: Device, packing: Packing, tokens: int, out_features: int, in_features: int) -> bool:
    return bool(packing.block) and _fits(device, packing, (tokens, out_features, in_features)) and tokens <= 1024
