"""Choosing how a matrix is cast, and in what tiles."""

from dataclasses import dataclass

from gpuopt.ops.rows import whole_rows
from gpuopt.quant.cast.blocks import Share
from gpuopt.quant.cast.request import Prologue
from gpuopt.quant.formats import FLOAT, LOCAL_BLOCK
from gpuopt.quant.operand import Encoding
from gpuopt.runtime.launch import Tile
from gpuopt.runtime.memory import cdiv


@dataclass(frozen=True)
class RowsConfig(Tile):
    turns: int = 1  # the most tiles that a program takes, one below the other
    stages: int = 1
    whole: bool = False  # the tile is as wide as the matrix

    def choose_turns(self, height: int, width: int, sms: int) -> int:
        """Each program ends with an atomic for each column, so they are as few as keep the device busy."""
        warps = sms * (16 if self.whole else 48)
        return min(max(cdiv(self.programs(height, width) * self.warps, warps), cdiv(8, self.height)), self.turns)


@dataclass(frozen=True)
class CastConfig(Tile):
    run: int = 1  # adjacent rows that a thread holds
    adjacent: int = 16  # and the most such columns


@dataclass(frozen=True, kw_only=True)
class SquareConfig(CastConfig):
    """The tile is that of the programs that make a square's column copies, `lag` squares after its row copies."""

    rows: RowsConfig
    lag: int

    def square_programs(self, height: int, width: int) -> int:
        each = LOCAL_BLOCK // self.rows.height + LOCAL_BLOCK // self.width
        return (cdiv(height, LOCAL_BLOCK) * cdiv(width, LOCAL_BLOCK) + self.lag) * each


@dataclass(frozen=True)
class StripsConfig(Tile):
    """The tile is a step along a strip of rows. This is one along a strip of columns."""

    column_height: int = 512
    column_width: int = 16


@dataclass(frozen=True)
class BlocksConfig(Tile):
    """A thread holds `along` elements of a contiguous line, or `across` elements of `lines` adjacent strided ones."""

    along: int = 16
    across: int = 16
    lines: int = 4

    def shares(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Share, ...]:
        """For the rows, and for the columns."""
        whole = min(shape) > 0 and shape[0] % self.height == 0 and shape[1] % self.width == 0
        return tuple(
            Share(self.across, self.lines, whole) if step == 1 else Share(self.along, None, whole) for step in strides
        )


STRIPS = StripsConfig(8, 1024, warps=8)
LOCAL_ROWS = RowsConfig(4, LOCAL_BLOCK, warps=1, turns=128, stages=3)  # with the columns' amax
CLEAR = Tile(1024, 1, warps=4)
FOLD_SCALES = Tile(32, 128, warps=4)
PLACE_SCALES = Tile(128, 32, warps=4)


def in_one_launch(height: int, width: int) -> bool:
    """Whether a folded cast is so small that strips of whole lines take the device no longer than tiles do."""
    return height * width <= 2**22 and height <= 2048 and width <= 4096


def choose_rows(width: int, itemsize: int, prologue: Prologue, raises: bool) -> RowsConfig | None:
    """Whole rows, unless that is slower. `raises` says that the columns' amax is wanted too."""
    height, width, warps = whole_rows(max(width, 32), 4096 if raises else 2048, per_thread=32)
    if not raises:
        return RowsConfig(height, width, warps, whole=True)
    if warps > 16 and prologue is None:  # no registers would be left for the maxima
        return None
    fits = width * itemsize <= (2**15 if prologue is None else 2**14)  # twice, in any card's shared memory
    return RowsConfig(height, width, warps, turns=128, stages=3 if fits else 1, whole=True)


def turns_in_groups(tile: Tile, turns: int) -> int:
    """A program stays in one block. Groups do not contend for an amax, so more programs cost little."""
    return min(1 << turns.bit_length() - 1, LOCAL_BLOCK // tile.height, 32)


def choose_square(prologue: Prologue, beside_strips: bool, has_sums: bool, swizzled: bool) -> SquareConfig:
    """It has the warps of the jobs that it shares a launch with."""
    if isinstance(prologue, str):  # bound by arithmetic, some of which a thread repeats for each of its columns
        rows = RowsConfig(16, LOCAL_BLOCK, warps=4, registers=128 if has_sums else 96)
        run = 1 if swizzled else 8  # see `choose_cast`
        return SquareConfig(LOCAL_BLOCK, 16, rows.warps, rows.registers, run=run, adjacent=4, rows=rows, lag=6)
    warps, lag = (STRIPS.warps, 0) if beside_strips else (4, 12)
    return SquareConfig(LOCAL_BLOCK, 32, warps, run=32 // warps, rows=RowsConfig(32, LOCAL_BLOCK, warps), lag=lag)


def choose_scan(encoding: Encoding, prologue: Prologue) -> Tile:
    """An activation's program is one warp, whose rows need no barrier."""
    if encoding.header:
        return BlocksConfig(64, 256, warps=8)
    if isinstance(prologue, str):
        return RowsConfig(2, 256, warps=1, turns=32, stages=3)
    return RowsConfig(*((64, 128) if prologue is None else (32, 128)), 2, 168, turns=1 if prologue is None else 4)


def choose_cast(encoding: Encoding, prologue: Prologue, row_major: bool, packed: bool) -> Tile:
    """`packed` says that the source stays two elements to a register until it is scaled, and so needs fewer."""
    if encoding.format.scale is FLOAT:
        return BlocksConfig(128, 128, warps=4, registers=168, along=32, across=32)
    if encoding.format.is_fp4 and encoding.for_matmul and encoding.format.lines == 1:
        # 64 rows fill a sector of a column's codes. The Hadamard transform and the noise want 32 elements in a thread.
        registers = 128 if not packed else 96 if encoding.stochastic else 80
        return BlocksConfig(64, 128, warps=4, registers=registers, along=32, across=32, lines=2)
    if encoding.format.has_tensor_scale:
        return BlocksConfig(64, 128, warps=4, registers=128)
    if encoding.format.is_fp4:
        return BlocksConfig(*((64, 128) if encoding.for_matmul else (32, 256)), warps=4, registers=128, along=32)
    if encoding.folded:
        return CastConfig(64, 64 if isinstance(prologue, str) else 128, warps=4)
    # These stay one block tall: over shuffled rows, Triton 3.6 gets the maxima of a taller tile's blocks wrong.
    if prologue is not None or not row_major:  # shuffling the rows would scatter the loads
        return CastConfig(32, 64, warps=2)
    return CastConfig(32, 64, warps=2, run=4) if encoding.for_matmul else CastConfig(32, 128, 2, registers=128, run=8)


def choose_expand(source: Encoding) -> Tile:
    return Tile(16, 512, warps=4) if source.format.is_fp4 else Tile(8, 256, warps=4)
