"""What a node is made of, and the names of its tensors.

    x, addend                     the input, and what is added to it before any norm
    total, dtotal                 that sum, or else x, as the residual that the node passes on; its gradient
    norm.weight, norm.bias, rstd  those of the norm. A LayerNorm's means follow its rstd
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
    residual: str | None = None  # the norm's input is "passed" on as a result, or "added" to an MLP's
    summed: bool = False  # there is an addend. The total is then a result in any case

    @property
    def outputs(self) -> list[str]:
        """The node's results. A total that is x itself is not made."""
        return [f"{index}.y" for index in self.results] + ["total"] * (self.summed or self.residual == "passed")

    @property
    def passes_x(self) -> bool:
        return self.residual == "passed" and not self.summed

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
        if "x" in needs or "norm.weight" in needs or "norm.bias" in needs:
            return True
        return index not in self.readers and any([f"{i}.weight" in needs or f"{i}.bias" in needs for i in self.readers])

    def trains_reader(self, needs: Collection[str]) -> bool:
        return any([f"{index}.weight" in needs for index in self.readers])

    def made(self, copied: Collection[str]) -> list[str]:
        """What forward returns: the results, then what backward needs.

        `copied` names the tensors that it makes a column copy of, and each amax that it writes.
        """
        names = self.outputs[: len(self.results) + self.summed] + [f"{index}.y" for index in range(self.results.start)]
        names += [] if self.norm is None else ["rstd"]
        for name in copied:
            names += [name] if name.endswith(".amax") else [f"{name}.columns", f"{name}.columns.scale"]
        return names

    def saved(self, present: Collection[str], needs: Collection[str]) -> list[str]:
        """What backward reads, of forward's inputs and outputs. Of X or a W that is its column copy, or else itself."""

        def columns(name: str) -> list[str]:
            return [f"{name}.columns", f"{name}.columns.scale"] if f"{name}.columns" in present else [name]

        normed = ["total" if self.summed else "x", "norm.weight", "norm.bias", "rstd"]
        names = normed if self.norm is not None else columns("x") * self.trains_reader(needs)
        names += [f"{index}.y" for index in range(self.results.start)]
        for index in range(self.projections):
            names += columns(f"{index}.weight") * self.passes_on(index, needs) + [f"{index}.seed"]
        return [name for name in names if name in present] + [name for name in present if name.endswith(".amax")]


def needed(inputs: dict[str, torch.Tensor]) -> dict[str, torch.dtype]:
    """The dtype of each gradient that these inputs require. That of x serves an addend too."""
    names = ["x" if name == "addend" else name for name, tensor in inputs.items() if tensor.requires_grad]
    return {name: inputs[name].dtype for name in names}


class Gradients(NamedTuple):
    """What a backward makes."""

    features: tuple[tuple[int, ...], ...]  # each weight's shape
    dtypes: tuple[tuple[str, torch.dtype], ...]  # the name and the dtype of each gradient
