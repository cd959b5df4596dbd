"""Freezing a layer of experts. Each expert's projection is packed as a Linear's weight is."""

from typing import Any

import torch

from gpuopt.models import discover, hf
from gpuopt.models.convert.experts import FrozenExpertsPatch
from gpuopt.models.convert.patching import UNDO, patch, set_class, unpatch
from gpuopt.nn.experts import MXExperts, stacked_weight, weight_names
from gpuopt.nn.frozen_experts import FrozenExperts, FrozenMXExperts
from gpuopt.nn.observers import Patched
from gpuopt.quant.frozen.layout import PACKINGS, Packing
from gpuopt.quant.frozen.pack import pack
from gpuopt.quant.weight import FROZEN_PARTS
from gpuopt.runtime.checks import is_dtensor
from gpuopt.runtime.plan import Tensors


def shapes_of(experts: Any) -> dict[str, tuple[int, ...]]:
    """Of each stack: its experts, out_features and in_features."""
    if isinstance(experts, FrozenExperts):
        return dict(experts._shapes)
    return {name: tuple(stacked_weight(experts, name).shape) for name in weight_names(experts)}


def experts_skip_reason(experts: Any, names: list[str], packing: Packing) -> str | None:
    """Why these experts cannot be frozen, or None if they can. Frozen ones can be given other parts."""
    if not packing.block:
        formats = [name for name, each in PACKINGS.items() if each.block]
        return f"experts, which freeze only to {', '.join(formats)}"
    if isinstance(experts, FrozenExperts):
        return None
    if hf.is_wrapped_by_peft(names):
        return "PEFT has adapters on its parameters"
    if any(map(is_dtensor, discover.weights_of(experts))) or discover.is_fsdp_managed(experts):
        return "its weight is sharded"
    if not experts._parameters.keys() >= set(weight_names(experts)):
        return "its weight is computed"
    if hf.has_experts_flags(experts):
        if reason := discover.experts_problem(experts):
            return reason
    elif type(experts) is not MXExperts:
        return f"a subclass with its own behaviour ({type(experts).__name__})"
    return "it has no weights" if any(0 in shape for shape in shapes_of(experts).values()) else None


def pack_experts(experts: Any, packing: Packing) -> Tensors:
    """The buffers, by name."""
    buffers: Tensors = {}
    for name in weight_names(experts):
        each = [pack(weight, packing)._asdict() for weight in stacked_weight(experts, name)]
        present = [part for part in FROZEN_PARTS if each[0][part] is not None]
        buffers |= {f"{name}_{part}": torch.stack([parts[part] for parts in each]) for part in present}
    return buffers


def freeze_experts(experts: Any, format: str, buffers: Tensors) -> None:
    """Change experts that have no `experts_skip_reason`. It cannot fail."""
    names = weight_names(experts)
    if not isinstance(experts, FrozenExperts):
        shapes, dtype = shapes_of(experts), experts.down_proj.dtype
        for name in names:
            del experts._parameters[name]
        if isinstance(experts, Patched):
            unpatch(experts)
        if isinstance(experts, MXExperts):
            set_class(experts, FrozenMXExperts)
        else:
            patch(experts, FrozenExpertsPatch)
            experts._register()
        for name in (UNDO, "_recipe", "_copies", "_least_tokens"):  # `revert` leaves them as they are now
            vars(experts).pop(name, None)
        vars(experts).update(_shapes=shapes, _dtype=dtype)
    for key in (f"{name}_{part}" for name in names for part in FROZEN_PARTS):
        experts._buffers.pop(key, None)
    experts._buffers.update(buffers)
    experts.format = format
