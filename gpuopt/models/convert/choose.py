"""Choosing which norms, activations and parents `convert` changes."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn

from gpuopt.models.convert.fused import (
    BlockGraft,
    ReaderGraft,
    SequentialGraft,
    find_run,
)
from gpuopt.models.convert.layers import GELUGraft, NormGraft, find_rule
from gpuopt.models.convert.patching import Graft, become
from gpuopt.models.discover import REPLACED, activation_of
from gpuopt.models.hf import BLOCKS, CROSS_ATTENTION, READERS, transformers_name
from gpuopt.nn.activation import GELU
from gpuopt.nn.hooks import has_own_forward
from gpuopt.nn.norm import FusableNorm, RMSNorm

Change = Callable[[], None]


def choose_leaves(
    modules: dict[str, nn.Module], chosen: Collection[nn.Module]
) -> tuple[dict[str, Change], dict[str, str]]:
    """The change for each norm and GELU that gpuopt's kernels match, and why each other RMSNorm stays.

    Those with no converted layer under their parent stay, since gpuopt's support less than PyTorch's do.
    """
    changes: dict[str, Change] = {}
    reasons = {}
    has_float64 = any(p.dtype == torch.float64 for module in modules.values() for p in module.parameters(False))
    near = {child for parent in modules.values() if _holds(parent, chosen) for child in parent.children()}
    for name, module in modules.items():
        if isinstance(module, Graft | FusableNorm | GELU):
            continue
        outcome: Change | str
        if module not in near:
            outcome = "no layer beside it is converted"
        elif has_float64:
            outcome = "the model holds float64"
        else:
            outcome = _swap(module)
        if not isinstance(outcome, str):
            changes[name] = outcome
        elif "RMSNorm" in type(module).__name__:
            reasons[name] = outcome
    return changes, reasons


def _swap(module: nn.Module) -> Change | str:
    """What gives a norm or a GELU gpuopt's kernel, or why nothing does."""
    if has_own_forward(module):
        return REPLACED
    if type(module) is nn.GELU:
        return partial(become, module, GELU)
    if type(module) is nn.RMSNorm:
        return partial(become, module, RMSNorm, round_before_weight=False, weight_offset=0.0)
    foreign = transformers_name(module)
    if foreign is None:
        return "its class is not known"
    if activation_of(module) in ("gelu", "gelu-tanh"):
        return partial(become, module, GELUGraft)
    if "Norm" in foreign and (rule := find_rule(module)):
        return partial(become, module, NormGraft, _rule=rule)
    return "it does not compute what gpuopt.rms_norm does"


def _holds(parent: nn.Module, layers: Collection[nn.Module]) -> bool:
    return any(module in layers for module in parent.modules())


def _graft_for(name: str, module: nn.Module) -> type[Graft] | None:
    known = transformers_name(module)
    if known in READERS and not name.endswith(CROSS_ATTENTION):
        layers, activation = READERS[known]
        return ReaderGraft if all(hasattr(module, child) for child in (*layers, activation or layers[0])) else None
    if known in BLOCKS:
        return BlockGraft if all(hasattr(module, child) for pair in BLOCKS[known].items() for child in pair) else None
    return SequentialGraft if type(module) is nn.Sequential and _runs(module) else None


def graft_parents(model: nn.Module, modules: dict[str, nn.Module], chosen: Collection[nn.Module]) -> dict[str, str]:
    """Each decides on every call what it can fuse, since hooks and adapters come and go. Returns why any cannot."""
    reasons, blocks = {}, set()
    for name, module in modules.items():
        mixin = None if isinstance(module, Graft) or not _holds(module, chosen) else _graft_for(name, module)
        if mixin is not None and has_own_forward(module):
            reasons[name] = REPLACED
        elif mixin is BlockGraft:
            blocks.add(type(module))
        elif mixin is not None:
            become(module, mixin)
    # Blocks are found by their class, to be sharded, so those that were left alone get the idle graft too.
    for module in [module for module in model.modules() if type(module) in blocks]:
        become(module, BlockGraft)
    return reasons


Node = tuple[nn.Module | None, list[Any], str | None]  # a norm, the layers and an activation


def _runs(sequential: Any) -> list[Node]:
    modules, found = list(sequential), []
    while modules:
        norm, layers, _ = run = find_run(modules)
        found += [run] if layers else []
        modules = modules[max((norm is not None) + 2 * len(layers) - 1, 1) :]
    return found
