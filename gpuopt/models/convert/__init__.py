"""`convert`: turning a model's Linears into MXLinears or BitLinears, and fusing what surrounds them."""

from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from gpuopt.models import discover
from gpuopt.models.convert import choose
from gpuopt.models.convert.describe import make_report
from gpuopt.models.convert.encoders import disable_encoder_fast_paths
from gpuopt.models.convert.layers import BitConv1DPatch, Conv1DPatch
from gpuopt.models.convert.loss import find_causal_models, fuse_loss
from gpuopt.models.convert.patching import patch, set_class
from gpuopt.models.convert.recompute import checkpoint_block, enable_own_checkpointing
from gpuopt.models.report import Report, summarize
from gpuopt.nn.bit import BitLinear
from gpuopt.nn.linear import MXLinear
from gpuopt.quant.recipe import BITNET, Recipe, get_recipe
from gpuopt.runtime.checks import check_flag, is_dtensor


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
) -> Report:
    """Turn the model's `nn.Linear`s into `MXLinear`s, in place, and likewise GPT-2's `Conv1D`s. `revert` undoes it.

    Each module stays the same object, so its Parameters, ties, hooks and mode are kept, and an optimizer built
    earlier goes on working. If this raises, the model is unchanged.

    Args:
        model: Any module, or a single Linear.
        recipe: "mxfp8" or "mxfp4", either with "-exact" or "-folded"; "mxfp8-local"; "nvfp4"; "fp8-block"; or a
            `Recipe`. Or "bitnet", which makes `BitLinear`s. Those are never fused into one node.
        skip: `fnmatch` patterns on qualified names. Matching a module leaves everything inside it alone.
        fuse: Also swap RMSNorms and GELUs, and let known modules run their children as one autograd node.
        fused_loss: A transformers causal language model that is given labels returns its loss and no logits.
            With "fp8", the head's two backward products also run in FP8.
        min_features: Layers with fewer input or output features than this are skipped.
        include_head: Convert the output head too. It is the layer that quantizing harms most.
        keep_first: Leave this many blocks at the start of each stack alone.
        keep_last: Likewise at the end.
        checkpoint: Run each block again in backward, and save only its inputs. A BatchNorm then updates twice.

    Raises:
        ValueError: A pattern skips no Linear, no Linear is left to convert, or an option finds nothing to act on.
    """
    discover.check_model(model)
    for argument, count in (("min_features", min_features), ("keep_first", keep_first), ("keep_last", keep_last)):
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"{argument} must be an integer, 0 or more; got {count!r}")
    for argument, flag in (("fuse", fuse), ("checkpoint", checkpoint)):
        check_flag(argument, flag)
    if not (isinstance(fused_loss, bool) or fused_loss == "fp8"):
        raise TypeError(f"fused_loss must be True, False or 'fp8'; got {fused_loss!r}")
    if fused_loss and include_head:
        raise ValueError("include_head must be False with fused_loss, whose logits stay in high precision; got True")
    scaled = None if isinstance(recipe, str) and recipe == BITNET else get_recipe(recipe, (BITNET,))
    linears = discover.find_linears(model)
    if not linears:
        raise ValueError(f"model has nothing to convert: there is no nn.Linear in this {type(model).__name__}")
    stacks = _stacks(model) if keep_first or keep_last or checkpoint else []
    spared = _kept(stacks, keep_first, keep_last) | discover.match_skipped(skip, model, linears)
    if scaled is None:
        spared = _tensor_parallel(linears) | spared
    heads = discover.find_heads(model, linears)

    chosen, skipped = [], {}
    for linear, names in linears.items():
        reason = discover.skip_reason(linear, names) or spared.get(linear)
        if reason is None and linear in heads and not include_head:
            reason = "the output head (include_head=True converts it)"
        if reason is None and min(discover.features_of(linear)) < min_features:
            reason = f"narrower than min_features={min_features}"
        if reason is None:
            chosen.append(linear)
        else:
            skipped[names[0]] = reason
    if not chosen:
        raise ValueError("\n".join(["model has nothing to convert: every one is skipped.", *summarize(skipped)]))
    causal_models = find_causal_models(model) if fused_loss else []
    others = {name: module for name, module in model.named_modules() if fuse and module not in spared}
    layer_patches, unfused = choose.choose_layer_patches(others, set(chosen))
    blocks = enable_own_checkpointing(model, [block for stack in stacks for block in stack]) if checkpoint else []

    for layer in chosen:  # nothing raises from here on
        _change(layer, scaled)
    for change in layer_patches.values():
        change()
    if scaled is not None:
        unfused |= choose.patch_fused_modules(model, others, set(chosen))
    disable_encoder_fast_paths(model)
    for causal_model in causal_models:
        fuse_loss(causal_model, fused_loss == "fp8")
    for block in blocks:
        checkpoint_block(block)
    converted = {linears[layer][0]: layer for layer in chosen}
    return make_report(model, converted, skipped, [linears[head][0] for head in heads], list(layer_patches), unfused)


def _change(layer: Any, recipe: Recipe | None) -> None:
    """With no recipe, the layer becomes ternary."""
    if recipe is None:
        patch(layer, BitLinear if isinstance(layer, nn.Linear) else BitConv1DPatch)
        return
    if isinstance(layer, nn.Linear):
        set_class(layer, MXLinear)
    else:
        patch(layer, Conv1DPatch, _recipe=recipe)
    layer.recipe = recipe


def _tensor_parallel(linears: discover.Linears) -> dict[nn.Module, str]:
    """FSDP's DTensors do not count, since it gathers them before the forward."""
    return {
        linear: "its weight is a DTensor, which a BitLinear does not take"
        for linear in linears
        if is_dtensor(linear._parameters.get("weight")) and not discover.is_fsdp_managed(linear)
    }


def _stacks(model: nn.Module) -> list[list[nn.Module]]:
    stacks = discover.find_stacks(model)
    if not stacks:
        raise ValueError(
            "keep_first, keep_last and checkpoint need blocks: modules of one class that hold Linears, side by side in "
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
