"""`freeze`: replacing a model's Linears by ones that hold only packed weights."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gpuopt.models import discover, hf
from gpuopt.models.convert.encoders import disable_encoder_fast_paths
from gpuopt.models.convert.patching import UNDO, set_class
from gpuopt.models.freeze.calibrate import hessians
from gpuopt.models.freeze.experts import experts_skip_reason, freeze_experts, pack_experts
from gpuopt.models.joined import sharing_a_scale
from gpuopt.models.report import Report, count_parameters, slowdowns_of, summarize
from gpuopt.models.trace.roles import find_roles, sensitive_layers
from gpuopt.nn.bit import BitLinear, Ternary
from gpuopt.nn.frozen import Frozen, FrozenLinear
from gpuopt.nn.linear import MXLinear
from gpuopt.nn.observers import Patched
from gpuopt.quant.formats import own_name
from gpuopt.quant.frozen.layout import PACKINGS, Packed, Packing
from gpuopt.quant.frozen.pack import pack
from gpuopt.runtime.checks import check_choice, check_flag, is_dtensor


def freeze(
    model: nn.Module,
    format: str,
    *,
    skip: str | Iterable[str] = (),
    calibration: Iterable[Any] | None = None,
    include_head: bool = False,
    include: str | Iterable[str] = (),
) -> Report:
    """Quantize the weights of the model's Linears, `Conv1D`s and experts for good, in place, and drop the originals.

    Each module stays the same object, with its bias, hooks and mode. Gradients still reach its input and its bias.
    Layers that `convert` has changed freeze too. If this raises, the model is unchanged.

    Args:
        model: Any module, or a single Linear.
        format: "mxfp8", "mxfp4", "nvfp4", "fp8-128x128" (also called "fp8-block"), "ternary", "quip-2", "quip-3" or
            "quip-4". Experts take the first four.
        skip: `fnmatch` patterns on qualified names. Matching a module leaves everything inside it alone.
        calibration: For QuIP# alone, batches to run the model on: each a tensor, a tuple of arguments or a mapping of
            keywords. Without them, weights round to their nearest codes, which loses much more.
        include_head: Freeze the output head too. An embedding that is tied to it keeps the original.
        include: Patterns of routers, and of layers that the model keeps in float32, to freeze all the same.

    Raises:
        ValueError: A pattern skips no Linear, no Linear is left to freeze, a weight is not finite, or DDP is
            training one.
    """
    discover.check_model(model)
    check_choice("format", format := own_name(format), PACKINGS)
    check_flag("include_head", include_head)
    packing = PACKINGS[format]
    if calibration is not None and not packing.is_rotated:
        raise ValueError(f"calibration must be None for {format}, which does not use it; only QuIP# does")
    linears = discover.find_layers(model)
    if not linears:
        raise ValueError(f"model has nothing to freeze: there is no nn.Linear in this {type(model).__name__}")
    spared, roles = (
        discover.match_patterns("skip", skip, model, linears),
        find_roles(model, discover.find_linears(model)),
    )
    spared = sensitive_layers(model, linears, roles, include, include_head, "freezes") | spared
    reasons = {
        layer: freeze_skip_reason(layer, names, packing) or spared.get(layer) for layer, names in linears.items()
    }
    for layer in linears:
        if reasons[layer] is None and any(weight.is_meta for weight in discover.weights_of(layer)):
            reasons[layer] = "its weight is on the meta device"
        elif reasons[layer] is None and hf.is_trained_by_peft(linears[layer]):
            reasons[layer] = "a layer that PEFT trains"
    chosen = {layer: names for layer, names in linears.items() if reasons[layer] is None}
    skipped = {linears[layer][0]: reason for layer, reason in reasons.items() if reason}
    uncovered = discover.uncovered_experts(model)
    skipped |= dict.fromkeys(uncovered, "experts in one tensor, which are not Linears, in a layout that is not covered")
    if not chosen:
        raise ValueError("\n".join(["model has nothing to freeze: every Linear is skipped.", *summarize(skipped)]))
    discover.refuse_data_parallel(model, chosen, "frozen")

    report = Report(
        converted={names[0]: f"frozen to {format}" for names in chosen.values()},
        skipped=skipped,
        heads=tuple(linears[head][0] for head in roles.heads),
        head_is_guess=roles.is_guess,
        converted_parameters=count_parameters(nn.ModuleList(chosen)),
        total_parameters=count_parameters(model),
        experts=(*discover.experts_in(model), *uncovered),
        slowdowns=slowdowns_of(chosen),
    )
    with torch.inference_mode(False), torch.no_grad():  # a backward must be able to save the parts
        largest = {layer: _amax(layer, names[0]) for layer, names in chosen.items()}
        stacks = {layer: pack_experts(layer, packing) for layer in chosen if discover.is_experts(layer)}
        others = {layer: names for layer, names in chosen.items() if layer not in stacks}
        packed = dict(_pack_all(model, others, packing, calibration, largest, roles.inputs))
    for layer in packed:  # nothing raises from here on
        freeze_layer(layer, format, packed[layer], isinstance(layer, Ternary))
    for layer in stacks:
        freeze_experts(layer, format, stacks[layer])
    adjust_surroundings(model)
    return report


def freeze_skip_reason(layer: Any, names: list[str], packing: Packing) -> str | None:
    """Why this layer cannot be frozen, or None if it can."""
    if discover.is_experts(layer):
        return "already frozen" if isinstance(layer, Frozen) else experts_skip_reason(layer, names, packing)
    if isinstance(layer, Patched) or type(layer) in (MXLinear, BitLinear):
        reason = discover.REPLACED if hf.has_foreign_forward(layer) else None
    else:
        reason = discover.skip_reason(layer, names)
    if reason is not None:
        return reason
    if is_dtensor(layer.weight) or discover.is_fsdp_managed(layer):
        return "its weight is sharded"
    if "weight" not in layer._parameters:
        return "its weight is computed"
    if layer.weight.dim() != 2:
        return f"its weight has shape {list(layer.weight.shape)}, and is not a matrix"
    if isinstance(layer, Ternary) and packing.element != "ternary":
        return 'a BitLinear, which freezes only to "ternary"'
    return "it has no weights" if 0 in discover.features_of(layer) else None


def freeze_layer(layer: Any, format: str, packed: Packed, rounds_tokens: bool) -> None:
    """Change a Linear that has no `freeze_skip_reason`, or give a frozen one other parts. It cannot fail."""
    if not isinstance(layer, FrozenLinear):
        layer.in_features, layer.out_features = discover.features_of(layer)
        layer._dtype, layer._was_conv1d = layer._parameters.pop("weight").dtype, hf.is_conv1d(layer)
        for name in (UNDO, "_deferring", "_recipe", "_was_built", "_copies"):  # `revert` leaves a frozen layer as it is
            vars(layer).pop(name, None)
        set_class(layer, FrozenLinear)
    layer.format, layer.rounds_tokens = format, rounds_tokens
    for name, part in packed._asdict().items():
        layer._buffers.pop(name, None)
        if part is not None:
            layer._buffers[name] = part


def adjust_surroundings(model: nn.Module) -> None:
    """Adjust the modules of other libraries around layers that have just been frozen."""
    disable_encoder_fast_paths(model)
    for module in model.modules():
        hf.untranspose_adapter(module)
        hf.drop_lost_ties(module)
        hf.warn_on_save_pretrained(module)


def _amax(layer: Any, name: str) -> torch.Tensor:
    found = (
        torch.stack([bound.cpu() for weight in discover.weights_of(layer) for bound in weight.aminmax()]).abs().max()
    )
    if not found.isfinite():
        raise ValueError(f"every weight must be finite; that of {name or 'the model'} holds {found}")
    return found


def _pack_all(
    model: nn.Module,
    layers: discover.Linears,
    packing: Packing,
    calibration: Iterable[Any] | None,
    largest: dict[Any, torch.Tensor],
    inputs: dict[nn.Module, int],
) -> Iterator[tuple[nn.Module, Packed]]:
    if calibration is not None:
        for layer, hessian in hessians(model, list(layers), calibration):
            yield layer, pack(discover.matrix_of(layer), packing, hessian)
        return
    named = {names[0]: layer for layer, names in layers.items()}
    groups = sharing_a_scale(named, inputs) if packing.name == "nvfp4" else []
    shared = {named[name]: max(largest[named[other]] for other in group) for group in groups for name in group}
    for layer in layers:
        size = shared[layer].to(layer.weight.device) if layer in shared else None
        yield layer, pack(discover.matrix_of(layer), packing, amax=size)
