"""Fused modules: the patches by which a module runs its children as fused nodes.

A module of transformers still runs its own forward, whose details change with each release. It runs on a proxy
whose fused children only hand back results. What is never written in high precision is a `Pending`, so a forward
that does anything else with it raises.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from gpuopt.models.convert.patching import Patch, Proxy
from gpuopt.models.discover import activation_of
from gpuopt.models.hf import BLOCKS, PROJECTION_GROUPS
from gpuopt.nn.fusion import fuse, is_fusable, is_unobserved
from gpuopt.nn.linear import Quantized
from gpuopt.nn.norm import FusableNorm

Tensor = torch.Tensor
Node = tuple[nn.Module | None, list[Any], str | None]  # a norm, the layers and an activation


class Pending:
    """A result that a fused node computes later: `norm` of x, or what lies inside an MLP."""

    def __init__(self, norm: nn.Module | None, x: Tensor) -> None:
        self.norm, self.x, self.shape = norm, x, x.shape

    def __mul__(self, other: object) -> "Pending":
        return self if other is self else self.__getattr__("__mul__")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"this release of transformers uses {name!r} of a tensor that gpuopt fuses away; convert with fuse=False"
        )


def _unchanged(x: Any) -> Any:
    return x


def _answer(source: Any, result: Tensor, layer: nn.Module, x: Any) -> Tensor:
    return result if x is source else layer(x)


def _fusable_activation(module: Any) -> str | None:
    return activation_of(module) if isinstance(module, nn.Module) and is_unobserved(module) else None


def projections_of(group: Any) -> tuple[tuple[str, ...], str | None]:
    """The names of the layers that a patched attention or MLP offers to a node now, and the activation among them."""
    names, child = PROJECTION_GROUPS[group._original.__name__]
    if child is None:
        return names, None
    activation = _fusable_activation(getattr(group, child))
    return names if activation else names[:-1], activation  # without it, the first layers still share their input


def deferred_norms(block: Any) -> dict[str, str]:
    """The names of the norms that a patched block leaves to a child now, each with that child's."""
    return {
        norm: group
        for norm, group in BLOCKS[block._original.__name__].items()
        if is_fusable(getattr(block, norm), FusableNorm) and is_fusable(getattr(block, group), ProjectionGroupPatch)
    }


class ProjectionGroupPatch(Patch):
    """An attention or an MLP, whose projections read the same input."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        source = args[0] if args else kwargs.get("hidden_states")
        if source is None:
            return self._original.forward(self, *args, **kwargs)
        norm, x = (source.norm, source.x) if isinstance(source, Pending) else (None, source)
        names, activation = projections_of(self)
        layers = [getattr(self, name) for name in names]
        x, outputs = fuse(x, norm, layers, activation)

        proxy: Any = self
        if outputs is None:
            source = x
        else:
            source = x if norm is None and activation is None else Pending(None, x)
            answering = zip(names[-len(outputs) :], outputs, layers[-len(outputs) :], strict=True)
            replaced: dict[str, Any] = {name: partial(_answer, source, y, layer) for name, y, layer in answering}
            if activation is not None:
                inner = (*names[:-1], PROJECTION_GROUPS[self._original.__name__].activation or "")
                replaced.update({name: _unchanged for name in inner})
            proxy = Proxy(self, **replaced)
        if args:
            return self._original.forward(proxy, source, *args[1:], **kwargs)
        return self._original.forward(proxy, **{**kwargs, "hidden_states": source})


class BlockPatch(Patch):
    """Leaves each norm to the child that reads it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        replaced = {name: partial(Pending, getattr(self, name)) for name in deferred_norms(self)}
        return self._original.forward(Proxy(self, **replaced), *args, **kwargs)


def _first_run(modules: Sequence[nn.Module]) -> Node:
    """The norm, the layers and the activation of the fused node that these modules begin with, or no layers."""
    norm = modules[0] if is_fusable(modules[0], FusableNorm) else None
    rest = modules if norm is None else modules[1:]
    if rest and is_fusable(rest[0], Quantized):
        activation = _fusable_activation(rest[1]) if len(rest) > 2 and is_fusable(rest[2], Quantized) else None
        if activation is not None:
            return norm, [rest[0], rest[2]], activation
        if norm is not None:
            return norm, [rest[0]], None
    return None, [], None


def find_runs(sequential: Any) -> list[Node]:
    modules, found = list(sequential), []
    while modules:
        norm, layers, _ = run = _first_run(modules)
        found += [run] if layers else []
        modules = modules[max((norm is not None) + 2 * len(layers) - 1, 1) :]
    return found


class SequentialPatch(Patch):
    def forward(self, input: Any) -> Any:
        modules: list[Any] = list(self._modules.values())
        while modules:
            norm, layers, activation = _first_run(modules)
            outputs = None
            if layers:
                input, outputs = fuse(input, norm, layers, activation)
                modules = modules if norm is None else modules[1:]
            if outputs is None:
                input, modules = modules[0](input), modules[1:]
            else:
                input, modules = outputs[0], modules[2 * len(layers) - 1 :]
        return input


def find_nodes(model: nn.Module) -> dict[str, list[Node]]:
    """What each fused module would run as one node now, if its layers allow."""
    norms = {
        getattr(module, group): getattr(module, norm)
        for module in model.modules()
        if isinstance(module, BlockPatch)
        for norm, group in deferred_norms(module).items()
    }
    nodes = {}
    for name, module in model.named_modules():
        if isinstance(module, ProjectionGroupPatch):
            children, activation = projections_of(module)
            nodes[name] = [(norms.get(module), [getattr(module, child) for child in children], activation)]
        elif isinstance(module, SequentialPatch) or vars(module).get("_gpuopt_inner") is SequentialPatch:
            nodes[name] = find_runs(module)
    return nodes
