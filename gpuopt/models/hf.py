"""The special cases for transformers, PEFT and accelerate. Their classes go by name, so none of them is imported."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from gpuopt.nn.frozen import FrozenLinear
from gpuopt.nn.fusion import Patched, has_own_forward, is_bound


class ProjectionGroup(NamedTuple):
    """The children that a module applies to its input: side by side, or as an MLP around the `activation` child."""

    layers: tuple[str, ...]
    activation: str | None = None


_DECODERS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3")
_QKV = ProjectionGroup(("q_proj", "k_proj", "v_proj"))

PROJECTION_GROUPS = {
    **{f"{family}Attention": _QKV for family in (*_DECODERS, "ViT")},
    **{f"{family}MLP": ProjectionGroup(("gate_proj", "up_proj", "down_proj"), "act_fn") for family in _DECODERS},
    **dict.fromkeys(("BertSelfAttention", "ViTSelfAttention"), ProjectionGroup(("query", "key", "value"))),
    "GPT2MLP": ProjectionGroup(("c_fc", "c_proj"), "act"),
    "ViTMLP": ProjectionGroup(("fc1", "fc2"), "activation_fn"),
    "T5Attention": ProjectionGroup(("q", "k", "v")),
    # T5's MLPs have dropout before their last layer.
    "T5DenseActDense": ProjectionGroup(("wi",)),
    "T5DenseGatedActDense": ProjectionGroup(("wi_0", "wi_1")),
}
CROSS_ATTENTION = "EncDecAttention"  # T5's name for an attention whose keys come from another input

# For each block, the norms whose result goes to one child and nowhere else, each with that child.
BLOCKS = {
    **{
        f"{family}DecoderLayer": {
            "input_layernorm": "self_attn",
            "pre_feedforward_layernorm" if family in ("Gemma2", "Gemma3") else "post_attention_layernorm": "mlp",
        }
        for family in _DECODERS
    },
    "T5LayerSelfAttention": {"layer_norm": "SelfAttention"},
    "T5LayerFF": {"layer_norm": "DenseReluDense"},
}

# Classes whose forward does nothing to the logits between `lm_head` and `loss_function`, except that those marked True
# apply `config.final_logit_softcapping`.
SOFTCAPS = {
    "LlamaForCausalLM": False,
    "MistralForCausalLM": False,
    "Qwen2ForCausalLM": False,
    "Qwen3ForCausalLM": False,
    "GemmaForCausalLM": False,
    "Gemma2ForCausalLM": True,
    "Gemma3ForCausalLM": True,
    "GPT2LMHeadModel": False,
}

# Siblings that vLLM joins into one matrix.
FUSED_WHEN_SERVED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)

_TANH_FORMS = ("GELUTanh", "PytorchGELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation")
ACTIVATIONS = {"GELUActivation": "gelu", "SiLUActivation": "silu", **dict.fromkeys(_TANH_FORMS, "gelu-tanh")}


def transformers_name(module: Any) -> str | None:
    """The name of the module's class, if transformers defines it. A user's subclass has another module."""
    defined = module._original if isinstance(module, Patched) else type(module)
    return defined.__name__ if defined.__module__.startswith("transformers.") else None


def is_pretrained(module: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).mro())


def is_conv1d(module: nn.Module) -> bool:
    return any(base.__name__ == "Conv1D" and base.__module__.startswith("transformers.") for base in type(module).mro())


def declared_heads(module: nn.Module) -> set[nn.Module]:
    """What `get_output_embeddings()` names, and all inside it, for each model that a wrapper or a container holds."""
    declare = getattr(module, "get_output_embeddings", None)
    head = declare() if callable(declare) else None
    if isinstance(head, nn.Module):
        return set(head.modules())
    return {head for child in module.children() for head in declared_heads(child)}


def has_stock_loss(model: Any) -> bool:
    return model.loss_function is sys.modules["transformers.loss.loss_utils"].ForCausalLMLoss


def causal_name(kind: type[nn.Module]) -> str | None:
    """The class in `SOFTCAPS` whose forward this one has, if any. A subclass may have inherited it."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    stock = owner.__module__.startswith("transformers.models.") and kind.forward.__module__ == owner.__module__
    known = stock and owner.__name__ in SOFTCAPS and code is not None and "loss_function" in code.co_names
    return owner.__name__ if known else None


