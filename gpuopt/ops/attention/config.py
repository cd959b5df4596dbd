"""Choosing the tiles of attention's three kernels."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuopt.runtime.device import Device
from gpuopt.runtime.memory import cdiv, round_up
from gpuopt.runtime.tma import LARGEST_SIZE


class Sizes(NamedTuple):
    batches: int
    heads: int  # of queries
    group: int  # how many of them share a head of keys
    queries: int
    keys: int

    @staticmethod
    def of(q: Sequence[int], k: Sequence[int]) -> "Sizes":
        return Sizes(q[0], q[1], q[1] // k[1], q[2], k[2])


class Tiling(NamedTuple):
    tile: int  # the tokens that a program holds
    step: int  # those of the other side that it meets at a time
    warps: int
    stages: int
    tma: bool = False
    gluon: bool = False

    @property
    def held(self) -> int:
        """The tokens of a tile that are loaded at once."""
        return self.tile // 2 if self.gluon else self.tile

    def constants(self) -> dict[str, int]:
        if self.gluon:
            return dict(STAGES=self.stages, num_warps=self.warps)
        return dict(TILE=self.tile, STEP=self.step, num_warps=self.warps, num_stages=self.stages)


class Tilings(NamedTuple):
    forward: Tiling
    query_grad: Tiling
    key_grads: Tiling


def _hopper(step: int, stages: int) -> Tiling:
    """Only the kernel of the keys' gradients takes a step other than the tile."""
    return Tiling(128, step, 4, stages, tma=True, gluon=True)


# Each table goes by the widest head that a row serves.
HOPPER = {
    64: Tilings(_hopper(128, 2), _hopper(128, 2), _hopper(128, 4)),
    128: Tilings(_hopper(128, 2), _hopper(128, 2), _hopper(64, 4)),
}
PLAIN_HOPPER = {
    64: Tilings(Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    128: Tilings(Tiling(128, 128, 8, 3, tma=True), Tiling(128, 64, 8, 3, tma=True), Tiling(128, 64, 8, 3, tma=True)),
    256: Tilings(Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3, tma=True), Tiling(64, 64, 8, 2, tma=True)),
}
# These fit in 99 KiB of shared memory, and so on every device.
SMALL = {
    64: Tilings(Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3)),
    128: Tilings(Tiling(128, 64, 8, 2), Tiling(64, 32, 4, 3), Tiling(64, 32, 4, 3)),
    256: Tilings(Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2), Tiling(32, 32, 8, 2)),
}
FLOAT32 = {
    64: Tilings(*[Tiling(64, 32, 4, 2)] * 3),
    128: Tilings(*[Tiling(32, 16, 4, 2)] * 3),
    256: Tilings(*[Tiling(16, 16, 4, 1)] * 3),
}


def choose_tilings(device: Device, sizes: Sizes, width: int, itemsize: int) -> Tilings:
    stats = 2 * sizes.batches * sizes.heads * round_up(sizes.queries, 128)  # Gluon's kernel reads them as one line
    if itemsize == 4:
        table = FLOAT32
    elif device.gluon and width <= max(HOPPER) and stats <= LARGEST_SIZE:
        table = HOPPER
    else:
        table = PLAIN_HOPPER if device.capability == 90 else SMALL
    return next(tilings for widest, tilings in table.items() if width <= widest)


def choose_parts(device: Device, sizes: Sizes) -> int:
    """Into how many parts to cut each group of heads, where its keys' gradients alone would leave the device idle."""
    tiles = sizes.batches * sizes.heads // sizes.group * cdiv(sizes.keys, 128)
    enough = cdiv(3 * device.sms, 2 * tiles)
    return next(parts for parts in range(min(enough, sizes.group), sizes.group + 1) if sizes.group % parts == 0)
