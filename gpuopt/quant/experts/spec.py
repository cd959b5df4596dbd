"""What a node of experts is made of, and the names of its tensors.

A row is a pair of a token and an expert that it goes to. Rows are sorted by expert, and those of no expert come last.

    x, y, dy                   the input, the output and its gradient: a row for each token, or else for each row
    ends                       where each expert's rows end
    order                      for each row, its place among the [tokens, choices] of the router. It has that shape
    gains                      what each row's activation is multiplied by
    0.weight, 0.bias, 0.seed   the first projection's parameters, with experts first, and the seed that rounds its dY
    0.y                        its output, if an activation follows
    0.weight.rows              with 0.weight.columns and the scales of both, copies that have been made already
    0.weight.codes             with 0.weight.scales and any 0.weight.factor, a frozen weight. 0.weight is then absent
    0.amax, 0.weight.amax      each expert's amax of each column of its input and its weight, for backward's casts

A gradient has the name of its tensor.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from gpuopt.quant.formats import LOCAL_BLOCK
from gpuopt.quant.recipe import Recipe
from gpuopt.runtime.memory import empty
from gpuopt.runtime.plan import Tensors

Shapes = Mapping[str, Sequence[int]]


class Spec(NamedTuple):
    """One projection, or two with an activation and gains between them. Only a lone projection has a bias."""

    recipe: Recipe
    dtype: torch.dtype  # of every projection's output
    gathers: bool = False  # x is by token
    sums: torch.dtype | None = None  # y is by token, and has this dtype
    activation: str | None = None
    gated: bool = False  # the activation of the first half of the first output is multiplied by the second
    format: str | None = None  # of the weights, if they are frozen
    transposed: int = 0  # a bit for each projection that `is_transposed`. A saved-tensor hook may change the strides

    @property
    def last(self) -> int:
        return int(self.activation is not None)

    def features(self, shapes: Shapes) -> list[tuple[int, int]]:
        """The shape of one expert's weight in each projection."""
        outs = [shapes[f"{i}.weight.codes" if self.format else f"{i}.weight"][1] for i in range(self.last + 1)]
        return list(zip(outs, (shapes["x"][1], outs[0] // (1 + self.gated)), strict=False))

    def passes_on(self, index: int, needs: Collection[str]) -> bool:
        """Whether a projection's input has a gradient, if these tensors need theirs."""
        return "x" in needs or (index == 1 and ("gains" in needs or "0.weight" in needs))


def parts_of(out_features: int, gated: bool) -> int:
    """In dX, gate and up are padded to whole local blocks one by one, since each is cast by itself."""
    return 2 if gated and out_features // 2 % LOCAL_BLOCK else 1


def is_transposed(weight: torch.Tensor, parts: int) -> bool:
    """Whether the kernels are to cast a stack as it lies, with its rows for columns. It needs no amax then."""
    return weight.stride(1) == 1 and weight.stride(2) != 1 and parts == 1


def experts_of(ends: torch.Tensor, rows: int) -> torch.Tensor:
    """Each row's expert, or else the number of experts."""
    return torch.searchsorted(ends, torch.arange(rows, dtype=ends.dtype, device=ends.device), right=True)


def shapes_of(tensors: Tensors) -> Shapes:
    return {name: tensor.shape for name, tensor in tensors.items()}


def count_rows(tensors: Tensors) -> int:
    return tensors["order"].numel() if "order" in tensors else tensors["x"].shape[0]


def allocate_forward(spec: Spec, scanned: Sequence[str], tensors: Tensors, has_amax: bool) -> Tensors:
    """`scanned` names each amax. They are empty on a path that has no use for them."""
    x, rows, features = tensors["x"], count_rows(tensors), spec.features(shapes_of(tensors))
    height = rows if spec.sums is None else tensors["order"].shape[0]
    made = {"y": empty(x, (height, features[-1][0]), spec.sums or spec.dtype)}
    if spec.activation is not None:
        made["0.y"] = empty(x, (rows, features[0][0]), spec.dtype)
    for name in scanned:
        made[name] = empty(x, (tensors["ends"].shape[0] * features[int(name[0])][1] if has_amax else 0,), torch.float32)
    return made


def allocate_backward(needs: Sequence[str], tensors: Tensors) -> Tensors:
    return {name: empty(tensors["dy"], tuple(tensors[name].shape), tensors[name].dtype) for name in needs}
