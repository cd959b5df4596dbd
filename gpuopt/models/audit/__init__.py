"""`audit`: what a recipe does to each layer of a model, on the user's own batch."""

import contextlib
from collections.abc import Callable
from typing import NoReturn

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpuopt.models.audit.advice import advise
from gpuopt.models.audit.experts import ExpertsProbe
from gpuopt.models.audit.probe import Probe
from gpuopt.models.audit.report import AuditReport
from gpuopt.models.discover import check_model, find_layers, find_linears, is_experts, is_fsdp_managed, skip_reason
from gpuopt.models.preserve import preserved
from gpuopt.models.trace.roles import find_roles
from gpuopt.nn.bit import Ternary
from gpuopt.nn.frozen import Frozen
from gpuopt.nn.recipe import WithRecipe
from gpuopt.quant.recipe import Recipe, get_recipe


def audit(model: nn.Module, step: Callable[[], object], *, recipe: str | Recipe | None = None) -> AuditReport:
    """Run `step` once, measure each layer's three products, and advise which layers to skip or to run exact.

    The model, its gradients and PyTorch's generators are left as they were, also if this raises.

    Args:
        model: A model before or after `convert`, compiled or not.
        step: Runs one forward and one backward on a real batch. It takes no arguments and calls no optimizer.
        recipe: The recipe to measure every convertible or converted layer under. None measures a converted model's
            converted layers under their own recipes, and an unconverted model under "mxfp8".

    Raises:
        ValueError: The model is sharded, has a `BitLinear` or has no layer to measure; or `step` calls no such layer,
            runs no backward or calls an optimizer.
    """
    check_model(model)
    if not callable(step):
        raise TypeError(f"step must be a function that runs a forward and a backward; got {type(step).__name__}")
    asked = None if recipe is None else get_recipe(recipe)
    _check_whole(model)
    linears = find_linears(model)
    names = {layer: name for name, layer in model.named_modules()}
    for layer, name in names.items():
        if isinstance(layer, Ternary):
            raise ValueError(f"model must have no BitLinear, since audit measures block-scaled recipes; got {name!r}")
    converted: dict[nn.Module, Recipe] = {
        layer: layer.recipe for layer in names if isinstance(layer, WithRecipe) and not isinstance(layer, Frozen)
    }
    recipes = converted
    if asked is not None or not converted:
        convertible = {layer for layer, aliases in find_layers(model).items() if skip_reason(layer, aliases) is None}
        recipes = {layer: asked or Recipe() for layer in names if layer in convertible or layer in converted}
    if not recipes:
        raise ValueError(f"model has nothing to audit: no layer of this {type(model).__name__} can be converted")

    probes = {
        layer: ExpertsProbe(recipe, layer) if is_experts(layer) else Probe(recipe) for layer, recipe in recipes.items()
    }
    _observe(model, step, probes)
    results = {layer: probe.results() for layer, probe in probes.items()}
    heads = find_roles(model, linears).heads
    advice = {layer: advise(results[layer][0], recipes[layer], layer in heads) for layer in probes}
    return AuditReport(
        layers={names[layer]: figures for layer, (figures, _) in results.items() if figures},
        unmeasured={names[layer]: gap for layer, (_, gap) in results.items() if gap},
        _advice={names[layer]: found for layer, found in advice.items() if found},
        _converted=frozenset(names[layer] for layer in converted),
        _measured_under=tuple(dict.fromkeys(recipes.values())),
    )


def _check_whole(model: nn.Module) -> None:
    """Sharding wrappers hold state that a step changes and that cannot be put back."""
    managed = any(is_fsdp_managed(module) for module in model.modules())
    if managed or any(type(weight).__name__ in ("DTensor", "FlatParameter") for weight in model.parameters()):
        raise ValueError("model must not be sharded; audit it before applying FSDP or tensor parallelism")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"model must hold its values; {name} is lazy or on the meta device")


def _observe(model: nn.Module, step: Callable[[], object], probes: dict[nn.Module, Probe]) -> None:
    with preserved(model), register_optimizer_step_pre_hook(_refuse_optimizer), contextlib.ExitStack() as hooks:
        for layer, probe in probes.items():
            # First, so as to see the layer's own output, before another hook replaces it.
            hooks.enter_context(layer.register_forward_hook(probe, prepend=True, with_kwargs=True))
        step()
        has_gradients = any(parameter.grad is not None for parameter in model.parameters())
    if not any(probe.called for probe in probes.values()):
        raise ValueError(f"step must run the model; it called none of the {len(probes)} layers to audit")
    if not has_gradients and not any(probe.got_gradient for probe in probes.values()):
        raise ValueError("step must run a backward, as in model(x).sum().backward(); no gradient reached the model")


def _refuse_optimizer(*_: object) -> NoReturn:
    """An optimizer's own state could not be put back, so it is stopped before it starts."""
    raise ValueError("step must run a forward and a backward only; it called an optimizer, which was stopped")
