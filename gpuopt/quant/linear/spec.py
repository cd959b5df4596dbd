"""What a node is made of, and the names of its tensors.

    x, norm.weight, rstd          the input, and those of any norm
    0.weight, 0.bias, 0.seed      the first projection's parameters, and the seed that rounds its dY
    0.y, 0.dy                     its output, and the gradient of that
    x.columns, 0.weight.rows      a quantized copy's codes. Its scales are x.columns.scale
    x.amax, 0.weight.amax         each column's amax, where backward makes the column copy. That of x follows any norm
    hidden.amax                   the same of any activation's result

A gradient has the name of its tensor.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch

from gpuopt.ops.norm.reference import Norm
from gpuopt.quant.recipe import Recipe


class Spec(NamedTuple):
    """With an activation, the last projection reads it. It is taken of the first one's output, times any second one's.

    Only a lone projection with no norm may leave a product in high precision.
    """

    recipe: Recipe
    dtype: torch.dtype  # of every projection's output
    projections: int = 1
    norm: Norm | None = None
    activation: str | None = None

    @property
    def readers(self) -> range:
        """The projections that read the node's input."""
        return range(self.projections - (self.activation is not None))

    @property
    def results(self) -> range:
        """The projections whose outputs are the node's."""
        return range(0 if self.activation is None else self.projections - 1, self.projections)

    def passes_on(self, index: int, needs: Collection[str]) -> bool:
        """Whether a projection's input has a gradient, if these tensors need theirs."""
        if "x" in needs or "norm.weight" in needs:
            return True
        return index not in self.readers and any([f"{i}.weight" in needs or f"{i}.bias" in needs for i in self.readers])

    def trains_reader(self, needs: Collection[str]) -> bool:
        return any([f"{index}.weight" in needs for index in self.readers])

    def made(self, copied: Collection[str]) -> list[str]:
        """What forward returns: the results, then what backward needs.

        `copied` names the tensors that it makes a column copy of, and each amax that it writes.
        """
        names = [f"{index}.y" for index in (*self.results, *range(self.results.start))]
        names += [] if self.norm is None else ["rstd"]
        for name in copied:
            names += [name] if name.endswith(".amax") else [f"{name}.columns", f"{name}.columns.scale"]
        return names

    def saved(self, present: Collection[str], needs: Collection[str]) -> list[str]:
        """What backward reads, of forward's inputs and outputs. Of X or a W that is its column copy, or else itself."""

        def columns(name: str) -> list[str]:
            return [f"{name}.columns", f"{name}.columns.scale"] if f"{name}.columns" in present else [name]

        names = ["x", "norm.weight", "rstd"] if self.norm is not None else columns("x") * self.trains_reader(needs)
        names += [f"{index}.y" for index in range(self.results.start)]
        for index in range(self.projections):
            names += columns(f"{index}.weight") * self.passes_on(index, needs) + [f"{index}.seed"]
        return [name for name in names if name in present] + [name for name in present if name.endswith(".amax")]


class Gradients(NamedTuple):
    """What a backward makes."""

    features: tuple[tuple[int, ...], ...]  # each weight's shape
    dtypes: tuple[tuple[str, torch.dtype], ...]  # the name and the dtype of each gradient
