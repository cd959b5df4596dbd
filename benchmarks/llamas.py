"""The Llamas that are compared. Each is a copy of one bf16 model that shares its Parameters."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

import gpuopt
from benchmarks.measure import Work
from gpuopt.models.convert.fused import BlockPatch, ProjectionGroupPatch
from gpuopt.models.convert.patching import Patch, unpatch
from gpuopt.ops.cross_entropy import sweep
from gpuopt.ops.cross_entropy.config import SweepConfig, choose_sweep

Model = Any
VOCABULARY = 32000


def make_llama(hidden: int, inner: int, heads: int, key_heads: int, layers: int) -> Model:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes: dict[str, Any] = dict(hidden_size=hidden, intermediate_size=inner, num_hidden_layers=layers)
    sizes.update(num_attention_heads=heads, num_key_value_heads=key_heads, vocab_size=VOCABULARY, use_cache=False)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.bfloat16).train()


def _torchao(model: Model, recipe: str) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(model.model, config=Float8LinearConfig.from_recipe_name(recipe))


def _liger(model: Model) -> None:
    """Liger patches transformers' Llama module for every model, so that is confined to this one's forward."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    names = vars(modeling_llama)
    with mock.patch.dict(names):
        apply_liger_kernel_to_llama(model=model)
        rotary = names["apply_rotary_pos_emb"]
    model.forward = mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rotary)(model.forward)


def _without(model: Model, *patches: type) -> None:
    """The conversion short of the fused loss and of these fusions."""
    gpuopt.convert(model)
    for module in model.modules():
        if isinstance(module, Patch) and isinstance(module, patches):
            unpatch(module)


def _without_cublas(model: Model) -> None:
    """The loss's weight gradient is the one product that gpuopt gives to cuBLAS."""

    def choose(*arguments: Any) -> SweepConfig:
        return choose_sweep(*arguments[:-1], has_cublas=False)  # type: ignore[misc]

    _ours(model)
    model.forward = mock.patch.object(sweep, "choose_sweep", choose)(model.forward)


_ours = partial(gpuopt.convert, fused_loss=True)
# Each has what the one before it has, but that the last two are alternatives.
FUSIONS: dict[str, Callable[[Model], object]] = {
    "Linears alone": partial(gpuopt.convert, fuse=False),
    "+ RMSNorm swapped": lambda model: _without(model, BlockPatch, ProjectionGroupPatch),
    "+ MLP in one node": lambda model: _without(model, BlockPatch, type(model.model.layers[0].self_attn)),
    "+ q, k, v in one node": lambda model: _without(model, BlockPatch),
    "+ RMSNorm in those nodes": _without,
    "+ fused loss": _ours,
    "with W requantized": partial(_ours, recipe=gpuopt.Recipe(requantize_weight=True)),
    "with checkpointing": partial(_ours, checkpoint=True),
}
_CHANGES: dict[str, Callable[[Model], object]] = {
    "bf16": lambda model: None,
    "Liger": _liger,
    "torchao tensorwise": partial(_torchao, recipe="tensorwise"),
    "torchao rowwise": partial(_torchao, recipe="rowwise"),
    "gpuopt": _ours,
    "gpuopt, no cuBLAS": _without_cublas,
    **FUSIONS,
}


def make_step(name: str, base: Model, tokens: torch.Tensor) -> Work:
    """Forward + backward, giving the loss and the gradients. With ", compiled", each decoder layer is."""
    parameters = list(base.parameters())
    model = copy.deepcopy(base, {id(parameter): parameter for parameter in parameters})
    _CHANGES[name.removesuffix(", compiled")](model)
    if name.endswith(", compiled"):
        for layer in model.model.layers:
            layer.compile(fullgraph=True, dynamic=False)

    def step() -> tuple[torch.Tensor, ...]:
        loss = model(tokens, labels=tokens).loss
        return loss.detach(), *torch.autograd.grad(loss, parameters)

    return step
