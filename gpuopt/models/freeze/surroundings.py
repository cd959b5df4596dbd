"""Adjusting the modules of other libraries around layers that have just been frozen."""

import sys
import warnings
from typing import Any

from torch import nn

from gpuopt.models.convert.encoders import disable_encoder_fast_paths
from gpuopt.models.hf import is_pretrained
from gpuopt.nn.frozen import FrozenLinear


def adjust_surroundings(model: nn.Module) -> None:
    disable_encoder_fast_paths(model)
    for module in model.modules():
        if isinstance(module._modules.get("base_layer"), FrozenLinear):
            for part in module.modules():  # PEFT transposes a Conv1D's weight, which is now laid out as a Linear's
                if getattr(part, "fan_in_fan_out", False):
                    vars(part)["fan_in_fan_out"] = False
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
