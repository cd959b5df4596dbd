"""Nodes with adapters, and the same arithmetic with each adapter spelled out in PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

import gpuopt
from gpuopt.models.freeze import freeze_layer
from gpuopt.quant.cast import draw_seed
from gpuopt.quant.frozen.layout import PACKINGS, Packed, part_types
from gpuopt.quant.linear.function import try_fused
from gpuopt.quant.linear.node import Adapter
from gpuopt.quant.linear.spec import Scaling
from gpuopt.quant.lowrank import reference
from gpuopt.quant.lowrank.request import drop_threshold
from tests.oracle import relative_error
from tests.quant.nodes import Node, step


def mask_of(seed, stream, probability, shape):
    words = torch.empty(shape[0], (shape[1] + 31) // 32, dtype=torch.int32, device=seed.device)
    reference.draw_mask(None, seed, stream, drop_threshold(probability), words)
    return words


class Adapted(Node):
    """A rank of 0 is no adapter. Each adds about as much as its base gives, which is not trained."""

    def __init__(self, recipe, ranks, format=None, dropout=0.0, **kind):
        super().__init__(recipe, **kind)
        self.requires_grad_(False)
        self.ranks, self.dropout = ranks, dropout
        pairs = list(zip(self.layers, ranks, strict=False))
        self.a = nn.ParameterList(torch.randn(rank, x.in_features) / x.in_features**0.5 for x, rank in pairs)
        self.b = nn.ParameterList(torch.randn(x.out_features, rank) / max(rank, 1) ** 0.5 for x, rank in pairs)
        if format is not None:
            self.layers = nn.ModuleList(frozen(layer, format) for layer in self.layers)

    def scale(self, index):
        return 0.5 + index / 4

    def forward(self, x):
        layers = [layer._projection() for layer in self.layers]
        for i, rank in enumerate(self.ranks[: len(layers)]):
            if rank:
                adapter = Adapter(self.a[i], self.b[i], Scaling(self.scale(i), self.dropout))
                layers[i] = layers[i]._replace(adapter=adapter)
        return tuple(try_fused(x, layers, self.activation, None if self.norm is None else self.norm._fused_form(x)))

    def one_by_one(self, x):
        seed = draw_seed(x.device)

        def project(index, x):
            y, kept = self.layers[index](x), x.flatten(0, -2).float()
            if not self.ranks[index]:
                return y
            kept = reference.masked(kept, mask_of(seed, index, self.dropout, kept.shape)) / (1 - self.dropout)
            added = F.linear(F.linear(kept, self.a[index].float()), self.b[index].float()) * self.scale(index)
            return (y + added.view(y.shape)).to(y.dtype)

        x, count = x if self.norm is None else self.norm(x), len(self.layers)
        if self.activation is None:
            return tuple(project(index, x) for index in range(count))
        gate = project(0, x)
        up = project(1, x) if count == 3 else torch.ones_like(gate)
        return (project(count - 1, gpuopt.swiglu(gate, up, activation=self.activation)),)


def frozen(layer, format):
    recipe = layer.recipe
    if layer.weight.is_meta:
        types = part_types(PACKINGS[format], *layer.weight.shape).items()
        parts = {name: torch.empty(size, dtype=kind, device="meta") for name, (kind, size) in types}
        freeze_layer(layer, format, Packed(**parts), False)
    else:
        gpuopt.freeze(layer, format, include_head=True)
    gpuopt.convert(layer, recipe, include_head=True)
    return layer


def compare(node, x, **options):
    """The factors' operands are bfloat16. In an MLP that moves some roundings to FP8, each by a whole step."""
    found, expected = step(node, node, x, **options), step(node, node.one_by_one, x, **options)
    for index, (actual, true) in enumerate(zip(found, expected, strict=True)):
        assert (actual is None) == (true is None), index
        if actual is not None:
            assert (actual.dtype, actual.shape) == (true.dtype, true.shape), index
            assert relative_error(actual, true) < (0.007 if node.activation is None else 0.035), index
    return found
