"""How a reader will fall short, on a checkpoint that is valid."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from gpuopt.models.discover import find_linears
from gpuopt.models.io.state import some
from gpuopt.models.joined import fused_when_served, sharing_a_scale
from gpuopt.models.trace.roles import find_roles
from gpuopt.nn.frozen import FrozenLinear
from gpuopt.quant.frozen.layout import PACKINGS

Layers = dict[str, FrozenLinear]
FP4_FORMATS = frozenset({"nvfp4", "mxfp4"})
_WITH_PLAIN_HEADS = ("gemma2", "opt")  # families whose head vLLM is known to build unquantized, or not at all
_BLOCK_FP8 = PACKINGS["fp8-128x128"]


def of_bitnet(layers: Layers, dtype: torch.dtype) -> Iterator[str]:
    if unrounded := [name for name, layer in layers.items() if not layer.rounds_tokens]:
        yield f"results will differ: the BitNet loader rounds tokens to 8 bits, and {some(unrounded)} here do not"
    if dtype == torch.float16:
        yield "load this export in bfloat16 or float32: in float16 the BitNet loader's scales overflow"


def of_transformers(formats: set[str], rearranged: list[str], dtype: torch.dtype, needs_weights: bool) -> Iterator[str]:
    """`needs_weights` says that it reads the `weight` of an FP4 layer as it builds the model."""
    if dtype != torch.bfloat16 and formats != {"fp8-128x128"} and not needs_weights:
        remedy = "dtype=torch.bfloat16" + (" or dequantize=True" if len(formats) == 1 else "")
        yield f"load this export with {remedy}: compressed-tensors decodes to bfloat16, and the model is {dtype}"
    if len(formats) > 1 and needs_weights:
        yield "transformers cannot load this export: it can take this family's FP4 layers only if all have one format"
    elif len(formats) > 1:
        yield "load this export without dequantize=True, with which transformers reads every layer as one format"
    if rearranged and formats & FP4_FORMATS:
        yield f"transformers may not load this export: in an FP4 checkpoint it expects {some(rearranged)} to be packed"


def has_one_scale(layers: Layers, group: list[str]) -> bool:
    return len({tuple(layers[name].get_buffer("factor").tolist()) for name in group}) == 1


def of_engines(
    model: Any, layers: Layers, linears: list[str], heads: list[str], experts: Collection[str]
) -> Iterator[str]:
    """Of vLLM and SGLang.

    `linears` are the names of all the model's, frozen or not, and `experts` the formats of packed, weight-only experts.
    """
    format_of = {name: layer.format for name, layer in layers.items()}
    groups = fused_when_served(linears)
    if unlike := [name for group in groups if len(set(map(format_of.get, group))) > 1 for name in group]:
        yield f"vLLM needs one format for the projections that it joins, and these differ: {some(unlike)}"
    if nvfp4 := {name: layer for name, layer in layers.items() if layer.format == "nvfp4"}:
        groups = sharing_a_scale(nvfp4, find_roles(model, find_linears(model)).inputs)
        if apart := [name for group in groups if not has_one_scale(layers, group) for name in group]:
            yield (
                f"{some(apart)} read one input and differ in their NVFP4 scale. If vLLM joins them, it scales one "
                "wrongly. Freeze them in one call"
            )
    blocked = {name: layer for name, layer in layers.items() if layer.format == _BLOCK_FP8.name}
    leading = {name: layers[name].out_features for group in fused_when_served(blocked) for name in group[:-1]}
    if odd := {name: rows for name, rows in leading.items() if rows % _BLOCK_FP8.lines}:
        yield (
            f"vLLM refuses this export: in {_BLOCK_FP8.name} the projections that it joins must have a multiple of "
            f"{_BLOCK_FP8.lines} rows, and {some(f'{name} has {rows}' for name, rows in odd.items())}. Use mxfp8, or "
            "skip those groups"
        )
    if refused := [name for name in blocked if name in heads]:
        yield f"vLLM and SGLang refuse this export: they load no head in {_BLOCK_FP8.name}. Skip {some(refused)}"
    if heads and model.config.model_type in _WITH_PLAIN_HEADS:
        yield f"vLLM refuses this export: it takes the head of a {type(model).__name__} only unfrozen"
    if gates := [name for name in layers if name.endswith(".shared_expert_gate")]:
        yield f"vLLM refuses this export: it takes {some(gates)} only unfrozen"
    if _BLOCK_FP8.name in experts:
        yield "vLLM and SGLang refuse this export: they take experts in fp8-128x128 only with fp8_activations=True"
