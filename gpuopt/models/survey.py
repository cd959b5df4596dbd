"""Finding a model's Linears and its output head, and telling which Linears can be converted. Nothing is changed."""

import torch
from torch import nn
from torch._subclasses import FakeTensor
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from gpuopt.nn.linear import MXLinear
from gpuopt.runtime.checks import FLOAT_DTYPES


def find_linears(model: nn.Module) -> dict[nn.Linear, list[str]]:
    """Every Linear in the order of registration, with all the names that it is registered under."""
    found: dict[nn.Linear, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear):
            found.setdefault(module, []).append(name)
    return found


def _is_adapter(names: list[str]) -> bool:
    return any(part in ("lora_A", "lora_B") for name in names for part in name.split("."))


def _declared_heads(module: nn.Module) -> set[nn.Module]:
    """What `get_output_embeddings()` names, and all inside it, for each model that a wrapper or a container holds."""
    declare = getattr(module, "get_output_embeddings", None)
    head = declare() if callable(declare) else None
    if isinstance(head, nn.Module):
        return set(head.modules())
    return {head for child in module.children() for head in _declared_heads(child)}


def find_heads(model: nn.Module, linears: dict[nn.Linear, list[str]]) -> list[nn.Linear]:
    """The output heads: those declared, else any tied to an Embedding, else the last of several Linears."""
    candidates = [linear for linear, names in linears.items() if not _is_adapter(names)]
    declared = _declared_heads(model)
    if declared:
        return [linear for linear in candidates if linear in declared]
    tables = {
        id(table) for module in model.modules() if isinstance(module, nn.Embedding) for table in module.parameters()
    }
    tied = [linear for linear in candidates if any(id(parameter) in tables for parameter in linear.parameters())]
    return tied or (candidates[-1:] if len(candidates) > 1 else [])


def _is_ordinary(linear: nn.Linear) -> bool:
    """Whether the layer's forward will see a plain weight. FSDP gathers its shards into one first."""
    plain = type(linear.weight) in (nn.Parameter, torch.Tensor, FakeTensor)
    return plain or getattr(linear, "_is_fsdp_managed_module", False)


def obstacle(linear: nn.Linear, names: list[str]) -> str | None:
    """Why this Linear cannot become an MXLinear, or None if it can."""
    if isinstance(linear, MXLinear):
        return "already an MXLinear (assign to its recipe to change it)"
    if isinstance(linear, NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention reads its weight and never calls it"
    if type(linear) is not nn.Linear:
        return f"a subclass with its own behaviour ({type(linear).__name__})"
    if "forward" in vars(linear):
        return "its forward has been replaced"
    if not _is_ordinary(linear):
        return f"its weight is a tensor subclass ({type(linear.weight).__name__})"
    if linear.weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {linear.weight.dtype}"
    if _is_adapter(names):
        return "a LoRA adapter"
    return None
