"""Choosing the norms and activations that `convert` patches, and the modules that it fuses."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import nn
from torch.nn.utils import parametrize

from gpuopt.models.convert.fused import DataflowPatch, SequentialPatch, find_runs, recorded_class
from gpuopt.models.convert.layers import LAYER_NORM, GELUPatch, NormPatch
from gpuopt.models.convert.norm_rules import find_rule
from gpuopt.models.convert.patching import Patch, patch
from gpuopt.models.convert.recompute import CheckpointPatch
from gpuopt.models.discover import REPLACED, activation_of, find_stacks
from gpuopt.models.hf import has_foreign_forward, is_pretrained
from gpuopt.models.trace.dataflow import record_dataflows
from gpuopt.models.trace.twin import Inputs, unwrapped
from gpuopt.nn.activation import GELU
from gpuopt.nn.linear import Quantized
from gpuopt.nn.mlp import MXMLP
from gpuopt.nn.norm import FusableNorm, RMSNorm
from gpuopt.nn.observers import HARMLESS, has_own_forward, plain_class
from gpuopt.quant.recipe import quantizes_none

Change = Callable[[], None]


def choose_layer_patches(
    modules: dict[str, nn.Module], chosen: Collection[nn.Module]
) -> tuple[dict[str, Change], dict[str, str]]:
    """The change for each norm and GELU that gpuopt's kernels match, and why each other norm stays.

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
        elif _claims_layer_norm(module) or "RMSNorm" in type(module).__name__:
            reasons[name] = outcome
    return changes, reasons


def _claims_layer_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or "LayerNorm" in type(module).__name__


def _swap(module: nn.Module) -> Change | str:
    """What gives a norm or a GELU gpuopt's kernel, or why nothing does."""
    if has_foreign_forward(module):
        return REPLACED
    if type(module) is nn.GELU:
        return partial(patch, module, GELU)
    if type(module) is nn.RMSNorm:
        return partial(patch, module, RMSNorm, round_before_weight=False, weight_offset=0.0)
    if type(module) is nn.LayerNorm:  # a patch, unlike gpuopt's class, can fall back on the original forward
        is_last = len(module.normalized_shape) == 1
        return partial(patch, module, NormPatch, _rule=LAYER_NORM) if is_last else "it normalizes several dimensions"
    if activation_of(module) in ("gelu", "gelu-tanh"):
        return partial(patch, module, GELUPatch)
    if rule := find_rule(module):
        return partial(patch, module, NormPatch, _rule=rule)
    return f"it does not compute what gpuopt.{'layer_norm' if _claims_layer_norm(module) else 'rms_norm'} does"


def _holds(parent: nn.Module, layers: Collection[nn.Module]) -> bool:
    return any(module in layers for module in parent.modules())


def allow_device_hooks(model: nn.Module) -> None:
    """The hook by which a `device_map` moves a module's inputs need not keep it from fusing."""
    for module in model.modules():
        if has_own_forward(module) and not has_foreign_forward(module):
            vars(module)[HARMLESS] = module.forward


def _takes_dataflow(module: nn.Module) -> bool:
    if isinstance(module, Patch):
        return (
            isinstance(module, DataflowPatch | CheckpointPatch)
            and vars(module).get("_gpuopt_inner") is not SequentialPatch
        )
    is_container = type(module).forward in (nn.Module.forward, nn.Sequential.forward) or unwrapped(module) is not module
    return not (
        is_container
        or isinstance(module, Quantized | MXMLP)
        or is_pretrained(module)
        or parametrize.is_parametrized(module)
    )


def patch_fused_modules(
    model: nn.Module, modules: dict[str, nn.Module], chosen: Collection[nn.Module], inputs: Inputs | None
) -> dict[str, str]:
    """Each decides on every call what it can fuse, since hooks and adapters come and go. Returns why any cannot."""
    holders = {module: name for name, module in modules.items() if _holds(module, chosen)}
    for module in holders:
        if type(module) is nn.Sequential and not has_own_forward(module) and find_runs(module):
            patch(module, SequentialPatch)
    flows, stopped = record_dataflows(
        model, inputs, [each for each in holders if _takes_dataflow(each)], recorded_class
    )
    reasons = {holders[module]: reason for module, reason in stopped.items() if module in holders}
    reasons |= {holders[module]: REPLACED for module in flows if has_own_forward(module)}
    # Blocks are found by their class, to be sharded, so those that were left alone get the idle patch too.
    blocks = [block for stack in find_stacks(model) for block in stack]
    kinds = {plain_class(block) for block in blocks if block in flows}
    for module in dict.fromkeys([*flows, *(block for block in blocks if type(block) in kinds)]):
        if not isinstance(module, Patch):
            patch(module, DataflowPatch)
        if isinstance(module, CheckpointPatch):
            module._gpuopt_inner = DataflowPatch
        vars(module)["_dataflow"] = flows.get(module)
    return reasons


def leave_to_the_compiler(model: nn.Module) -> None:
    """Where nothing is quantized, compiled code does without the patches."""
    quantized = {m for m in model.modules() if isinstance(m, Quantized) and not quantizes_none(m.recipe)}
    for parent in model.modules():
        is_plain = not _holds(parent, quantized) and any(isinstance(m, Quantized) for m in parent.modules())
        swapped = [child for child in parent.children() if isinstance(child, NormPatch | GELUPatch)]
        for module in [parent] * isinstance(parent, DataflowPatch) + swapped:
            if is_plain or "_eager_only" in vars(module):
                vars(module)["_eager_only"] = is_plain
