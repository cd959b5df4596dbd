"""The ways to train that are compared. Each is a copy of one bf16 model that shares its Parameters."""

import copy
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch

import gpuopt
from benchmarks.jobs import Job, Model
from gpuopt.models.convert.loss import FusedLossPatch


def _torchao(model: Model, recipe: str) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(recipe)
    convert_to_float8_training(model.model, config=config, module_filter_fn=lambda _, name: "lora_" not in name)


def _liger(model: Model) -> None:
    """Liger patches transformers' module for every model, so that is confined to this one's steps."""
    from liger_kernel import transformers as liger

    names = vars(sys.modules[type(model).__module__])
    with mock.patch.dict(names):
        getattr(liger, f"apply_liger_kernel_to_{model.config.model_type}")(model=model)
        rotary = names["apply_rotary_pos_emb"]
    model.during_step = partial(mock.patch.dict, names, apply_rotary_pos_emb=rotary)


def _ours(model: Model, **options: Any) -> None:
    gpuopt.convert(model, **{"fused_loss": "fp8", **options})


def _frozen(model: Model, format: str) -> None:
    gpuopt.freeze(model, format)
    _ours(model)


def _without(model: Model, *steps: str) -> None:
    """The conversion short of the fused loss, and of the deferred values whose module's name and key match these."""
    gpuopt.convert(model)
    for name, module in model.named_modules():
        if flow := getattr(module, "_dataflow", None):
            kept = {
                key: step for key, step in flow.steps.items() if not any(re.search(s, f"{name} {key}") for s in steps)
            }
            module._dataflow = flow._replace(steps=kept)


_BLOCK, _ROTARY = r"\d hidden", "self_attn .*/linear"
# Each has what the one before it has, but that the last two are alternatives.
FUSIONS: dict[str, Callable[[Model], object]] = {
    "Linears alone": partial(gpuopt.convert, fuse=False),
    "+ RMSNorm swapped": lambda model: _without(model, ""),
    "+ MLP in one node": lambda model: _without(model, _BLOCK, "self_attn"),
    "+ q, k, v in one node": lambda model: _without(model, _BLOCK, _ROTARY),
    "+ RMSNorm and the sums in those nodes": lambda model: _without(model, _ROTARY),
    "+ rotary embedding": _without,
    "+ fused loss": partial(_ours, fused_loss=True),
    "+ its backward in FP8": _ours,
    "with W's copy saved": partial(_ours, recipe=gpuopt.Recipe(requantize_weight=False)),
    "with checkpointing": partial(_ours, checkpoint=True),
}
BASES = {f"gpuopt, {format} base": format for format in ("mxfp8", "fp8-128x128", "nvfp4")}
_CHANGES: dict[str, Callable[[Model], object]] = {
    "bf16": lambda model: None,
    "Liger": _liger,
    "torchao tensorwise": partial(_torchao, recipe="tensorwise"),
    "torchao rowwise": partial(_torchao, recipe="rowwise"),
    "gpuopt": _ours,
    "gpuopt, auto": partial(_ours, recipe="auto"),
    "gpuopt, bf16 head": partial(_ours, fused_loss=True),
    **FUSIONS,
    **{name: partial(_frozen, format=format) for name, format in BASES.items()},
    **{format: partial(gpuopt.freeze, format=format) for format in BASES.values()},  # weight-only
}


def make_pass(name: str, job: Job, base: Model) -> tuple[Model, Callable[[torch.Tensor], torch.Tensor]]:
    """The copy, and its forward + backward on some tokens, which gives the loss.

    With ", compiled", each decoder layer is, and so is the loss wherever it is not fused.
    """
    parameters = dict(base.named_parameters(remove_duplicate=False))
    model = copy.deepcopy(base, {id(parameter): parameter for parameter in parameters.values()})
    if job.checkpoint:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    _CHANGES[name.removesuffix(", compiled")](model)
    for path in parameters.keys() & dict(model.named_parameters(remove_duplicate=False)):  # a peer may wrap them anew
        owner, _, attribute = path.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameters[path])
    if name.endswith(", compiled"):
        for layer in model.model.layers:
            layer.compile(dynamic=False)
        if not isinstance(model, FusedLossPatch):
            model.loss_function = torch.compile(model.loss_function, dynamic=False)

    def run(tokens: torch.Tensor) -> torch.Tensor:
        with getattr(model, "during_step", nullcontext)():
            loss = model(tokens, labels=tokens).loss
            loss.backward()
        return loss.detach()

    return model, run
