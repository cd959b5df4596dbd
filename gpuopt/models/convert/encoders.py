"""Turning off the fast path of PyTorch's encoders, which would bypass their converted or frozen Linears."""

from functools import partial
from typing import Any

from torch import nn

from gpuopt.models.convert.patching import on_revert
from gpuopt.nn.bit import BitLinear
from gpuopt.nn.frozen import FrozenLinear
from gpuopt.nn.linear import MXLinear


def _stay_on_slow_path(module: nn.Module, args: object) -> None:
    """A hook that does nothing: nn.TransformerEncoderLayer calls its children only if it or they have a hook."""


def disable_encoder_fast_paths(model: nn.Module) -> None:
    """Keep PyTorch's encoders from reading the weights directly in evaluation, in full precision and unannounced."""
    for module in model.modules():
        if not isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            continue
        layers = [child for child in module.modules() if isinstance(child, MXLinear | BitLinear | FrozenLinear)]
        if layers and isinstance(module, nn.TransformerEncoder):
            on_revert(module, partial(_use_nested_tensor, module.use_nested_tensor))
            module.use_nested_tensor = False
        elif layers and _stay_on_slow_path not in module._forward_pre_hooks.values():
            on_revert(module, partial(_remove_hook, module.register_forward_pre_hook(_stay_on_slow_path).id))


def _use_nested_tensor(use: bool, encoder: Any) -> None:
    encoder.use_nested_tensor = use and not _holds_frozen(encoder)


def _remove_hook(key: int, layer: nn.Module) -> None:
    if not _holds_frozen(layer):
        layer._forward_pre_hooks.pop(key, None)


def _holds_frozen(module: nn.Module) -> bool:
    return any(isinstance(child, FrozenLinear) for child in module.modules())
