"""What a node is made of, and the names of its tensors.

    x, addend                     the input, and what is added to it before any norm
    total, dtotal                 that sum, or else x, as the residual that the node passes on; its gradient
    norm.weight, norm.bias, rstd  those of the norm. A LayerNorm's means follow its rstd
    0.weight, 0.bias, 0.seed      the first projection's parameters, and the seed that rounds its dY
    0.y, 0.dy                     its output, and the gradient of that
    x.columns, 0.weight.rows      a quantized copy's codes. Its scales are x.columns.scale
    0.weight.codes                with 0.weight.scales and any 0.weight.factor, a frozen weight. 0.weight is then absent
    0.A, 0.B, 0.low               an adapter's factors, and its product of the input by A
    dropout.seed                  of all the adapters' masks
    x.amax, 0.weight.amax         each column's amax, where backward makes the column copy. That of x follows any norm
    hidden.amax                   the same of any activation's result

A gradient has the name of its tensor.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from gpuopt.ops.norm.reference import Norm
from gpuopt.quant.recipe import Recipe
from gpuopt.quant.weight import FROZEN_PARTS

Features = tuple[tuple[int, int], ...]  # each weight's shape


class Scaling(NamedTuple):
    """Of an adapter, which adds scale * dropout(x) A^T B^T to its projection's output."""

    scale: float
    dropout: float = 0.0  # less than 1
    shares_mask: bool = False  # with the projection before it, which is the other half of one layer


class Spec(NamedTuple):
    """With an activation, the last projection reads it. It is taken of the first one's output, times any second one's.

    Only a lone projection with no norm and no adapter may leave a product in high precision.
    """

    recipe: Recipe
    dtype: torch.dtype  # of every projection's output
    projections: int = 1
    norm: Norm | None = None
    activation: str | None = None
    residual: str | None = None  # the norm's input is "passed" on as a result, or "added" to an MLP's
    summed: bool = False  # there is an addend. The total is then a result in any case
    formats: tuple[str | None, ...] = ()  # of each projection's weight if that is frozen, unless none is
    adapters: tuple[Scaling | None, ...] = ()  # likewise

    def format(self, index: int) -> str | None:
        return self.formats[index] if self.formats else None

    def adapter(self, index: int) -> Scaling | None:
        return self.adapters[index] if self.adapters else None

    def features(self, shapes: Mapping[str, Sequence[int]]) -> Features:
        """Each weight's shape, given those of forward's inputs."""
        outs = [shapes[f"{i}.weight.codes" if self.format(i) else f"{i}.weight"][0] for i in range(self.projections)]
        return tuple([(out, shapes["x"][-1] if i in self.readers else outs[0]) for i, out in enumerate(outs)])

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
        return index not in self.readers and any([self.trains_reader(needs, n) for n in ("weight", "bias", "A", "B")])

    def trains_reader(self, needs: Collection[str], parameter: str = "weight") -> bool:
        return any([f"{index}.{parameter}" in needs for index in self.readers])

    def reads_hidden(self, needs: Collection[str]) -> bool:
        """Whether backward goes through an activation, or needs its result."""
        last = self.projections - 1
        is_read = self.passes_on(last, needs) or f"{last}.weight" in needs or f"{last}.A" in needs
        return self.activation is not None and is_read

    def made(self, copied: Collection[str]) -> list[str]:
        """What forward returns: the results, then what backward needs.

        `copied` names the tensors that it makes a column copy of, and each amax and low that it writes.
        """
        names = self.outputs[: len(self.results) + self.summed] + [f"{index}.y" for index in range(self.results.start)]
        names += [] if self.norm is None else ["rstd"]
        for name in copied:
            names += [name] if name.endswith((".amax", ".low")) else [f"{name}.columns", f"{name}.columns.scale"]
        return names

    def saved(self, present: Collection[str], needs: Collection[str]) -> list[str]:
        """What backward reads, of forward's inputs and outputs. Of X or a W that is its column copy, or else itself."""

        def columns(name: str) -> list[str]:
            return [f"{name}.columns", f"{name}.columns.scale"] if f"{name}.columns" in present else [name]

        names = columns("x") * self.trains_reader(needs) + ["x"] * self.trains_reader(needs, "A")
        if self.norm is not None and (names or self.passes_on(0, needs)):
            names = ["total" if self.summed else "x", "norm.weight", "norm.bias", "rstd"]
        names += [f"{index}.y" for index in range(self.results.start)] * self.reads_hidden(needs)
        for index in range(self.projections):
            weight, passes_on = f"{index}.weight", self.passes_on(index, needs)
            names += [*columns(weight), *[f"{weight}.{part}" for part in FROZEN_PARTS], f"{index}.A"] * passes_on
            names += [f"{index}.B"] * (passes_on or f"{index}.A" in needs or f"{index}.B" in needs)
            names += [f"{index}.low", f"{index}.seed"]
        names += ["dropout.seed", *[name for name in present if name.endswith(".amax")]]
        return [name for name in dict.fromkeys(names) if name in present]


def needed(inputs: dict[str, torch.Tensor]) -> dict[str, torch.dtype]:
    """The dtype of each gradient that these inputs require. That of x serves an addend too."""
    names = ["x" if name == "addend" else name for name, tensor in inputs.items() if tensor.requires_grad]
    return {name: inputs[name].dtype for name in names}


class Gradients(NamedTuple):
    """What a backward makes."""

    features: Features
    dtypes: tuple[tuple[str, torch.dtype], ...]  # the name and the dtype of each gradient
