"""What a cast is asked for."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from gpuopt.ops.norm.reference import Norm
from gpuopt.quant.groups import Groups
from gpuopt.quant.operand import Encoding, Operand

Tensor = torch.Tensor


class Softmax(NamedTuple):
    """The gradient of a cross-entropy over this many classes, from its logits."""

    classes: int
    smoothed: bool
    capped: bool


Prologue = Norm | Softmax | str | None


class Copies(NamedTuple):
    """Room for what is wanted of a matrix, and the seed of any stochastic rounding.

    `amax` is each column's, in float32. A cast that makes no column copy writes it. A later one that makes a folded
    column copy reads it, and so reads the matrix only once.
    """

    rows: Operand | None = None
    columns: Operand | None = None
    sums: Tensor | None = None  # of each column
    seed: Tensor | None = None
    amax: Tensor | None = None

    @property
    def pair(self) -> tuple[Operand | None, Operand | None]:
        return self.rows, self.columns

    @property
    def encodings(self) -> tuple[Encoding | None, Encoding | None]:
        return self.rows and self.rows.encoding, self.columns and self.columns.encoding

    @property
    def writes_amax(self) -> bool:
        return self.columns is None and self.amax is not None

    @property
    def is_wanted(self) -> bool:
        return self.rows is not None or self.columns is not None or self.sums is not None or self.writes_amax


class NormTensors(NamedTuple):
    """With an `addend`, the norm is of its sum with x, which is written to `total`. That has x's dtype."""

    weight: Tensor | None
    stats: Tensor
    bias: Tensor | None = None
    addend: Tensor | None = None
    total: Tensor | None = None


class Cast(NamedTuple):
    """Write the `targets` of matrix x, or of what a prologue makes of it without that being stored.

    prologue        others                 targets
    None            none                   of x
    a Norm          `NormTensors`          of its result: rows, which writes the stats, or columns, which reads them
    an activation   any factor, any dy     of its result times the factor; then, given dy, of dx and of any dfactor
    a Softmax       what `score` noted     of the gradient. Only kernels take this one

    Only kernels take `groups` too. The copies are then sliced or swizzled, a column has an amax in each group, and the
    sums have a row for each block. An activation's others may go on with a gain for each row of its result, and with
    cleared room for that gain's gradient, as [slices, rows] partial sums.
    """

    x: Tensor
    targets: tuple[Copies, ...]
    prologue: Prologue = None
    others: tuple[Tensor | None, ...] = (None, None)
    groups: Groups | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """That of the matrix in its copies."""
        return self.x.shape[0] if self.groups is None else self.groups.height, self.x.shape[1]

    @property
    def encodings(self) -> list[Encoding]:
        return [encoding for target in self.targets for encoding in target.encodings if encoding is not None]

    @property
    def sums_gains(self) -> bool:
        return self.groups is not None and len(self.others) > 3 and self.others[3] is not None

    def without_copies(self) -> "Cast":
        """The same matrices, for a later step. Any sum has been written by then."""
        x, others = self.x, self.others
        if isinstance(self.prologue, Norm) and (total := NormTensors._make(others).total) is not None:
            x, others = total, NormTensors._make(others)._replace(addend=None, total=None)
        return Cast(x, (Copies(),) * len(self.targets), self.prologue, others)


class Clear(NamedTuple):
    """Zero a vector of 32-bit words, for a later step. The first launch of a cast does it, so one must come before."""

    room: Tensor


Step = Cast | Clear | Callable[[], object]
