"""`export`: writing a frozen model of transformers as a checkpoint that other libraries read."""

import copy
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gpuopt.models.discover import check_model
from gpuopt.models.hf import fused_when_served, has_adapters, is_pretrained, transformers_name
from gpuopt.models.io.export.experts import export_experts
from gpuopt.models.io.export.layouts import bitnet_config, compressed_tensors_config, exported_parts, layout_skip_reason
from gpuopt.models.io.export.names import stored_names
from gpuopt.models.io.staging import check_path, staged_directory
from gpuopt.models.io.state import check_has_values, frozen_layers, modules_of, separate, slots_of, some, unwrap
from gpuopt.models.report import summarize
from gpuopt.nn.bit import Ternary
from gpuopt.nn.frozen import Frozen, FrozenLinear
from gpuopt.nn.frozen_experts import FrozenExperts
from gpuopt.quant.frozen.layout import Packed
from gpuopt.runtime.checks import check_flag

Layers = dict[str, FrozenLinear]
SHARD_BYTES = 5 * 10**9  # one shard at a time is in host memory
_CHECKPOINT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(generation_)?config\.json")


def export(model: nn.Module, directory: str | os.PathLike[str], *, pack_experts: bool = False) -> None:
    """Write a frozen model as a weight-only Hugging Face checkpoint. The model is not changed.

    NVFP4, MXFP4, MXFP8 and block FP8 get the layouts of compressed-tensors, and ternary gets BitNet's.

    Args:
        model: A `PreTrainedModel` of transformers. As with its `save_pretrained`, only rank 0 writes.
        directory: Made if need be. An earlier checkpoint in it is replaced, and other files stay. If this raises, it is
            as it was.
        pack_experts: Write frozen experts packed in any format, for vLLM or SGLang. transformers reads packed experts
            only in MXFP4, so otherwise the others are written decoded. It reads an NVFP4 mixture neither way.

    Raises:
        ValueError: The model is not frozen, or holds something that the layouts or their loaders cannot take.
    """
    check_model(model)
    check_flag("pack_experts", pack_experts)
    directory = check_path("directory", directory)
    if any(path.exists() and not path.is_dir() for path in (directory, *directory.parents)):
        raise NotADirectoryError(f"directory must be a folder, or a name for a new one; got {directory}")
    pretrained = _pretrained(model)
    frozen, slots = frozen_layers(pretrained), slots_of(pretrained)
    experts = {name: layer for name, layer in frozen.items() if isinstance(layer, FrozenExperts)}
    layers = {name: layer for name, layer in frozen.items() if name not in experts}
    linears = {name: module for name, module in modules_of(pretrained) if isinstance(module, nn.Linear | Ternary)}
    check_has_values(slots)
    _check_layers(frozen, linears)
    _check_shared_scales(layers)
    _check_experts(pretrained, layers)

    parts = {
        name: exported_parts(layer.format, Packed._make(layer._parts()), layer.in_features)
        for name, layer in layers.items()
    }
    state = {
        name: slot.tensor.detach()
        for name, slot in slots.items()
        if slot.is_persistent and not (isinstance(slot.module, Frozen) and slot.key.endswith(Packed._fields))
    }
    state |= {f"{name}.{key}": part for name in layers for key, part in parts[name].items()}
    written = export_experts(pretrained, experts, {layer.format for layer in frozen.values()}, pack_experts)
    if not (layers or written.formats):
        raise ValueError("\n".join(["model has nothing that would be exported packed.", *written.caveats]))
    stored = stored_names(pretrained, state | written.decoded, parts)
    state |= written.decoded | written.packed
    # save_pretrained writes to the model's config.
    proxy = copy.copy(pretrained)
    proxy.config = copy.deepcopy(pretrained.config)
    if _has_tied_frozen_head(pretrained, layers):
        proxy.config.tie_word_embeddings = proxy.config.get_text_config().tie_word_embeddings = False
        state = separate(state)
    ignored = [name for name in linears if name not in layers]
    if any(layer.format == "ternary" for layer in layers.values()):
        config = bitnet_config(list(layers), ignored, pretrained._keep_in_fp32_modules or ())
    else:  # transformers looks a layer up by its name in the model, and vLLM by its name in the checkpoint
        formats = {key: layer.format for name, layer in layers.items() for key in (name, stored.frozen[name])}
        config = compressed_tensors_config(formats | written.formats, list(dict.fromkeys(ignored + stored.matrices)))
    proxy.config.quantization_config = config
    for caveat in (*written.caveats, *_caveats(frozen, linears, stored.rearranged, pretrained.dtype)):
        warnings.warn(caveat, stacklevel=2)
    with staged_directory(directory, _CHECKPOINT_FILE.fullmatch, last="config.json") as staged:
        proxy.save_pretrained(staged, state_dict=state, max_shard_size=SHARD_BYTES)


