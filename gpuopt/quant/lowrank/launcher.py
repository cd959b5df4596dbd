"""Choosing tiles for the low-rank kernels and launching them, as parts of a plan."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gpuopt.ops.norm.reference import Norm
from gpuopt.quant.cast.launcher import prologue_of, sources_of
from gpuopt.quant.cast.request import Cast
from gpuopt.quant.formats import LOCAL_BLOCK
from gpuopt.quant.lowrank import kernels
from gpuopt.quant.lowrank.request import Sum, Thin, padded_rank
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import Launch, Tile
from gpuopt.runtime.memory import cdiv, empty

Tensor = torch.Tensor
_MASK = Tile(1, 256, warps=4)
_MANY_PARTS, _ONE_PART = (8, 16, 16), (1, 128, 16)  # a tile's parts, lines and columns


@dataclass(frozen=True)
class ThinConfig(Tile):
    stages: int = 1
    waves: int = 2  # programs for each SM. More would leave more parts

    def turns(self, height: int, width: int, sms: int) -> int:
        """How many tiles a program takes, one below the other."""
        bands = max(self.waves * sms // max(cdiv(width, self.width), 1), 1)
        return max(cdiv(cdiv(height, self.height), bands), 1)


def choose_thin(device: Device, cast: Cast, is_heavy: bool = False) -> ThinConfig:
    """At least two programs fit an SM, unless it `is_heavy` in registers. That changes only the warps."""
    stages = 1 if device.shared_bytes < 200 * 1024 else 3 if cast.x.itemsize == 2 else 2
    height, waves = (16, 4) if isinstance(cast.prologue, str) else (32, 2)  # an activation reads several matrices
    return ThinConfig(height, LOCAL_BLOCK, warps=8 if is_heavy else 4, stages=stages, waves=waves)


def makes_copies(cast: Cast) -> bool:
    """Whether the pass that makes thin products can write all that this cast asks for."""
    only_rows = not any(copies._replace(rows=None).is_wanted for copies in cast.targets)
    return only_rows and all(encoding.local for encoding in cast.encodings) and not isinstance(cast.prologue, Norm)


def _bands(device: Device, cast: Cast) -> int:
    (height, width), config = cast.x.shape, choose_thin(device, cast)
    return cdiv(height, config.height * config.turns(height, width, device.sms))


def room(device: Device, cast: Cast, thin: Thin) -> Sum:
    """For the parts of a product."""
    count = _bands(device, cast) if thin.transposed else cdiv(cast.x.shape[1], choose_thin(device, cast).width)
    shape = count * thin.out.shape[0], padded_rank(thin.factor.shape[1])
    return Sum(empty(cast.x, shape, torch.float32), thin.out, count, thin.gain)


def multiply(device: Device, cast: Cast, products: Sequence[Sequence[Thin]], sums: Sequence[Sequence[Sum]]) -> None:
    (height, width), sources = cast.x.shape, sources_of(cast)
    kinds = tuple((target, thin.transposed) for target, thins in enumerate(products) for thin in thins)
    pairs = [(thin, each.parts) for both in zip(products, sums, strict=True) for thin, each in zip(*both, strict=True)]
    job = kernels.Job(prologue_of(cast), tuple(copies.encodings for copies in cast.targets), kinds, device.has_fp8)
    widest = max(parts.shape[1] for _, parts in pairs)
    ranks = min(widest, 32)
    config = choose_thin(device, cast, ranks > 16 and sum(transposed for _, transposed in kinds) > 1)
    row_bytes = cast.encodings[0].line_bytes(width) if cast.encodings else 0
    sizes = 16 + width, 16 + row_bytes, *sources[0].stride()
    layouts = tuple((thin.factor.shape[1], *thin.factor.stride(), parts.shape[1]) for thin, parts in pairs)
    scalars = height, config.turns(height, width, device.sms), widest // ranks, sizes, layouts
    programs = _bands(device, cast) * cdiv(width, config.width) * (widest // ranks)
    launch = Launch(
        kernels.thin_kernel, programs, scalars, config.constants(JOB=job, RANKS=ranks, STAGES=config.stages)
    )
    copies = tuple((None,) * 3 if each.rows is None else (*each.rows[:2], None) for each in cast.targets)
    launch(sources, copies, tuple((thin.factor, thin.mask, parts) for thin, parts in pairs))


def add_up(device: Device, sums: Sequence[Sum]) -> None:
    tiles, sizes, first = tuple(_ONE_PART if each.depth is None else _MANY_PARTS for each in sums), [], 0
    for (parts, out, depth, gain), tile in zip(sums, tiles, strict=True):
        programs = cdiv(out.shape[0], tile[1]) * cdiv(out.shape[1], tile[2])
        counts = (16 * number for number in (first, programs, 1 if depth is None else depth, out.shape[0]))
        sizes.append((*counts, parts.shape[1], out.shape[1], *parts.stride(), *out.stride(), float(gain)))
        first += programs
    launch = Launch(kernels.add_parts_kernel, first, (tuple(sizes),), dict(TILES=tiles, num_warps=4))
    launch(tuple((each.parts, each.out) for each in sums))


def draw_mask(device: Device, seed: Tensor, stream: int, threshold: int, mask: Tensor) -> None:
    scalars = mask.numel(), mask.shape[1], stream, threshold
    Launch(kernels.draw_mask_kernel, _MASK.programs(1, mask.numel()), scalars, _MASK.constants())(seed, mask)
