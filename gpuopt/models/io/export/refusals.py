"""The models that no layout holds, or that a loader would misread."""

from typing import Any

from torch import nn

from gpuopt.models.hf import transformers_name
from gpuopt.models.io.export import caveats
from gpuopt.models.io.export.caveats import Layers
from gpuopt.models.io.export.config import FP8_FORMATS
from gpuopt.models.io.export.layouts import layout_skip_reason
from gpuopt.models.io.state import some
from gpuopt.models.joined import COMMONLY_FUSED, fused_when_served
from gpuopt.models.report import summarize
from gpuopt.nn.bit import Ternary
from gpuopt.nn.frozen import FrozenLinear
from gpuopt.quant.frozen.layout import PACKINGS


def check_layers(layers: dict[str, Any], linears: dict[str, Any]) -> None:
    formats = sorted({layer.format for layer in layers.values()})
    if "ternary" in formats and len(formats) > 1:
        raise ValueError(f"model must not mix ternary with other formats, which have another loader; got {formats}")
    problems, seen = {}, set()
    for name, layer in linears.items():
        if isinstance(layer, Ternary):
            problems[name] = "a BitLinear would be read as a plain Linear unless it is frozen"
        elif name in layers and layer in seen:
            problems[name] = "the loaders cannot share a frozen layer between two names"
        elif name in layers and (reason := layout_skip_reason(layer)):
            problems[name] = reason
        seen.add(layer)
    if problems:
        heading = "model has layers that cannot be exported. Skip them when freezing, or use gpuopt.save."
        raise ValueError("\n".join([heading, *summarize(problems)]))


def check_experts(model: nn.Module, layers: Layers) -> None:
    has_experts = any(transformers_name(module) == "Llama4TextExperts" for module in model.modules())
    if has_experts and any(layer.format != "ternary" for layer in layers.values()):
        raise ValueError(
            "model must have no Llama 4 experts: they are not frozen, and compressed-tensors' loader would drop them. "
            "Use gpuopt.save"
        )


def check_shared_scales(layers: Layers) -> None:
    for group in fused_when_served([name for name, layer in layers.items() if layer.format == "nvfp4"], COMMONLY_FUSED):
        if not caveats.has_one_scale(layers, group):
            raise ValueError(
                f"model must have one NVFP4 scale for {some(group)}, which vLLM joins into one matrix; got "
                "several. Freeze them in one call"
            )


def check_activations(layers: dict[str, Any], experts: dict[str, str]) -> None:
    widths = {
        name: layer.in_features
        for name, layer in layers.items()
        if isinstance(layer, FrozenLinear) and layer.format in FP8_FORMATS
    }
    if not (widths or set(experts.values()) & set(FP8_FORMATS)):
        formats = sorted({layer.format for layer in layers.values()})
        raise ValueError(
            f"fp8_activations must be False unless a layer is in {' or '.join(FP8_FORMATS)}; got True for {formats}"
        )
    if odd := [f"{name} has {width}" for name, width in widths.items() if width % PACKINGS[layers[name].format].block]:
        raise ValueError(
            f"fp8_activations must be False unless each layer in fp8-128x128 reads a multiple of 128 features; "
            f"got True, and {some(odd)}. Use mxfp8"
        )
