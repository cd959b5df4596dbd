"""Choosing the tile and the schedule of Hopper's frozen matmul."""

from dataclasses import dataclass

from gpuopt.quant.frozen.layout import Packing

STEP = 128


@dataclass(frozen=True)
class FrozenPlan:
    """What the kernel is compiled for."""

    packing: Packing
    tokens: int
    rows: int
    weight_slots: int
    input_slots: int
    local: bool
    resident: int = 1
    mode: int = 0

    @property
    def scale_words(self) -> int:
        """That a row has in each step, unless rows share their scales."""
        return STEP // (4 * self.packing.block) if self.packing.block and self.packing.lines == 1 else 0

    @property
    def registers(self) -> int:
        return (240 if self.local and self.tokens * self.rows > 16384 else 232) if self.resident == 1 else 104

    @property
    def loader_registers(self) -> int:
        return (504 if self.resident == 1 else 240) - 2 * self.registers
