"""`load`: giving a model what `save` wrote. All is checked and allocated before anything changes."""

import os
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gpuopt.models.convert.layers import make_ternary
from gpuopt.models.convert.loss import HeadPatch
from gpuopt.models.discover import (
    check_model,
    features_of,
    find_layers,
    find_linears,
    is_experts,
    refuse_data_parallel,
    skip_reason,
    weights_of,
)
from gpuopt.models.freeze import adjust_surroundings, freeze_layer, freeze_skip_reason
from gpuopt.models.freeze.experts import experts_skip_reason, freeze_experts, shapes_of
from gpuopt.models.io.file_format import Contents, Layer, Stacks, read
from gpuopt.models.io.staging import check_path
from gpuopt.models.io.state import Slot, modules_of, qualify, slots_of, some, tied_names
from gpuopt.models.trace.initialize import initial_buffers
from gpuopt.nn.bit import Ternary
from gpuopt.nn.experts import weight_names
from gpuopt.nn.frozen import Frozen
from gpuopt.quant.frozen.layout import PACKINGS, Packed
from gpuopt.runtime.checks import FLOAT_DTYPES

Tensor = torch.Tensor


class _Target(NamedTuple):
    """A layer that the file has frozen."""

    saved: Layer | Stacks
    names: list[str]


