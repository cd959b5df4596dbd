"""The layers that are compared, each made from a copy of the same bf16 `nn.Linear`."""

import copy
import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import gpuopt
from gpuopt.quant.recipe import RECIPES

HAS_TORCHAO = importlib.util.find_spec("torchao") is not None


def _torchao_float8(linear: nn.Linear, recipe: str) -> nn.Module:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    return convert_to_float8_training(nn.Sequential(linear), config=Float8LinearConfig.from_recipe_name(recipe))


class _TorchaoEmulatedMX(nn.Module):
    """torchao's MXFP8 as it runs without Blackwell: PyTorch casts, and bf16 products of the decoded values."""

    def __init__(self, linear: nn.Linear) -> None:
        from torchao.prototype.mx_formats import config, mx_linear
        from torchao.quantization.quantize_.common import KernelPreference

        super().__init__()
        self.weight, self.product = linear.weight, mx_linear.mx_mm
        casts = (config.MXFP8Dim0CastKernelChoice.TORCH, config.MXFP8Dim1CastKernelChoice.TORCH)
        elements = (torch.float8_e4m3fn,) * 3
        self.options = (*elements, 32, KernelPreference.EMULATED, *casts, config.ScaleCalculationMode.RCEIL, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.product.apply(x, self.weight, *self.options)


_MAKERS: dict[str, Callable[[nn.Linear], nn.Module]] = {
    "bf16": lambda linear: linear,
    **{name: partial(gpuopt.MXLinear.from_linear, recipe=name) for name in RECIPES},
    "mxfp8, W's copy saved": partial(gpuopt.MXLinear.from_linear, recipe=gpuopt.Recipe(requantize_weight=False)),
    "torchao tensorwise": partial(_torchao_float8, recipe="tensorwise"),
    "torchao rowwise": partial(_torchao_float8, recipe="rowwise"),
    "torchao MXFP8 emulated": _TorchaoEmulatedMX,
}


def make_layer(name: str, linear: nn.Linear) -> nn.Module:
    """The named layer. A name that ends in ", compiled" goes through torch.compile."""
    layer = _MAKERS[name.removesuffix(", compiled")](copy.deepcopy(linear))
    if name.endswith(", compiled"):
        return torch.compile(layer, fullgraph=True, dynamic=False)  # type: ignore[return-value]
    return layer
