"""The adapters' part of the node's passes. With `drop` for the dropout, and `gain` for the scale over what that keeps:

low  = gain drop(X) A^T    Y  += low B^T       dB = dY^T low
dlow = gain dY B           dX += drop(dlow A)  dA = dlow^T drop(X)

The thin products are made where X or dY is cast, and the wide ones in the epilogue of the base's. A mask is drawn again
in backward, and not saved.
"""

from collections.abc import Sequence
from functools import partial

import torch

from gpuopt.quant import lowrank
from gpuopt.quant.cast.request import Cast, Step
from gpuopt.quant.linear.spec import Spec
from gpuopt.quant.lowrank.request import DROP_BITS, DTYPE, Sum, Thin, drop_threshold, padded_rank
from gpuopt.quant.operand import LowRank
from gpuopt.runtime.device import Device
from gpuopt.runtime.memory import cdiv, empty
from gpuopt.runtime.plan import Tensors

Tensor = torch.Tensor


class Adapters:
    """Of one pass, from its `tensors` to what it has `made` room for. A plain projection has no products."""

    def __init__(self, device: Device, spec: Spec, tensors: Tensors, made: Tensors, tokens: int) -> None:
        self.device, self.spec, self.tensors, self.made, self.tokens = device, spec, tensors, made, tokens
        self.terms: dict[int, LowRank] = {}  # what is added to each projection's Y or dX, once `finish` has run
        self._dlows, self._masks = dict[int, Tensor](), dict[int, Tensor]()
        self._draws, self._sums = list[Step](), list[Sum]()

    def cast(self, cast: Cast, *products: Sequence[Thin]) -> list[Step]:
        """Steps that make the cast, and that start these products of each of its targets."""
        steps, sums = lowrank.with_thin(self.device, cast, products)
        steps, self._draws, self._sums = self._draws + steps, [], self._sums + sums
        return steps

    def finish(self) -> list[Step]:
        """Steps that complete all the products and terms that have been started."""
        steps = [partial(lowrank.backend(self.device).add_up, self.device, self._sums)] * bool(self._sums)
        self._sums = []
        return [*steps]

    def of_input(self, index: int) -> list[Thin]:
        """Forward's product."""
        if self.spec.adapter(index) is None:
            return []
        a, b = self.tensors[f"{index}.A"], self.tensors[f"{index}.B"]
        low = self.made[f"{index}.low"] if f"{index}.low" in self.made else self._room(self.tokens, b)
        self._add_term(index, low, b, None)
        return [Thin(a.t(), low, False, self._gain(index), self._mask(index, a.shape[1]))]

    def of_dy(self, index: int) -> list[Thin]:
        """Those that some gradient needs."""
        if self.spec.adapter(index) is None:
            return []
        products, passes_on = [], self.spec.passes_on(index, self.made)
        if passes_on or f"{index}.A" in self.made:
            b = self.tensors[f"{index}.B"]
            dlow = self._dlows[index] = self._room(self.tokens, b)
            products.append(Thin(b, dlow, False, self._gain(index)))
        if passes_on:
            a = self.tensors[f"{index}.A"]
            self._add_term(index, dlow, a.t(), self._mask(index, a.shape[1]))
        if f"{index}.B" in self.made:
            products.append(Thin(self.tensors[f"{index}.low"], self.made[f"{index}.B"], True))
        return products

    def of_saved_input(self, index: int) -> list[Thin]:
        """That of dA, if it is wanted. It reads a product of dY, so a `finish` must come between."""
        if (grad := self.made.get(f"{index}.A")) is None:
            return []
        return [Thin(self._dlows[index], grad.t(), True, 1.0, self._mask(index, grad.shape[1]))]

    def _room(self, lines: int, factor: Tensor) -> Tensor:
        return empty(factor, (lines, padded_rank(factor.shape[1])), DTYPE)

    def _add_term(self, index: int, left: Tensor, factor: Tensor, mask: Tensor | None) -> None:
        right = factor
        if not (factor.dtype == DTYPE and factor.shape[1] == left.shape[1] and factor.is_contiguous()):
            self._sums.append(Sum(factor, right := self._room(factor.shape[0], factor)))
        self.terms[index] = LowRank(left, right, mask)

    def _gain(self, index: int) -> float:
        adapter = self.spec.adapters[index]
        assert adapter is not None
        return adapter.scale / (1 - drop_threshold(adapter.dropout) / 2**DROP_BITS)

    def _mask(self, index: int, width: int) -> Tensor | None:
        adapter = self.spec.adapters[index]
        assert adapter is not None
        stream, threshold = index - adapter.shares_mask, drop_threshold(adapter.dropout)
        if threshold and stream not in self._masks:
            seed = self.tensors["dropout.seed"]
            mask = self._masks[stream] = empty(seed, (self.tokens, cdiv(width, 32)), torch.int32)
            self._draws.append(
                partial(lowrank.backend(self.device).draw_mask, self.device, seed, stream, threshold, mask)
            )
        return self._masks.get(stream)
