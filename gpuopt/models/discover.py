"""Discovering a model's layers, blocks and output head, and why a layer is skipped. Nothing is changed.

A Linear here is an `nn.Linear` or transformers' `Conv1D`. A layer is a Linear, or a module that holds experts.
"""

import gc
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from gpuopt.models import hf
from gpuopt.models.hf import ACTIVATIONS, declared_heads, has_foreign_forward, is_adapter, is_conv1d, transformers_name
from gpuopt.models.report import summarize
from gpuopt.nn.activation import GELU
from gpuopt.nn.bit import Ternary
from gpuopt.nn.experts import Experts, weight_names
from gpuopt.nn.frozen import Frozen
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


def refuse_data_parallel(model: nn.Module, layers: Iterable[Any], verb: str) -> None:
    """Raises if DDP waits for the gradient of one of these layers' weights, which are about to be dropped.

    DDP leaves no mark on what it wraps, so wrappers outside the model are looked for among all objects. Those that
    `gc.freeze` has hidden are missed.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    trained = {id(weight) for layer in layers for weight in weights_of(layer) if weight.requires_grad}

    def is_wrapped() -> bool:
        objects = (*model.modules(), *gc.get_objects())
        wrappers = [each for each in objects if issubclass(type(each), nn.parallel.DistributedDataParallel)]
        return any(
            id(weight) in trained for each in wrappers if "_modules" in vars(each) for weight in each.parameters()
        )

    if trained and is_wrapped():
        gc.collect()  # the wrapper may have been deleted
        if is_wrapped():
            raise ValueError(
                f"model must be {verb} before DistributedDataParallel wraps it, since the weights that DDP trains "
                "would be gone. If training is over, delete the wrapper, destroy the process group or pass a deepcopy "
                "of the module inside"
            )


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_experts(module: nn.Module) -> bool:
    return isinstance(module, Experts) or hf.has_experts_flags(module)


def weights_of(layer: Any) -> list[Any]:
    return [getattr(layer, name, None) for name in (weight_names(layer) if is_experts(layer) else ("weight",))]


def features_of(linear: Any) -> tuple[int, int]:
    """How many it reads, and how many it writes. Of experts, those of their second projection.

    Code that prunes a weight often leaves the attributes as they were, so they count only where it is packed,
    flattened or computed.
    """
    if is_experts(linear):
        rows, columns = getattr(getattr(linear, "down_proj", None), "shape", (0, 0))[-2:]  # any other layout is skipped
        return (rows, columns) if linear.is_transposed else (columns, rows)
    if is_conv1d(linear):
        return tuple(linear.weight.shape)
    weight = linear._parameters.get("weight")
    is_matrix = type(weight) in (nn.Parameter, torch.Tensor) and weight.dim() == 2
    return (weight.shape[1], weight.shape[0]) if is_matrix else (linear.in_features, linear.out_features)


def matrix_of(linear: Any) -> torch.Tensor:
    """Its weight as [out_features, in_features]."""
    return linear.weight.t() if is_conv1d(linear) else linear.weight


def activation_of(module: Any) -> str | None:
    """Which of gpuopt's activations the module computes, if any."""
    if type(module) in (nn.GELU, GELU):
        return APPROXIMATIONS.get(module.approximate)
    if module is nn.functional.silu:
        return "silu"
    if type(module) in (nn.SiLU, nn.ReLU):
        return "silu" if type(module) is nn.SiLU else "relu"
    return ACTIVATIONS.get(transformers_name(module) or "")


def _find(model: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Linears:
    found: Linears = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if is_wanted(module):
            found.setdefault(module, []).append(name)
    return found


def find_linears(model: nn.Module) -> Linears:
    """Every Linear in the order of registration, with all the names that it is registered under."""
    return _find(model, _is_linear)


def find_layers(model: nn.Module) -> Linears:
    """Likewise, with the experts."""
    return _find(model, lambda module: _is_linear(module) or is_experts(module))


def experts_in(model: nn.Module) -> tuple[str, ...]:
    return tuple(names[0] for names in _find(model, is_experts).values())


def uncovered_experts(model: nn.Module) -> list[str]:
    """The parameters that look like stacks of experts, and are no layer's. They hold most of such a model's weights."""
    named = [(name, each) for name, each in model.named_parameters() if not nn.parameter.is_lazy(each)]
    stacks = [name for name, weight in named if "experts" in name and weight.dim() == 3]
    return [name for name in stacks if not is_experts(model.get_submodule(name.rpartition(".")[0]))]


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


def _weight_problem(layer: Any) -> str | None:
    """None if the layer's forward will see plain floats or a DTensor. FSDP gathers its shards into one first."""
    for weight in weights_of(layer):
        if not (
            type(weight) in (nn.Parameter, torch.Tensor, FakeTensor) or is_dtensor(weight) or is_fsdp_managed(layer)
        ):
            return f"its weight is a tensor subclass ({type(weight).__name__})"
        if weight.dtype not in FLOAT_DTYPES:
            return f"its weight is {weight.dtype}"
    return None


def experts_problem(experts: Any) -> str | None:
    """Why gpuopt's node cannot stand in for these experts of transformers, or None if it can."""
    if hf.experts_interface(experts) is None:
        return f"a subclass with its own behaviour ({type(experts).__name__})"
    if has_foreign_forward(experts) and not hf.has_parallel_forward(experts):
        return REPLACED
    if not all(isinstance(weight, torch.Tensor) and weight.dim() == 3 for weight in weights_of(experts)):
        return f"experts in a layout that is not covered: {' and '.join(weight_names(experts))} are not both 3-D"
    if any(is_dtensor(weight) for weight in weights_of(experts)) and not (
        is_fsdp_managed(experts) or hf.has_parallel_forward(experts)
    ):
        return "its weights are DTensors, and transformers has not wrapped its forward"
    return _weight_problem(experts)


def is_converted(layer: nn.Module) -> bool:
    """Whether it has been given a recipe or is ternary. Frozen experts are weight-only until they have one."""
    return isinstance(layer, Quantized | Ternary) or (isinstance(layer, Experts) and "_recipe" in vars(layer))


def skip_reason(linear: Any, names: list[str]) -> str | None:
    """Why this layer cannot be converted, or None if it can."""
    if isinstance(linear, Frozen):
        return "already frozen" + " and converted" * is_converted(linear)
    if isinstance(linear, Experts):
        return "already converted experts (assign to their recipe, or revert the model first)"
    if is_experts(linear):
        return experts_problem(linear)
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
    return _weight_problem(linear) or ("a LoRA adapter" if is_adapter(names) else None)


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
