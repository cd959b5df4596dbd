"""PEFT's LoRA layers as projections of the node, whether they are added before `convert` or after it."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from gpuopt.models import hf
from gpuopt.models.convert.patching import UNFUSED, Patch, patch
from gpuopt.models.discover import is_tensor_parallel
from gpuopt.nn.deferred.value import Deferred, resolve
from gpuopt.nn.fusion import is_fusable
from gpuopt.nn.linear import Projecting, Quantized
from gpuopt.nn.observers import child_of, is_unobserved
from gpuopt.quant.linear.function import try_fused
from gpuopt.quant.linear.node import Adapter, Projection
from gpuopt.quant.linear.spec import Scaling
from gpuopt.quant.lowrank.request import DROP_BITS
from gpuopt.quant.recipe import Recipe, quantizes_all

Tensor = torch.Tensor
_HIGHEST_RANK = 256  # beyond it the products are no longer thin, and ordinary matmuls are faster


class LoraPatch(Patch, Projecting):
    """It stands for its base layer. PEFT's state can change at any time, so each call reads it."""

    _adapts = True

    @property
    def recipe(self) -> Recipe:
        return self._modules["base_layer"].recipe  # type: ignore[union-attr, return-value]

    def _adapter(self: Any) -> Adapter | str | None:
        """What a call adds to the base layer's output, if anything; or why a node cannot add that."""
        modules = self._modules
        if not is_fusable(modules["base_layer"], Quantized):
            return "its base layer is not converted, or has a hook"
        if self.disable_adapters or self.merged:
            return "it is about to unmerge" if self.disable_adapters and self.merged else None
        names = [name for name in self.active_adapters if name in modules["lora_A"]._modules]
        if len(names) != 1:
            return "several adapters are active" if names else None
        name = names[0]
        if name in self.lora_variant:
            return f"it is a variant of LoRA ({type(self.lora_variant[name]).__name__})"
        a, b, dropout = [modules[part]._modules[name] for part in ("lora_A", "lora_B", "lora_dropout")]
        if not (type(a) is type(b) is nn.Linear and type(dropout) in (nn.Dropout, nn.Identity)):
            return "a part of its adapter has been replaced"
        if not (is_unobserved(a) and is_unobserved(b) and is_unobserved(dropout)):
            return "a part of its adapter has a hook"
        if a.bias is not None or b.bias is not None:
            return "its adapter has a bias"
        scale, probability = self.scaling[name], dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        if not isinstance(scale, int | float):
            return "its scale is a tensor, as for a compiled hotswap"
        if probability > 1 - 2**-DROP_BITS:
            return "its dropout drops everything"
        if not 0 < a.weight.shape[0] <= _HIGHEST_RANK:
            return f"its rank is above {_HIGHEST_RANK}"
        return Adapter(a.weight, b.weight, Scaling(float(scale), float(probability)))

    def _projection(self: Any) -> Projection | None:
        adapter = self._adapter()
        return None if isinstance(adapter, str) else self._modules["base_layer"]._projection()._replace(adapter=adapter)

    def _width(self: Any) -> int:
        return self._modules["base_layer"]._width()

    def _held(self: Any) -> tuple[Any, ...]:
        modules = self._modules
        layers = [modules["base_layer"], *modules["lora_A"]._modules.values(), *modules["lora_B"]._modules.values()]
        return tuple([parameter for layer in layers for parameter in layer._parameters.values()])

    def _settings(self: Any) -> tuple[Any, ...]:
        scales = [scale for scale in self.scaling.values() if not isinstance(scale, Tensor)]
        return self.disable_adapters, self.training, *self.active_adapters, *scales

    def _multiply(self, x: Any) -> Tensor:
        if isinstance(x, Deferred):
            if x.is_open() and is_fusable(self._modules["base_layer"], Quantized):
                return x.project(self)
            x = x.realize()
        projection = self._projection()
        outputs = None if projection is None or projection.adapter is None else try_fused(x, [projection])
        return self._original.forward(self, x) if outputs is None else outputs[0]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return self._original.forward(self, *resolve(args), **resolve(kwargs))
        return self._multiply(args[0])


def base_of(layer: Any) -> Any:
    """The layer that a PEFT layer wraps, or the layer itself."""
    return layer if (base := child_of(layer, "base_layer")) is None else base


def fuse_adapter(module: nn.Module) -> None:
    """Patch the module if it is a LoRA layer around a converted one."""
    if hf.is_lora_linear(module) and not isinstance(module, Patch) and isinstance(base_of(module), Quantized):
        patch(module, LoraPatch)


def _on_registration(parent: nn.Module, name: str, module: nn.Module | None) -> None:
    """Every module in the process passes through this, so it looks at nothing but the class of any other."""
    if module is not None and hf.is_lora_linear(module) and not {UNFUSED, "_was_built"} & vars(base_of(module)).keys():
        fuse_adapter(module)


@functools.cache
def fuse_later_adapters() -> None:
    """From now on, patch each LoRA layer that takes the place of a layer that `convert` has changed."""
    register_module_module_registration_hook(_on_registration)


def describe_adapter(module: Any) -> tuple[str | None, str | None]:
    """Of a PEFT layer around a converted or frozen one: what its node adds, or why it runs its own forward."""
    if not isinstance(base_of(module), Quantized):
        return None, "its base layer is weight-only until it is converted"
    if not isinstance(module, LoraPatch) or not module._is_stock():
        is_lora = hf.is_lora_linear(module) and not hf.has_foreign_forward(module)
        return None, "convert has not fused this adapter" if is_lora else "only PEFT's own LoRA layer fuses"
    adapter = module._adapter()
    if hf.has_foreign_forward(module):
        adapter = "its forward has been replaced"
    if isinstance(adapter, Adapter) and not quantizes_all(module.recipe):
        adapter = "its base layer leaves a product in high precision"
    if is_tensor_parallel(base_of(module)):
        adapter = adapter and "its base layer's weight is a DTensor"
    return (None, adapter) if isinstance(adapter, str) else (None if adapter is None else "LoRA", None)
