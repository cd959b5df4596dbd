"""Discovering a model's Linears, blocks and output head, and why a Linear is skipped. Nothing is changed.

A Linear here is an `nn.Linear` or transformers' `Conv1D`.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from gpuopt.models.hf import ACTIVATIONS, declared_heads, has_foreign_forward, is_adapter, is_conv1d, transformers_name
from gpuopt.models.report import summarize
from gpuopt.nn.activation import GELU
from gpuopt.nn.bit import Ternary
from gpuopt.nn.frozen import FrozenLinear
from gpuopt.nn.linear import Quantized
from gpuopt.nn.observers import child_of, plain_class
from gpuopt.ops.activation.function import APPROXIMATIONS
from gpuopt.runtime.checks import FLOAT_DTYPES, is_dtensor
from gpuopt.runtime.compat import FakeTensor

Linears = dict[Any, list[str]]
REPLACED = "its forward has been replaced"


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got {type(model).__name__}")


def own_class(module: nn.Module) -> type[nn.Module]:
    """The module's class, or the one under it if FSDP has made a class for this module alone."""
    bases = type(module).__bases__
    return bases[1] if len(bases) == 2 and bases[0].__name__ == "FSDPModule" else type(module)


def is_fsdp_managed(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def is_tensor_parallel(linear: nn.Module) -> bool:
    """Whether its forward sees a DTensor for a weight. FSDP's do not count, since it gathers them first."""
    return is_dtensor(linear._parameters.get("weight")) and not is_fsdp_managed(linear)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def features_of(linear: Any) -> tuple[int, int]:
    """How many it reads, and how many it writes."""
    return tuple(linear.weight.shape) if is_conv1d(linear) else (linear.in_features, linear.out_features)


def matrix_of(linear: Any) -> torch.Tensor:
    """Its weight as [out_features, in_features]."""
    return linear.weight.t() if is_conv1d(linear) else linear.weight


def activation_of(module: Any) -> str | None:
    """Which of gpuopt's activations the module computes, if any."""
    if type(module) in (nn.GELU, GELU):
        return APPROXIMATIONS.get(module.approximate)
    if type(module) in (nn.SiLU, nn.ReLU):
        return "silu" if type(module) is nn.SiLU else "relu"
    return ACTIVATIONS.get(transformers_name(module) or "")


def find_linears(model: nn.Module) -> Linears:
    """Every Linear in the order of registration, with all the names that it is registered under."""
    found: Linears = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if _is_linear(module):
            found.setdefault(module, []).append(name)
    return found


def find_stacks(module: nn.Module) -> list[list[nn.Module]]:
    """The outermost stacks of blocks: modules that hold Linears, side by side in a container."""
    if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        children = [child_of(child, "_orig_mod") or child for child in module.children()]  # under torch.compile's
        blocks = [child for child in children if not _is_linear(child) and find_linears(child)]
        several = len(blocks) > 1 or not isinstance(module, nn.Sequential)
        kinds = {own_class(block).__name__ for block in blocks}
        # A list may mix kinds of block, as a hybrid model's does. Other containers may as well hold a model's parts.
        alike = len(kinds) == 1 or (isinstance(module, nn.ModuleList) and len(kinds) > 1)
        if several and alike and not isinstance(blocks[0], nn.ModuleList | nn.ModuleDict):  # those are never called
            return [blocks]
    return [stack for child in module.children() for stack in find_stacks(child)]


def guess_heads(model: nn.Module, candidates: list[Any]) -> tuple[list[Any], bool]:
    """Those declared, else any tied to an Embedding, else the last of several Linears. The flag marks the last case."""
    declared = declared_heads(model)
    if declared:
        return [linear for linear in candidates if linear in declared], False
    tables = {
        id(table) for module in model.modules() if isinstance(module, nn.Embedding) for table in module.parameters()
    }
    tied = [linear for linear in candidates if any(id(parameter) in tables for parameter in linear.parameters())]
    return (tied, False) if tied or len(candidates) < 2 else (candidates[-1:], True)


def _is_ordinary(linear: Any) -> bool:
    """Whether the layer's forward will see a plain weight or a DTensor. FSDP gathers its shards into one first."""
    plain = type(linear.weight) in (nn.Parameter, torch.Tensor, FakeTensor) or is_dtensor(linear.weight)
    return plain or is_fsdp_managed(linear)


def skip_reason(linear: Any, names: list[str]) -> str | None:
    """Why this Linear cannot be converted, or None if it can."""
    if isinstance(linear, FrozenLinear):
        return "already frozen" + " and converted" * isinstance(linear, Quantized)
    if isinstance(linear, Quantized):
        return "already an MXLinear (assign to its recipe, or revert the model first)"
    if isinstance(linear, Ternary):
        return "already a BitLinear (revert the model first)"
    if isinstance(linear, NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention reads its weight and never calls it"
    if plain_class(linear) is not nn.Linear and transformers_name(linear) != "Conv1D":
        return f"a subclass with its own behaviour ({type(linear).__name__})"
    if has_foreign_forward(linear):
        return REPLACED
    if not _is_ordinary(linear):
        return f"its weight is a tensor subclass ({type(linear.weight).__name__})"
    if linear.weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {linear.weight.dtype}"
    if is_adapter(names):
        return "a LoRA adapter"
    return None


def match_patterns(
    argument: str, given: str | Iterable[str], model: nn.Module, linears: Linears
) -> dict[nn.Module, str]:
    """The modules that the patterns name, directly or through a module that holds them, each with its reason."""
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    matched: dict[nn.Module, str] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{argument} must hold fnmatch patterns as strings; got {pattern!r}")
        hits = [
            module
            for name, module in model.named_modules(remove_duplicate=False)
            if fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")
        ]
        if not any(module in linears for module in hits):
            known = summarize({names[0]: "The Linears are" for names in linears.values()})[0].strip()
            raise ValueError(f"{argument} pattern {pattern!r} matches no Linear. {known}")
        matched = dict.fromkeys(hits, f"matches {pattern!r}") | matched
    return matched