def own_checkpointers(module: nn.Module) -> list[Any]:
    if is_pretrained(module) and module.supports_gradient_checkpointing:
        return [module]
    return [found for child in module.children() for found in own_checkpointers(child)]


def _switch(model: Any, verb: str) -> Callable[..., None]:
    """transformers has renamed the pair."""
    return getattr(model, f"activation_checkpointing_{verb}", None) or getattr(model, f"gradient_checkpointing_{verb}")


def enable_checkpointing(model: Any) -> None:
    """transformers adds a hook that only the reentrant mode needs, and that cannot be pickled."""
    had_hook = _has_input_hook(model)
    _switch(model, "enable")({"use_reentrant": False})
    if not had_hook and _has_input_hook(model):
        model.disable_input_require_grads()


def disable_checkpointing(model: Any) -> None:
    _switch(model, "disable")()


def _has_input_hook(model: Any) -> bool:
    return bool(vars(model).get("_require_grads_hooks") or vars(model).get("_require_grads_hook"))


def warn_on_save_pretrained(module: nn.Module) -> None:
    if is_pretrained(module) and _warn_of_save_pretrained not in module._state_dict_pre_hooks.values():
        module.register_state_dict_pre_hook(_warn_of_save_pretrained)


def _warn_of_save_pretrained(model: nn.Module, *_: Any) -> None:
    """It does not raise, since a Trainer's checkpoints come this way, and those do load into a frozen model."""
    caller = sys._getframe(2)  # of `state_dict`
    is_saving = caller.f_code.co_name == "save_pretrained" and caller.f_globals["__name__"].startswith("transformers.")
    if is_saving and any(isinstance(module, FrozenLinear) for module in model.modules()):
        warnings.warn(
            "save_pretrained writes a frozen model's packed weights as they are, and from_pretrained would put random "
            "weights in their place. Use gpuopt.export or gpuopt.save",
            stacklevel=4,
        )


def is_adapter(names: list[str]) -> bool:
    return any(part in ("lora_A", "lora_B") for name in names for part in name.split("."))


def is_trained_copy(names: list[str]) -> bool:
    return any("modules_to_save" in name.split(".") for name in names)


def has_adapters(model: nn.Module) -> bool:
    injected = any(type(module).__module__.startswith("peft.") for module in model.modules())
    return injected or getattr(model, "_hf_peft_config_loaded", False)


def untranspose_adapter(module: nn.Module) -> None:
    """PEFT transposes a Conv1D's weight, which a frozen layer lays out as a Linear's."""
    if isinstance(module._modules.get("base_layer"), FrozenLinear):
        for part in module.modules():
            if getattr(part, "fan_in_fan_out", False):
                vars(part)["fan_in_fan_out"] = False


def has_foreign_forward(linear: nn.Module) -> bool:
    """Whether its forward has been replaced, other than by the hook with which a `device_map` moves its input."""
    hook = getattr(linear, "_hf_hook", None)
    only_moves = type(hook).__name__ == "AlignDevicesHook" and not getattr(hook, "offload", True)
    if only_moves and isinstance(linear.forward, partial) and linear.forward.func.__module__ == "accelerate.hooks":
        return not is_bound(linear._old_forward, type(linear).forward, linear)
    return has_own_forward(linear)


def fused_when_served(names: Iterable[str]) -> list[list[str]]:
    """The sets of these layers that an inference engine joins into one matrix, with one NVFP4 tensor scale."""
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name in names:
        parent, _, own = name.removesuffix(".base_layer").rpartition(".")  # PEFT wraps a layer in place
        for siblings in FUSED_WHEN_SERVED:
            if own in siblings:
                groups.setdefault((parent, siblings), []).append(name)
    return [group for group in groups.values() if len(group) > 1]