def load(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Freeze the layers that were frozen in a saved model, and give the model the saved values, in place.

    Tensors keep their dtype and device, as with `load_state_dict`. Those on the meta device arrive on the CPU in their
    saved dtype, so the full weights need never exist. Non-persistent buffers there are computed from the model's own
    configuration if it is one of transformers'; any others come from the file, with a warning. A Linear that was saved
    as a `BitLinear` becomes one. If this raises, the model is unchanged.

    Args:
        model: Of the saved model's architecture: newly built, on any device, or frozen already.
        path: A file that `save` wrote, with this release or an earlier one.

    Raises:
        ValueError: The file is truncated, damaged, foreign, of a newer version, or of another architecture.
    """
    check_model(model)
    path = check_path("path", path)
    slots = slots_of(model)
    with torch.inference_mode(False), torch.no_grad():  # a backward must be able to save what is loaded
        contents = read(path)
        targets = _find_targets(model, contents)
        # A layer that has its format already keeps its buffers, which a CUDA graph may know by address.
        changed = {
            layer: target
            for layer, target in targets.items()
            if not isinstance(layer, Frozen) or layer.format != target.saved.format
        }
        if changed and any(isinstance(module, DistributedDataParallel) for module in model.modules()):
            raise ValueError("model must be loaded before DistributedDataParallel wraps it, since its tensors change")
        refuse_data_parallel(model, changed, "loaded")
        ternary = _find_ternary(model, contents)
        kept = _match_slots(slots, changed, contents)
        parts = {layer: _parts(layer, target, contents) for layer, target in changed.items()}
        copies, replacements = _values(kept, contents)
        replacements += _transient_values(model, slots, contents)

    with torch.inference_mode():  # in which any tensor can be written. Nothing raises from here on
        for tensor, value in copies:
            tensor.copy_(value)
    for layer, (saved, _) in targets.items():
        weight = weights_of(layer)[0]
        dtype = getattr(torch, saved.dtype) if weight.is_meta else weight.dtype
        if isinstance(saved, Layer):
            if layer in changed:
                freeze_layer(layer, saved.format, Packed(**parts[layer]), saved.rounds_tokens)
            layer.rounds_tokens = saved.rounds_tokens
        elif layer in changed:
            freeze_experts(layer, saved.format, parts[layer])
        layer._dtype = dtype
    for layer in ternary:
        make_ternary(layer)
    for (module, key, _), value in replacements:
        (module._parameters if key in module._parameters else module._buffers)[key] = value  # type: ignore[assignment]
    adjust_surroundings(model)


def _mismatch(contents: Contents, problem: str) -> ValueError:
    return ValueError(f"model must have the architecture that was saved in {contents.path}; {problem}")


def _find_targets(model: nn.Module, contents: Contents) -> dict[Any, _Target]:
    names: dict[Any, list[str]] = {layer: [] for layer in find_layers(model)}
    for name, module in modules_of(model):
        if module in names:
            names[module].append(name)
    kinds = {name: Stacks if is_experts(layer) else Layer for layer, group in names.items() for name in group}
    for kind, word in ((Layer, "Linear"), (Stacks, "experts")):
        if absent := [
            name for name, saved in contents.layers.items() if type(saved) is kind and kinds.get(name) is not kind
        ]:
            raise _mismatch(contents, f"it has no {word} at {some(sorted(absent))}")
    targets = {}
    for layer, group in names.items():
        saved, shown = contents.layers.get(group[0]) if group else None, some(group)
        if any(contents.layers.get(name) != saved for name in group):
            raise _mismatch(contents, f"{shown} are one layer in the model, and differ in the file")
        if saved is None:
            if isinstance(layer, Frozen):
                raise _mismatch(contents, f"{shown} is frozen in the model, and not in the file")
            continue
        if (reason := _obstacle(layer, group, saved)) is not None:
            raise _mismatch(contents, f"{shown} cannot be frozen to {saved.format}: {reason}")
        shape: object = list(features_of(layer)[::-1])
        wanted = saved.shapes if isinstance(saved, Stacks) else [saved.out_features, saved.in_features]
        if isinstance(saved, Stacks):
            shape = {name: list(sizes) for name, sizes in shapes_of(layer).items()}
        if shape != wanted:
            raise _mismatch(contents, f"the weight of {shown} has shape {shape} in the model, and {wanted} in the file")
        targets[layer] = _Target(saved, group)
    return targets


def _find_ternary(model: nn.Module, contents: Contents) -> list[nn.Module]:
    """The Linears that are to become `BitLinear`s. Raises if the model has one too many."""
    if contents.bitnet is None:
        return []
    modules, linears, found = dict(modules_of(model)), find_linears(model), {}
    known = {*contents.bitnet, *contents.layers}
    if extra := [name for name, module in modules.items() if isinstance(module, Ternary) and name not in known]:
        raise _mismatch(contents, f"{some(extra)} is a BitLinear in the model, and not in the file")
    for name in contents.bitnet:
        if (layer := modules.get(name)) is None or layer not in linears:
            raise _mismatch(contents, f"it has no Linear at {some([name])}")
        if not isinstance(layer, Ternary):
            reason = "it has a fused loss" if isinstance(layer, HeadPatch) else skip_reason(layer, linears[layer])
            if reason is not None:
                raise _mismatch(contents, f"{some([name])} cannot become a BitLinear: {reason}")
            found[layer] = name
    return list(found)


def _obstacle(layer: Any, names: list[str], saved: Layer | Stacks) -> str | None:
    if isinstance(saved, Stacks):
        return experts_skip_reason(layer, names, PACKINGS[saved.format])
    return None if isinstance(layer, Frozen) else freeze_skip_reason(layer, names, PACKINGS[saved.format])


def _replaced_keys(layer: Any) -> list[str]:
    """Those of a layer's weights, and of their parts in any format."""
    if is_experts(layer):
        return [key for name in weight_names(layer) for key in (name, *(f"{name}_{part}" for part in Packed._fields))]
    return ["weight", *Packed._fields]


def _match_slots(slots: dict[str, Slot], changed: dict[Any, _Target], contents: Contents) -> dict[str, Slot]:
    """The slots to fill, other than the parts of the layers that change. Raises unless they are the file's."""
    kept = {
        name: slot
        for name, slot in slots.items()
        if slot.is_persistent and not (slot.module in changed and slot.key in _replaced_keys(slot.module))
    }
    parts = {qualify(name, part) for saved, names in changed.values() for name in names for part in saved.part_types()}
    only = {
        "model": [name for name in kept if name not in contents.tensors],
        "file": sorted(contents.tensors.keys() - kept.keys() - parts - set(contents.transient)),
    }
    if any(only.values()):
        extras = [f"only the {side} has {some(names)}" for side, names in only.items() if names]
        raise _mismatch(contents, "; ".join(extras))
    for name, slot in kept.items():
        _check_fits(name, slot.tensor, contents)
    return kept


def _check_fits(name: str, tensor: Tensor, contents: Contents) -> None:
    value = contents.tensors[name]
    both_float = tensor.is_floating_point() and value.is_floating_point()
    if tensor.shape != value.shape or (tensor.dtype != value.dtype and not both_float):
        ours, theirs = (f"{it.dtype} {list(it.shape)}" for it in (tensor, value))
        raise _mismatch(contents, f"{name} is {ours} in the model, and {theirs} in the file")


def _transient_values(model: nn.Module, slots: dict[str, Slot], contents: Contents) -> list[tuple[Slot, Tensor]]:
    """For each buffer on the meta device that a `state_dict` leaves out, what the model's own settings give it.

    The file's is as good where it differs only by a cast of the saved model, and then the results stay the same.
    """
    empty = {name: slot for name, slot in slots.items() if slot.tensor.is_meta and not slot.is_persistent}
    own, values, unknown = initial_buffers(model, [slot[:2] for slot in empty.values()]), [], []
    for name, slot in empty.items():
        value, saved = own.get(slot[:2]), contents.tensors.get(name)
        if value is None:
            if saved is None:
                raise _mismatch(contents, f"only the model has {name}")
            _check_fits(name, slot.tensor, contents)
            unknown.append(name)
            value = saved
        values.append((slot, saved if saved is not None and _is_cast_of(saved, value) else value))
    if unknown:
        warnings.warn(
            f"{some(unknown)} get the saved model's values, since they are on the meta device and no state_dict holds "
            "them. If this model's settings differ, build it under accelerate's init_empty_weights(), which "
            "computes buffers",
            stacklevel=3,
        )
    return values


def _is_cast_of(saved: Tensor, value: Tensor) -> bool:
    if not (saved.is_floating_point() and value.is_floating_point()):
        return False
    return any(torch.equal(value.to(dtype).to(saved.dtype), saved) for dtype in (saved.dtype, *FLOAT_DTYPES))


def _one_value(names: list[str], contents: Contents) -> Tensor:
    """What the file has for names that are one tensor in the model."""
    first, *others = (contents.tensors[name] for name in names)
    if any(other is not first and not torch.equal(other, first) for other in others):
        raise _mismatch(contents, f"{some(names)} are tied in the model, and differ in the file")
    return first


def _parts(layer: Any, target: _Target, contents: Contents) -> dict[str, Tensor]:
    weight = weights_of(layer)[0]
    device, parts = "cpu" if weight.is_meta else weight.device, {}
    for part in target.saved.part_types():
        parts[part] = _one_value([qualify(name, part) for name in target.names], contents).to(device)
    return parts


def _values(
    slots: dict[str, Slot], contents: Contents
) -> tuple[list[tuple[Tensor, Tensor]], list[tuple[Slot, Tensor]]]:
    """What to copy into each tensor, and what to put in the place of each that cannot be written."""
    copies, replacements = [], []
    parameters: dict[int, Tensor] = {}  # so that what was tied is tied again, even if building on meta untied it
    for names in tied_names(slots):
        tensor, value = slots[names[0]].tensor, _one_value(names, contents)
        if not tensor.is_meta:
            is_expanded = any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
            if not is_expanded:
                copies.append((tensor, value))
                continue
            value = value.to(tensor)
        for name in names:
            new = value
            if isinstance(slots[name].tensor, nn.Parameter):
                new = parameters.setdefault(id(value), nn.Parameter(value, tensor.requires_grad))
            replacements.append((slots[name], new))
    return copies, replacements
