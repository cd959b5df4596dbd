"""Choosing the norms and activations that `convert` patches, and the modules that it fuses."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import nn

from gpuopt.models.convert.fused import BlockPatch, ProjectionGroupPatch, SequentialPatch, find_runs
from gpuopt.models.convert.layers import GELUPatch, NormPatch, find_rule
from gpuopt.models.convert.patching import Patch, patch
from gpuopt.models.discover import REPLACED, activation_of
from gpuopt.models.hf import BLOCKS, CROSS_ATTENTION, PROJECTION_GROUPS, transformers_name
from gpuopt.nn.activation import GELU
from gpuopt.nn.fusion import has_own_forward
from gpuopt.nn.norm import FusableNorm, RMSNorm

Change = Callable[[], None]


def choose_layer_patches(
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
        if isinstance(module, Patch | FusableNorm | GELU):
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
        return partial(patch, module, GELU)
    if type(module) is nn.RMSNorm:
        return partial(patch, module, RMSNorm, round_before_weight=False, weight_offset=0.0)
    foreign = transformers_name(module)
    if foreign is None:
        return "its class is not known"
    if activation_of(module) in ("gelu", "gelu-tanh"):
        return partial(patch, module, GELUPatch)
    if "Norm" in foreign and (rule := find_rule(module)):
        return partial(patch, module, NormPatch, _rule=rule)
    return "it does not compute what gpuopt.rms_norm does"


def _holds(parent: nn.Module, layers: Collection[nn.Module]) -> bool:
    return any(module in layers for module in parent.modules())


def _patch_for(name: str, module: nn.Module) -> type[Patch] | None:
    known = transformers_name(module)
    if known in PROJECTION_GROUPS and not name.endswith(CROSS_ATTENTION):
        layers, activation = PROJECTION_GROUPS[known]
        children = layers if activation is None else (*layers, activation)
        return ProjectionGroupPatch if all(hasattr(module, child) for child in children) else None
    if known in BLOCKS:
        return BlockPatch if all(hasattr(module, child) for pair in BLOCKS[known].items() for child in pair) else None
    return SequentialPatch if type(module) is nn.Sequential and find_runs(module) else None


def patch_fused_modules(
    model: nn.Module, modules: dict[str, nn.Module], chosen: Collection[nn.Module]
) -> dict[str, str]:
    """Each decides on every call what it can fuse, since hooks and adapters come and go. Returns why any cannot."""
    reasons, blocks = {}, set()
    for name, module in modules.items():
        mixin = None if isinstance(module, Patch) or not _holds(module, chosen) else _patch_for(name, module)
        if mixin is not None and has_own_forward(module):
            reasons[name] = REPLACED
        elif mixin is BlockPatch:
            blocks.add(type(module))
        elif mixin is not None:
            patch(module, mixin)
    # Blocks are found by their class, to be sharded, so those that were left alone get the idle patch too.
    for module in [module for module in model.modules() if type(module) in blocks]:
        patch(module, BlockPatch)
    return reasons
