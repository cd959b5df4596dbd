"""The special cases for transformers, PEFT and accelerate. Their classes go by name, so none of them is imported."""

import contextlib
import dataclasses
import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from gpuopt.nn.frozen import Frozen, FrozenLinear
from gpuopt.nn.observers import child_of, has_own_forward, is_bound, plain_class

_TANH_FORMS = ("GELUTanh", "PytorchGELUTanh", "NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation")
ACTIVATIONS = {"GELUActivation": "gelu", "SiLUActivation": "silu", **dict.fromkeys(_TANH_FORMS, "gelu-tanh")}


def transformers_name(module: Any) -> str | None:
    """The name of the module's class, if transformers defines it. A user's subclass has another module."""
    defined = plain_class(module)
    return defined.__name__ if defined.__module__.startswith("transformers.") else None


def is_pretrained(module: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).mro())


def is_conv1d(module: nn.Module) -> bool:
    return any(base.__name__ == "Conv1D" and base.__module__.startswith("transformers.") for base in type(module).mro())


def experts_interface(module: nn.Module) -> Any:
    """The `ExpertsInterface` in which the module's forward looks its implementation up, if it does."""
    if not hasattr(module, "is_transposed") or not inspect.isfunction(forward := plain_class(module).forward):
        return None
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))
    return cells["experts_interface"].cell_contents if "experts_interface" in cells else None


def has_experts_flags(module: nn.Module) -> bool:
    """Whether its class, or one above it, is on an `ExpertsInterface`."""
    return all(flag in vars(module) for flag in ("has_gate", "has_bias", "is_transposed", "config"))


def has_default_gate(experts: Any) -> bool:
    return "_apply_gate" not in vars(experts) and type(experts)._apply_gate.__name__ == "_default_apply_gate"


def has_parallel_forward(module: nn.Module) -> bool:
    """Whether expert or tensor parallelism has wrapped its forward."""
    return getattr(vars(module).get("forward"), "__module__", "").startswith(
        ("transformers.distributed", "transformers.integrations.tensor_parallel")
    )


def declared_heads(module: nn.Module) -> set[nn.Module]:
    """What `get_output_embeddings()` names, and all inside it, for each model that a wrapper or a container holds."""
    declare = getattr(module, "get_output_embeddings", None)
    head = declare() if callable(declare) else None
    if isinstance(head, nn.Module):
        return set(head.modules())
    return {head for child in module.children() for head in declared_heads(child)}


def pretrained_models(module: nn.Module, checkpointing: bool = False) -> list[Any]:
    """The outermost ones; with `checkpointing`, the outermost that can checkpoint themselves."""
    if is_pretrained(module) and (not checkpointing or module.supports_gradient_checkpointing):
        return [module]
    return [found for child in module.children() for found in pretrained_models(child, checkpointing)]