def _pretrained(model: nn.Module) -> Any:
    model = unwrap(model)
    if has_adapters(model):
        raise ValueError(
            "model must have no PEFT adapters. Write them with save_pretrained and export what unload() returns, or "
            "merge them into the unfrozen model and freeze that"
        )
    if not is_pretrained(model):
        raise TypeError(
            f"model must be a PreTrainedModel of transformers; got {type(model).__name__}. gpuopt.save takes any module"
        )
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError(f"model must be quantized by gpuopt alone; got one with a {type(model.hf_quantizer).__name__}")
    return model


def _check_layers(layers: dict[str, Any], linears: dict[str, Any]) -> None:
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


def _check_experts(model: nn.Module, layers: Layers) -> None:
    has_experts = any(transformers_name(module) == "Llama4TextExperts" for module in model.modules())
    if has_experts and any(layer.format != "ternary" for layer in layers.values()):
        raise ValueError(
            "model must have no Llama 4 experts: they are not frozen, and compressed-tensors' loader would drop them. "
            "Use gpuopt.save"
        )


def _check_shared_scales(layers: Layers) -> None:
    for group in fused_when_served(name for name, layer in layers.items() if layer.format == "nvfp4"):
        scales = {tuple(layers[name].get_buffer("factor").tolist()) for name in group}
        if len(scales) > 1:
            raise ValueError(
                f"model must have one NVFP4 scale for {some(group)}, which vLLM joins into one matrix; got "
                f"{len(scales)}. Freeze them in one call"
            )


def _caveats(
    layers: dict[str, Any], linears: dict[str, Any], rearranged: list[str], dtype: torch.dtype
) -> Iterator[str]:
    """How a reader will fall short, on a checkpoint that is valid."""
    format_of = {name: layer.format for name, layer in layers.items()}
    formats = set(format_of.values())
    if formats == {"ternary"}:
        if unrounded := [name for name, layer in layers.items() if not layer.rounds_tokens]:
            yield f"results will differ: the BitNet loader rounds tokens to 8 bits, and {some(unrounded)} here do not"
        if dtype == torch.float16:
            yield "load this export in bfloat16 or float32: in float16 the BitNet loader's scales overflow"
        return
    if dtype != torch.bfloat16 and formats != {"fp8-128x128"}:
        remedy = "dtype=torch.bfloat16" + (" or dequantize=True" if len(formats) == 1 else "")
        yield f"load this export with {remedy}: compressed-tensors decodes to bfloat16, and the model is {dtype}"
    if len(formats) > 1:
        yield "load this export without dequantize=True, with which transformers reads every layer as one format"
    groups = fused_when_served(linears)
    if unlike := [name for group in groups if len(set(map(format_of.get, group))) > 1 for name in group]:
        yield f"vLLM needs one format for the projections that it joins, and these differ: {some(unlike)}"
    if rearranged and formats & {"nvfp4", "mxfp4"}:
        yield f"transformers may not load this export: in an FP4 checkpoint it expects {some(rearranged)} to be packed"


def _has_tied_frozen_head(model: Any, layers: Layers) -> bool:
    """Whether the loader would put the embedding in a frozen head's place. Other such ties are refused."""
    ties = model.all_tied_weights_keys
    tied = [name for name in layers if f"{name}.weight" in (*ties, *ties.values())]
    head = model.get_output_embeddings()
    # In the T5 family, tie_word_embeddings also decides whether the decoder's output is scaled.
    can_untie = head is not None and not getattr(model.config, "is_encoder_decoder", False)
    refused = [name for name in tied if not can_untie or layers[name] is not unwrap(head)]
    if refused:
        raise ValueError(f"model must leave {some(refused)} unfrozen, since a {type(model).__name__} ties the weight")
    return bool(tied)
