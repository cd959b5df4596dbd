"""When Hopper's frozen matmul is used, and with what tile and schedule, from a model of how long each would take."""

import functools
import math
from dataclasses import dataclass

import torch

from gpuopt.ops.matmul.config import MatmulConfig, Schedule, schedules
from gpuopt.quant.frozen.layout import ROW_MULTIPLE, Packing
from gpuopt.quant.operand import Encoding
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT
from gpuopt.runtime.memory import ALIGNMENT, cdiv, round_up

Sizes = tuple[int, int, int]  # tokens, out-features and in-features
STEP = 128  # of K
_ROWS = 128  # of the weight, in a tile
_MOST_TOKENS, _MOST_IN_FP8 = 1024, 768  # beyond these, a temporary copy of the weight is a small part of the time
TILES = tuple(MatmulConfig(True, tokens, _ROWS, 2 * STEP, stages=0, warps=4, rate=1.0) for tokens in (32, 64, 128, 256))

# In microseconds. Only their ratios matter. The times of a step are from an H200, and the others are estimates.
_DECODE = 0.5  # a step of a tile
_MULTIPLY, _MULTIPLY_FP8 = 2.5e-5, 1.6e-5  # what each row by each token adds to that
_BYTE = 3.8e-7  # of the weight, from memory
_UNIT = 1.0  # starting and ending a unit
_FINISH, _PARTIAL_SUM = 3.0, 2e-6  # the kernel that adds partial sums, and each of those


@dataclass(frozen=True)
class FrozenPlan:
    """What the kernel is compiled for."""

    packing: Packing
    tokens: int
    rows: int
    span: int  # how much of K a slot of the weight has
    weight_slots: int
    scale_words: int  # that each row has in a slot
    input_slot: tuple[int, int]  # its tokens, and how much of K
    input_slots: int
    encoding: Encoding | None  # of x, if that is in FP8
    registers: int  # of a thread that multiplies
    rank: int  # of any low-rank term

    @property
    def local(self) -> bool:
        return self.encoding is not None and self.encoding.local


def _scale_words(packing: Packing, span: int = STEP) -> int:
    return span // (4 * packing.block) if packing.block and packing.lines == 1 else 0


def plan_for(device: Device, packing: Packing, tile: MatmulConfig, encoding: Encoding | None, rank: int) -> FrozenPlan:
    """The rings fill the shared memory that the epilogue leaves, and reach about equally far along K."""
    tokens, local = tile.tile_m, encoding is not None and encoding.local
    span, slot = (STEP, (tokens, STEP // 2)) if encoding is None else (2 * STEP, (min(tokens, 64), 2 * STEP))
    room, words = device.shared_bytes - 64 * _ROWS - 1024, _scale_words(packing, span)
    weight = _ROWS * (span * packing.bits // 8 + 4 * words)  # a slot's bytes
    inputs, per_span = slot[0] * (256 + 4 * local if encoding else 128), tokens * span // math.prod(slot)
    input_slots = min(per_span * room // (weight + per_span * inputs), (room - 3 * STEP * weight // span) // inputs, 8)
    weight_slots = min((room - input_slots * inputs) // weight, 12)
    registers = 240 if local and tokens > 128 else 232
    return FrozenPlan(packing, tokens, _ROWS, span, weight_slots, words, slot, input_slots, encoding, registers, rank)


@functools.lru_cache(PLANS_KEPT)
def choose(device: Device, packing: Packing, sizes: Sizes, fp8: bool) -> tuple[MatmulConfig, Schedule]:
    """What finishes first."""
    M, N, K = sizes

    def estimate(tile: MatmulConfig, schedule: Schedule) -> float:
        area, parts = tile.tile_m * _ROWS, schedule.tail * schedule.splits
        step = _DECODE + area * (_MULTIPLY_FP8 if fp8 else _MULTIPLY)
        kinds = (schedule.whole, K), (parts, schedule.share)
        waves = sum(cdiv(units, device.sms) * (_UNIT + cdiv(length, STEP) * step) for units, length in kinds)
        return max(waves, N * K * packing.bits / 8 * _BYTE) + (_FINISH + parts * area * _PARTIAL_SUM if parts else 0)

    choices = [(tile, schedule) for tile in TILES for schedule in schedules(tile, tile.tiles(1, M, N), K, device.sms)]
    return min(choices, key=lambda choice: estimate(*choice))


def _fits(device: Device, packing: Packing, sizes: Sizes) -> bool:
    """Rows of scales must be whole words, and offsets within a tile of them must fit 32 bits."""
    whole_words = not _scale_words(packing) or round_up(sizes[2], ROW_MULTIPLE) % (4 * packing.block) == 0
    return device.gluon and not packing.is_rotated and whole_words and min(sizes) > 0 and max(sizes) < 2**26


def takes_values(device: Device, packing: Packing, sizes: Sizes, dtype: torch.dtype) -> bool:
    """Of 16-bit inputs. Weights with E8M0 scales can lie beyond float16, so those prefer the plain kernel."""
    fewest = 128 if dtype == torch.float16 and packing.scale == "e8m0" else 16
    is_aligned = dtype.itemsize == 2 and 2 * sizes[2] % ALIGNMENT == 0
    return fewest < sizes[0] <= _MOST_TOKENS and is_aligned and _fits(device, packing, sizes)


def takes_codes(device: Device, packing: Packing, tokens: int, out_features: int, in_features: int) -> bool:
    """Of inputs in E4M3."""
    return packing.block > 0 and tokens <= _MOST_IN_FP8 and _fits(device, packing, (tokens, out_features, in_features))
