"""Watching a layer of experts. No hook sees its products' operands, so each expert is run again in high precision."""

from collections.abc import Iterator
from dataclasses import astuple, fields
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from gpuopt.models.audit.measure import ProductAudit
from gpuopt.models.audit.probe import Probe, Tap
from gpuopt.models.convert.experts import activation_between, finish_of
from gpuopt.nn.experts import route_of, stacked_weight, weight_names
from gpuopt.quant.experts.function import activated
from gpuopt.quant.recipe import PRODUCTS, Recipe
from gpuopt.runtime.compat import without_modes
from gpuopt.runtime.library import is_in_backward

Tensor = torch.Tensor
_TOKENS = 128  # an expert's are padded with zeros to a multiple of this, so that a GPU has few plans to record


def _padded(matrix: Tensor) -> Tensor:
    return F.pad(matrix.detach(), (0, 0, 0, -len(matrix) % _TOKENS * matrix.is_cuda))


def _operands(
    layer: Any, routing: tuple[Tensor, Tensor], x: Tensor, dy: Tensor | None
) -> Iterator[tuple[int, Tensor, Tensor, Tensor | None]]:
    """For each projection of each busy expert: its index, its X, its W and, given the layer's dY, its own."""
    (choices, weights), names, finish = routing, weight_names(layer), finish_of(layer)
    for number in range(len(layer.down_proj)):
        tokens, slots = torch.where(choices == number)
        if len(tokens) == 0:
            continue
        first, second = (stacked_weight(layer, name)[number].detach() for name in names)
        biases = [getattr(layer, f"{name}_bias")[number].detach() if layer.has_bias else 0 for name in names]
        rows, gains, dys = x[tokens].to(first.dtype), weights[tokens, slots, None], (None, None)
        with torch.set_grad_enabled(dy is not None), torch.autocast(x.device.type, enabled=False), without_modes():
            both = (rows @ first.T + biases[0]).requires_grad_()
            hidden = activated(both, activation_between(layer))
            hidden = (hidden if finish else hidden * gains).to(second.dtype)
            if dy is not None:
                y = hidden @ second.T + biases[1]
                result = finish(y, torch.full_like(tokens, number)) * gains if finish else y
                dys = torch.autograd.grad(result, (both, y), dy[tokens].to(result.dtype))  # type: ignore[assignment]
        yield 0, _padded(rows), first, dys[0]
        yield 1, _padded(hidden), second, dys[1]


def _worse(first: Any, second: Any) -> Any:
    return tuple(map(max, first, second)) if isinstance(first, tuple) else None if first is None else max(first, second)


class ExpertsProbe(Probe):
    """Each projection has its own sums over the experts, and each figure is that of the worse projection."""

    def __init__(self, recipe: Recipe, layer: Any) -> None:
        super().__init__(recipe)
        arithmetic = route_of(layer, recipe).arithmetic(recipe)
        self._projections = [Probe(arithmetic) for _ in range(2)]

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor) -> Tensor | None:
        given = dict(zip(("hidden_states", "top_k_index", "top_k_weights"), args, strict=False)) | kwargs
        x, routing = given["hidden_states"], (given["top_k_index"].clone(), given["top_k_weights"].detach().clone())
        if y.numel() == 0:
            return None
        self.called = True
        for index, rows, weight, _ in () if is_in_backward() else _operands(layer, routing, x.detach(), None):
            self._projections[index].measure("forward", rows, weight)
        if not y.requires_grad:
            return None
        self.awaits_gradient = True
        return Tap.apply(y, partial(self._backward, layer, routing, x.requires_grad), x.detach().to("cpu", copy=True))

    def _backward(self, layer: Any, routing: tuple[Tensor, Tensor], wants_dx: bool, dy: Tensor, x: Tensor) -> None:
        self.got_gradient, trained = True, [getattr(layer, name).requires_grad for name in weight_names(layer)]
        for index, rows, weight, own in _operands(layer, routing, x.to(dy.device), dy):
            assert own is not None
            passes_on = wants_dx or (index == 1 and trained[0])
            self._projections[index].measure_backward(
                weight if passes_on else None, _padded(own), rows if trained[index] else None
            )

    def _found(self) -> dict[str, ProductAudit | str]:
        found: dict[str, ProductAudit | str] = {}
        for product in PRODUCTS:
            each = [results[product] for results in map(Probe._found, self._projections) if product in results]
            if gaps := [result for result in each if isinstance(result, str)]:
                found[product] = gaps[0]
            elif each:
                worse = map(_worse, astuple(each[0]), astuple(each[-1]))  # type: ignore[arg-type]
                found[product] = ProductAudit(**dict(zip((it.name for it in fields(ProductAudit)), worse, strict=True)))
        return found
