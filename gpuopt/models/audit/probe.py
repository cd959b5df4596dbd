"""Watching a layer during a step, and measuring each product as soon as its operands exist."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from gpuopt.models.audit.measure import ProductAudit, Tally
from gpuopt.models.discover import matrix_of
from gpuopt.quant.recipe import PRODUCTS, Recipe
from gpuopt.runtime.compat import without_modes
from gpuopt.runtime.library import is_in_backward
from gpuopt.runtime.memory import as_matrix

Tensor = torch.Tensor


class Probe:
    """A forward hook for one layer, with the figures that it has gathered."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.called = self.awaits_gradient = self.got_gradient = False
        self._tallies: dict[str, Tally] = {}

    def __call__(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor) -> Tensor | None:
        x = args[0] if args else next(iter(kwargs.values()))
        if x.is_nested:
            raise TypeError(
                "audit cannot read a nested tensor (for nn.TransformerEncoder, set use_nested_tensor=False)"
            )
        if x.numel() == 0 or y.numel() == 0:
            return None
        weight = matrix_of(layer)
        wants_dw, weight = weight.requires_grad, weight.detach()
        self.called = True
        if not is_in_backward():
            self.measure("forward", as_matrix(x.detach()), weight)
        if not y.requires_grad:
            return None
        self.awaits_gradient = True
        # A copy, because the model may go on to write X. On the host, it takes none of a GPU's memory.
        kept = as_matrix(x.detach()).to("cpu", copy=True) if wants_dw and self.recipe.weight_grad else None
        return Tap.apply(y, partial(self.measure_backward, weight if x.requires_grad else None), kept)

    def measure_backward(self, weight: Tensor | None, dy: Tensor, x: Tensor | None) -> None:
        self.got_gradient = True
        if weight is not None:
            self.measure("input_grad", dy, weight.T)
        if x is not None:
            self.measure("weight_grad", dy.T, x.T)

    def measure(self, product: str, a: Tensor, b: Tensor) -> None:
        if getattr(self.recipe, product) is not None:
            # Out of reach of autocast, and of dispatch modes: a selective checkpoint's would replay these products.
            with torch.no_grad(), torch.autocast(a.device.type, enabled=False), without_modes():
                self._tallies.setdefault(product, Tally(product, self.recipe)).add(a, b.to(a.device))

    def _found(self) -> dict[str, ProductAudit | str]:
        return {product: self._tallies[product].result() for product in PRODUCTS if product in self._tallies}

    def results(self) -> tuple[dict[str, ProductAudit], str | None]:
        """The figures of each product that has them, and what kept any other from being measured."""
        found = self._found()
        gaps = [f"{product} {result}" for product, result in found.items() if isinstance(result, str)]
        if not self.called:
            gaps.append("never called")
        elif self.awaits_gradient and not self.got_gradient:
            gaps.append("no gradient arrived")
        figures = {product: result for product, result in found.items() if not isinstance(result, str)}
        return figures, ", ".join(gaps) or None


class Tap(torch.autograd.Function):
    """Passes Y on, and measures dY and X. A tensor hook would be lost if Y is a view that is then written."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, measure: Callable[..., None], x: Tensor | None) -> Tensor:
        ctx.save_for_backward(x)  # so that it is freed after use, and a checkpoint holds none
        ctx.set_materialize_grads(False)
        ctx.measure = measure
        return y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, None, None]:
        if dy is not None:
            ctx.measure(as_matrix(dy.detach()), *ctx.saved_tensors)
        return dy, None, None
