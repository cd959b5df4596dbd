"""`convert`: turning a model's Linears into MXLinears."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import cast

from torch import nn

from gpuopt.models.report import Report, summarize
from gpuopt.models.survey import find_heads, find_linears, obstacle
from gpuopt.nn.linear import MXLinear, path_of
from gpuopt.quant.recipe import Recipe, get_recipe


def convert(
    model: nn.Module,
    recipe: str | Recipe = "mxfp8",
    *,
    skip: str | Iterable[str] = (),
    min_features: int = 0,
    include_head: bool = False,
) -> Report:
    """Turn the model's `nn.Linear`s into `MXLinear`s, in place.

    Each layer stays the same object, so its Parameters, ties, hooks and mode are kept, and an optimizer built
    earlier goes on working. If this raises, the model is unchanged.

    Args:
        model: Any module, or a single Linear.
        recipe: "mxfp8" or "mxfp4", either with "-exact" or "-folded"; "nvfp4"; "fp8-block"; or a `Recipe`.
        skip: `fnmatch` patterns on qualified names. Matching a module skips every Linear inside it.
        min_features: Layers with fewer input or output features than this are skipped.
        include_head: Convert the output head too. It is the layer that quantizing harms most.

    Raises:
        ValueError: A pattern skips no Linear, or no Linear is left to convert.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got {type(model).__name__}")
    if not isinstance(min_features, int) or min_features < 0:
        raise ValueError(f"min_features must be an integer, 0 or more; got {min_features!r}")
    recipe = get_recipe(recipe)
    linears = find_linears(model)
    if not linears:
        raise ValueError(f"model has nothing to convert: there is no nn.Linear in this {type(model).__name__}")
    matched = _match(skip, linears)
    heads = find_heads(model, linears)

    chosen, skipped = [], {}
    for linear, names in linears.items():
        reason = obstacle(linear, names) or matched.get(linear)
        if reason is None and linear in heads and not include_head:
            reason = "the output head (include_head=True converts it)"
        if reason is None and min(linear.in_features, linear.out_features) < min_features:
            reason = f"narrower than min_features={min_features}"
        if reason is None:
            chosen.append(cast(MXLinear, linear))
        else:
            skipped[names[0]] = reason
    if not chosen:
        problem = "model has nothing to convert: only nn.Linear can be (not Conv1D), and every one is skipped."
        raise ValueError("\n".join([problem, *summarize(skipped)]))

    for layer in chosen:
        layer.__class__ = MXLinear
        layer.recipe = recipe
    _disable_encoder_fast_paths(model)
    return Report(
        converted={linears[layer][0]: path_of(layer) for layer in chosen},
        skipped=skipped,
        heads=tuple(linears[head][0] for head in heads),
        converted_parameters=_count_parameters(nn.ModuleList(chosen)),
        total_parameters=_count_parameters(model),
    )


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def _match(skip: str | Iterable[str], linears: dict[nn.Linear, list[str]]) -> dict[nn.Linear, str]:
    """The Linears that `skip` names, directly or through a module that holds them, each with its reason."""
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    matched: dict[nn.Linear, str] = {}
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold fnmatch patterns as strings; got {pattern!r}")
        hits = [
            linear
            for linear, names in linears.items()
            if any(fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*") for name in names)
        ]
        if not hits:
            known = summarize({names[0]: "The Linears are" for names in linears.values()})[0].strip()
            raise ValueError(f"skip pattern {pattern!r} matches no Linear. {known}")
        matched = dict.fromkeys(hits, f"matches {pattern!r}") | matched
    return matched


def _stay_on_slow_path(module: nn.Module, args: object) -> None:
    """A hook that does nothing: nn.TransformerEncoderLayer calls its children only if one of them has a hook."""


def _disable_encoder_fast_paths(model: nn.Module) -> None:
    """Keep PyTorch's encoders from reading the weights directly in evaluation, in full precision and unannounced."""
    for module in model.modules():
        if not isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            continue
        layers = [child for child in module.modules() if isinstance(child, MXLinear)]
        if layers and isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        elif layers and _stay_on_slow_path not in layers[0]._forward_pre_hooks.values():
            layers[0].register_forward_pre_hook(_stay_on_slow_path)
