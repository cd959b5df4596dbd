"""`convert`: turning a model's Linears into MXLinears or BitLinears, and fusing what surrounds them."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from gpuopt.models import discover, hf
from gpuopt.models.convert import choose
from gpuopt.models.convert.break_even import leave_what_loses
from gpuopt.models.convert.describe import Notes, make_report
from gpuopt.models.convert.encoders import disable_encoder_fast_paths
from gpuopt.models.convert.experts import convert_experts
from gpuopt.models.convert.layers import Conv1DPatch, make_ternary
from gpuopt.models.convert.lora import fuse_adapter, fuse_later_adapters
from gpuopt.models.convert.loss import HeadPatch, find_losses, fuse_loss
from gpuopt.models.convert.patching import NOTES, UNFUSED, patch, set_class, unpatch
from gpuopt.models.convert.recompute import checkpoint_block, enable_own_checkpointing
from gpuopt.models.report import Report, summarize
from gpuopt.models.trace.inputs import given_inputs
from gpuopt.models.trace.roles import find_roles, sensitive_layers
from gpuopt.nn.frozen import Frozen, FrozenLinear, MXFrozenLinear
from gpuopt.nn.linear import MXLinear
from gpuopt.quant.recipe import AUTO, BF16, BITNET, HIGH_PRECISION, Recipe, get_recipe
from gpuopt.runtime.checks import check_flag, check_switch


def convert(
    model: nn.Module,
    recipe: str | Recipe = "mxfp8",
    *,
    skip: str | Iterable[str] = (),
    fuse: bool = True,
    fused_loss: bool | Literal["fp8"] = False,
    min_features: int = 0,
    include_head: bool = False,
    keep_first: int = 0,
    keep_last: int = 0,
    checkpoint: bool = False,
    example_inputs: Any = None,
    head: str | Iterable[str] | None = None,
    include: str | Iterable[str] = (),
) -> Report:
    """Turn the model's `nn.Linear`s into `MXLinear`s, in place, and likewise GPT-2's `Conv1D`s. `revert` undoes it.

    Each module stays the same object, so its Parameters, ties, hooks and mode are kept, and an optimizer built
    earlier goes on working. If this raises, the model is unchanged.

    Transformers' experts run as an `MXExperts` does, and count as one layer. Their routers stay as they are.
    A frozen layer keeps its packed weight, and its input and output gradient are quantized as the recipe says.
    PEFT's LoRA adapters join their layers' nodes, whether they are added before this call or after it.

    Args:
        model: Any module, or a single Linear.
        recipe: "mxfp8" or "mxfp4", either with "-exact" or "-folded"; "mxfp8-local"; "nvfp4"; "fp8-block"; or a
            `Recipe`. Or "bitnet", which makes `BitLinear`s. Those are never fused into one node. Or "bf16", which
            fuses and quantizes nothing. Or "auto", which is "mxfp8" for the layers that gain from it, and else "bf16".
        skip: `fnmatch` patterns on qualified names. Matching a module leaves everything inside it alone.
        fuse: Also swap norms and GELUs, and run the steps that a recording of the forward shows as fused nodes.
        fused_loss: A model whose head feeds a cross-entropy computes that loss without the logits.
            With "fp8", the head's two backward products also run in FP8.
        min_features: Layers with fewer input or output features than this are skipped.
        include_head: Convert the output head too. It is the layer that quantizing harms most.
        keep_first: Leave this many blocks at the start of each stack alone.
        keep_last: Likewise at the end.
        checkpoint: Run each block again in backward, and save only its inputs. A BatchNorm then updates twice.
        example_inputs: The forward's arguments, as a tuple or a mapping, on which it is recorded without being run on
            its weights. The models of transformers need none.
        head: Patterns that name the output heads, in place of those that are found. `()` says that there are none.
        include: Patterns of routers, and of layers that the model keeps in float32, to convert all the same.

    Raises:
        ValueError: A pattern skips no Linear, no Linear is left to convert, or an option finds nothing to act on.
    """
    discover.check_model(model)
    for argument, count in (("min_features", min_features), ("keep_first", keep_first), ("keep_last", keep_last)):
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"{argument} must be an integer, 0 or more; got {count!r}")
    for argument, flag in (("fuse", fuse), ("checkpoint", checkpoint)):
        check_flag(argument, flag)
    check_switch("include_head", include_head)
    if not (isinstance(fused_loss, bool) or fused_loss == "fp8"):
        raise TypeError(f"fused_loss must be True, False or 'fp8'; got {fused_loss!r}")
    if fused_loss and include_head:
        raise ValueError("include_head must be False with fused_loss, whose logits stay in high precision; got True")
    name = recipe if isinstance(recipe, str) and recipe in (BITNET, BF16, AUTO) else None
    scaled = (
        {BITNET: None, BF16: HIGH_PRECISION, AUTO: Recipe()}[name] if name else get_recipe(recipe, (BITNET, BF16, AUTO))
    )
    inputs, linears = given_inputs(example_inputs), discover.find_linears(model)
    layers = discover.find_layers(model)
    if not layers:
        raise ValueError(f"model has nothing to convert: there is no nn.Linear in this {type(model).__name__}")
    stacks = _stacks(model) if keep_first or keep_last or checkpoint else []
    spared = _kept(stacks, keep_first, keep_last) | discover.match_patterns("skip", skip, model, layers)
    if scaled is None:
        spared = _not_ternary(layers) | spared
    roles = find_roles(model, linears, inputs, head)
    unwanted = {
        layer: f"narrower than min_features={min_features}"
        for layer in layers
        if min(discover.features_of(layer)) < min_features
    }
    unwanted |= sensitive_layers(model, layers, roles, include, include_head, "converts") | spared
    chosen, skipped = _choose(layers, unwanted, (scaled, HIGH_PRECISION) if name == AUTO else (scaled,))
    losses = find_losses(model, inputs, roles.heads) if fused_loss else {}
    others = {name: module for name, module in model.named_modules() if fuse and module not in spared}
    layer_patches, unfused = choose.choose_layer_patches(others, set(chosen))
    blocks = enable_own_checkpointing(model, [block for stack in stacks for block in stack]) if checkpoint else []

    choose.allow_device_hooks(model)  # nothing raises from here on
    for layer in chosen:
        _change(layer, scaled)
        vars(layer).pop(UNFUSED, None)
        if not fuse:
            vars(layer)[UNFUSED] = True
    for change in layer_patches.values():
        change()
    for owner, path in losses.items():
        fuse_loss(owner, path, fused_loss == "fp8")
    if scaled is not None and fuse:
        fuse_later_adapters()
        for module in others.values():
            fuse_adapter(module)
        unfused |= choose.patch_fused_modules(model, others, linears.keys() & chosen, inputs)
    if name == AUTO:
        leave_what_loses(model, chosen)
    choose.leave_to_the_compiler(model)
    disable_encoder_fast_paths(model)
    for block in blocks:
        checkpoint_block(block)
    notes = Notes(
        skipped, unfused, tuple(linears[layer][0] for layer in roles.heads), roles.is_guess, fuse and scaled is not None
    )
    if model not in linears:  # whose pickle names no more than MXLinear and Recipe
        vars(model)[NOTES] = tuple(notes)
    return make_report(model, {layers[layer][0]: layer for layer in chosen}, notes)


def _skip_reason(layer: Any, names: list[str], recipe: Recipe | None) -> str | None:
    if recipe is None or not isinstance(layer, Frozen) or discover.is_converted(layer):
        return discover.skip_reason(layer, names)
    return discover.REPLACED if hf.has_foreign_forward(layer) else None


def _choose(
    linears: discover.Linears, unwanted: dict[nn.Module, str], recipes: tuple[Recipe | None, ...]
) -> tuple[list[Any], dict[str, str]]:
    """The layers to convert, and why each other is skipped. With none left, those that an equal call has converted."""
    reasons = {layer: _skip_reason(layer, names, recipes[0]) or unwanted.get(layer) for layer, names in linears.items()}
    earlier = [layer for layer in linears if discover.is_converted(layer) and layer not in unwanted]
    if all(reasons.values()) and all(getattr(layer, "_recipe", None) in recipes for layer in earlier):
        reasons |= dict.fromkeys(earlier)
    skipped = {linears[layer][0]: reason for layer, reason in reasons.items() if reason}
    if len(skipped) == len(linears):
        raise ValueError("\n".join(["model has nothing to convert: every one is skipped.", *summarize(skipped)]))
    return [layer for layer, reason in reasons.items() if reason is None], skipped


def _change(layer: Any, recipe: Recipe | None) -> None:
    """With no recipe, the layer becomes ternary."""
    if discover.is_converted(layer):
        if recipe is not None and layer.recipe != recipe:  # "auto" chooses again
            layer.recipe = recipe
        return
    if isinstance(layer, HeadPatch):
        unpatch(layer)
    if recipe is None:
        make_ternary(layer)
        return
    if discover.is_experts(layer):
        convert_experts(layer, recipe)
    elif isinstance(layer, FrozenLinear):
        patch(layer, MXFrozenLinear, _recipe=recipe)
    elif isinstance(layer, nn.Linear):
        set_class(layer, MXLinear)
    else:
        patch(layer, Conv1DPatch, _recipe=recipe)
    layer.recipe = recipe


def _not_ternary(layers: discover.Linears) -> dict[nn.Module, str]:
    sharded = filter(discover.is_tensor_parallel, layers)
    reasons = dict.fromkeys(sharded, "its weight is a DTensor, which a BitLinear does not take")
    return reasons | dict.fromkeys(filter(discover.is_experts, layers), "experts, which have no ternary form")


def _stacks(model: nn.Module) -> list[list[nn.Module]]:
    stacks = discover.find_stacks(model)
    if not stacks:
        raise ValueError(
            "keep_first, keep_last and checkpoint need blocks: modules that hold Linears, side by side in "
            f"an nn.ModuleList, nn.ModuleDict or nn.Sequential; got a {type(model).__name__} with none"
        )
    return stacks


def _kept(stacks: list[list[nn.Module]], first: int, last: int) -> dict[nn.Module, str]:
    return {
        module: f"keep_first={first}" if index < first else f"keep_last={last}"
        for stack in stacks
        for index, block in enumerate(stack)
        if index < first or index >= len(stack) - last
        for module in block.modules()
    }
