"""Fused modules: the patches by which a module runs its children as fused nodes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from gpuopt.models.convert.lora import fuse_later_adapters
from gpuopt.models.convert.patching import Patch
from gpuopt.models.discover import activation_of, own_class
from gpuopt.models.trace.dataflow import record_dataflows
from gpuopt.nn.deferred.call import returned, track
from gpuopt.nn.deferred.scope import Dataflow, Scope
from gpuopt.nn.deferred.value import Deferred, InTuples, resolve
from gpuopt.nn.fusion import fuse, is_fusable
from gpuopt.nn.linear import Projecting
from gpuopt.nn.norm import FusableNorm
from gpuopt.nn.observers import is_unobserved
from gpuopt.runtime.compat import compiles_a_subgraph

Node = tuple[Any, list[Any], str | None]  # a norm, the layers and an activation


class DataflowPatch(Patch):
    """Runs the original forward on tracked inputs, from which it defers what its `Dataflow` names."""

    _wraps = True
    _dataflow: Dataflow | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        flow = self._dataflow
        if flow is None or torch.jit.is_tracing() or not self._is_stock():
            return self._original.forward(self, *resolve(args), **resolve(kwargs))
        tracked, keywords = track(partial(Scope, self, flow.steps), flow.arguments, args, kwargs)
        rotates = torch.compiler.is_compiling() and any([fusion.kind.endswith("rotary") for fusion in flow.fusions])
        if rotates and not compiles_a_subgraph():
            with InTuples():
                return returned(self, self._original.forward(self, *tracked, **keywords))
        return returned(self, self._original.forward(self, *tracked, **keywords))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An earlier release's pickle has no dataflow, so the module is recorded by itself."""
        super().__setstate__(state)
        fuse_later_adapters()  # this process may never call `convert`
        if "_dataflow" not in state:
            parts = [module for module in self.modules() if isinstance(module, DataflowPatch)]
            vars(self)["_dataflow"] = record_dataflows(self, None, parts, recorded_class)[0].get(self)


def recorded_class(module: nn.Module) -> type:
    """That of its twin, which has the patches of layers alone."""
    is_wrapped = isinstance(module, Patch) and module._wraps
    return module._original if is_wrapped else own_class(module)  # type: ignore[return-value]


def _fusable_activation(module: Any) -> str | None:
    return activation_of(module) if isinstance(module, nn.Module) and is_unobserved(module) else None


def _first_run(modules: Sequence[nn.Module]) -> Node:
    """The norm, the layers and the activation of the fused node that these modules begin with, or no layers."""
    norm = modules[0] if is_fusable(modules[0], FusableNorm) else None
    rest = modules if norm is None else modules[1:]
    if rest and is_fusable(rest[0], Projecting):
        activation = _fusable_activation(rest[1]) if len(rest) > 2 and is_fusable(rest[2], Projecting) else None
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
        if isinstance(input, Deferred) and not input.is_free:  # the caller's dataflow has these layers, with its norm
            return self._original.forward(self, input)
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