def sample_inputs(model: Any, labels: bool) -> dict[str, Any]:
    """Keywords on which a model's forward can be recorded. With `labels`, those of a language model's loss."""
    takes, config, name = inspect.signature(model.forward).parameters, model.config, model.main_input_name
    tokens = torch.arange(4, 20, device="cpu").view(2, 8)
    inputs: dict[str, Any] = {"input_ids": tokens} if "input_ids" in takes or name == "input_ids" else {}
    if name == "pixel_values":
        size = getattr(config, "image_size", 224)
        size = size if isinstance(size, tuple | list) else (size, size)
        inputs[name] = torch.empty(2, getattr(config, "num_channels", 3), *size, dtype=model.dtype, device="meta")
    if getattr(config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = tokens
    return inputs | ({"labels": tokens} if labels else {})


def is_config(value: object) -> bool:
    return any(base.__name__.lower() == "pretrainedconfig" for base in type(value).__mro__)


def recordable_settings(config: Any) -> dict[str, Any]:
    """For the copy of a configuration, so that its model runs in plain PyTorch, with no cache and no hooks."""
    settings = {"_experts_implementation_internal": "eager", "use_cache": False, "output_router_logits": False}
    if vars(config).get("_attn_implementation_internal") != "sdpa":
        settings["_attn_implementation_internal"] = "eager"
    return {name: value for name, value in settings.items() if name in vars(config)}


def stop_checkpointing(twin: nn.Module) -> None:
    vars(twin).update(
        {name: False for name in ("gradient_checkpointing", "activation_checkpointing") if vars(twin).get(name) is True}
    )


@contextlib.contextmanager
def without_logging() -> Iterator[None]:
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def final_outputs(output: Any) -> Any:
    """Without what a model also returns of its layers."""
    if dataclasses.is_dataclass(output) and not isinstance(output, dict):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    inner = ("hidden_states", "attentions", "router_logits", "aux_loss", "past_key_values")
    return (
        [value for key, value in output.items() if not str(key).endswith(inner)] if isinstance(output, dict) else output
    )


def kept_in_float32(model: nn.Module) -> set[nn.Module]:
    """The modules that a model declares too sensitive for 16 bits."""
    kept = set()
    for owner in filter(is_pretrained, model.modules()):
        declared = [
            *(getattr(owner, "_keep_in_fp32_modules", None) or ()),
            *(getattr(owner, "_keep_in_fp32_modules_strict", None) or ()),
        ]
        kept |= {module for name, module in owner.named_modules() for part in declared if f".{part}." in f".{name}."}
    return kept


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


def drop_lost_ties(module: Any) -> None:
    """Some families give their ties as patterns, and `tie_weights` raises if one of those matches no Parameter."""
    if not (is_pretrained(module) and hasattr(module, "all_tied_weights_keys")):
        return
    try:
        module.get_expanded_tied_weights_keys()
    except ValueError:
        left = dict(module.named_parameters(remove_duplicate=False))
        module._tied_weights_keys = {a: b for a, b in module.all_tied_weights_keys.items() if a in left and b in left}


def loaded_ties(model: Any) -> dict[str, str]:
    """The ties that `from_pretrained` makes in a model of this configuration."""
    ties = dict(model.all_tied_weights_keys)  # which lacks any that the model's own checkpoint broke
    with contextlib.suppress(ValueError):  # a pattern among them matches only frozen weights
        ties |= model.get_expanded_tied_weights_keys(all_submodels=True)
    return ties


def warn_on_save_pretrained(module: nn.Module) -> None:
    if is_pretrained(module) and _warn_of_save_pretrained not in module._state_dict_pre_hooks.values():
        module.register_state_dict_pre_hook(_warn_of_save_pretrained)


def _warn_of_save_pretrained(model: nn.Module, *_: Any) -> None:
    """It does not raise, since a Trainer's checkpoints come this way, and those do load into a frozen model."""
    caller = sys._getframe(2)  # of `state_dict`
    is_saving = caller.f_code.co_name == "save_pretrained" and caller.f_globals["__name__"].startswith("transformers.")
    if is_saving and any(isinstance(module, Frozen) for module in model.modules()):
        warnings.warn(
            "save_pretrained writes a frozen model's packed weights as they are, and from_pretrained would put random "
            "weights in their place. Use gpuopt.export or gpuopt.save",
            stacklevel=4,
        )


def is_adapter(names: list[str]) -> bool:
    return any(part in ("lora_A", "lora_B") for name in names for part in name.split("."))


def is_lora_linear(module: nn.Module) -> bool:
    """Whether it is PEFT's LoRA layer for a Linear, with PEFT's own forward, in a release that lists its variants."""
    kind, home = plain_class(module), "peft.tuners.lora.layer"
    if (kind.__module__, kind.__name__) != (home, "Linear") or not hasattr(module, "lora_variant"):
        return False
    return kind.forward.__module__ == home and not hasattr(kind.forward, "__wrapped__")


def is_trained_by_peft(names: list[str]) -> bool:
    """Whether PEFT trains this layer: as its copy of one of the model's, or in the encoder of a learned prompt."""
    return any(part in ("modules_to_save", "prompt_encoder") for name in names for part in name.split("."))


def is_wrapped_by_peft(names: list[str]) -> bool:
    return any(name.rpartition(".")[2] == "base_layer" for name in names)


def has_adapters(model: nn.Module) -> bool:
    injected = any(type(module).__module__.startswith("peft.") for module in model.modules())
    return injected or getattr(model, "_hf_peft_config_loaded", False)


def untranspose_adapter(module: nn.Module) -> None:
    """PEFT transposes a Conv1D's weight, which a frozen layer lays out as a Linear's."""
    if isinstance(child_of(module, "base_layer"), FrozenLinear):
        for part in module.modules():
            if getattr(part, "fan_in_fan_out", False):
                vars(part)["fan_in_fan_out"] = False


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether its forward has been replaced, other than by the hook with which a `device_map` moves its input."""
    hook = getattr(module, "_hf_hook", None)
    only_moves = type(hook).__name__ == "AlignDevicesHook" and not getattr(hook, "offload", True)
    if only_moves and isinstance(module.forward, partial) and module.forward.func.__module__ == "accelerate.hooks":
        return not is_bound(module._old_forward, type(module).forward, module)
    return has_own_forward(module)
