"""`export`: writing a frozen model of transformers as a checkpoint that other libraries read."""

import copy
import os
import re
import warnings
from typing import Any

from torch import nn

from gpuopt.models.discover import check_model
from gpuopt.models.hf import declared_heads, has_adapters, is_pretrained, loaded_ties
from gpuopt.models.io.export import caveats, refusals
from gpuopt.models.io.export.caveats import Layers
from gpuopt.models.io.export.config import bitnet_config, compressed_tensors_config
from gpuopt.models.io.export.experts import export_experts
from gpuopt.models.io.export.layouts import exported_parts
from gpuopt.models.io.export.names import StoredNames, stored_names
from gpuopt.models.io.staging import check_path, staged_directory
from gpuopt.models.io.state import check_has_values, frozen_layers, modules_of, separate, slots_of, some, unwrap
from gpuopt.models.trace.initialize import needs_weights_of
from gpuopt.nn.bit import Ternary
from gpuopt.nn.frozen import Frozen
from gpuopt.nn.frozen_experts import FrozenExperts
from gpuopt.quant.frozen.layout import Packed
from gpuopt.runtime.checks import check_flag

SHARD_BYTES = 5 * 10**9  # one shard at a time is in host memory
_CHECKPOINT_FILE = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(generation_)?config\.json"
# By a base class of what is given as `tokenizer`: an earlier one's files that would be read in place of its own.
_TOKENIZER_FILE = r"(tokenizer|added_tokens|special_tokens_map)\.json|chat_template\.jinja|additional_chat_templates/"
_OVERRIDING = {"PreTrainedTokenizerBase": _TOKENIZER_FILE, "ProcessorMixin": rf"{_TOKENIZER_FILE}|chat_template\.json"}


def export(
    model: nn.Module,
    directory: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    fp8_activations: bool = False,
    pack_experts: bool = False,
) -> None:
    """Write a frozen model as a Hugging Face checkpoint, for transformers, vLLM or SGLang. The model is not changed.

    NVFP4, MXFP4, MXFP8 and block FP8 get the layouts of compressed-tensors, and ternary gets BitNet's. The manual says
    which reader takes which. This warns if one that does is known to refuse or misread this particular model.

    Args:
        model: A `PreTrainedModel` of transformers. As with its `save_pretrained`, only rank 0 writes.
        directory: Made if need be. An earlier checkpoint in it is replaced, and other files stay. If this raises, it is
            as it was.
        tokenizer: A tokenizer or a processor of transformers, to write beside the model.
        fp8_activations: Declare that the reader is to quantize the inputs of FP8 layers as they arrive. SGLang reads
            those formats only so, and vLLM then runs block FP8 on FP8 tensor cores. The weights are the same.
        pack_experts: Write frozen experts packed in any format, for vLLM or SGLang. transformers reads packed experts
            only in MXFP4, so otherwise the others are written decoded. It reads an NVFP4 mixture neither way.

    Raises:
        ValueError: The model is not frozen, or holds something that the layouts or their loaders cannot take.
        OSError: The files cannot be written, as when the disk is full.
    """
    check_model(model)
    check_flag("fp8_activations", fp8_activations)
    check_flag("pack_experts", pack_experts)
    overriding = [_OVERRIDING[base.__name__] for base in type(tokenizer).__mro__ if base.__name__ in _OVERRIDING]
    if tokenizer is not None and not overriding:
        raise TypeError(f"tokenizer must be a tokenizer or a processor of transformers; got {type(tokenizer).__name__}")
    directory = check_path("directory", directory)
    if any(path.exists() and not path.is_dir() for path in (directory, *directory.parents)):
        raise NotADirectoryError(f"directory must be a folder, or a name for a new one; got {directory}")
    pretrained = _pretrained(model)
    frozen, slots = frozen_layers(pretrained), slots_of(pretrained)
    experts = {name: layer for name, layer in frozen.items() if isinstance(layer, FrozenExperts)}
    layers = {name: layer for name, layer in frozen.items() if name not in experts}
    linears = {name: module for name, module in modules_of(pretrained) if isinstance(module, nn.Linear | Ternary)}
    check_has_values(slots)
    refusals.check_layers(frozen, linears)
    refusals.check_shared_scales(layers)
    refusals.check_experts(pretrained, layers)

    parts = {
        name: exported_parts(layer.format, Packed._make(layer._parts()), layer._shape()[1])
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
    if fp8_activations:
        refusals.check_activations(frozen, written.formats)
    if any(layer.format == "ternary" for layer in layers.values()):
        config = bitnet_config(list(layers), ignored, pretrained._keep_in_fp32_modules or ())
        found = list(caveats.of_bitnet(layers, pretrained.dtype))
    else:
        config, found = _compressed(pretrained, layers, ignored, stored, written.formats, fp8_activations)
    proxy.config.quantization_config = config
    for caveat in (*written.caveats, *found):
        warnings.warn(caveat, stacklevel=2)
    stale = "|".join([_CHECKPOINT_FILE, *overriding])
    with staged_directory(directory, re.compile(stale).fullmatch, last="config.json") as staged:
        proxy.save_pretrained(staged, state_dict=state, max_shard_size=SHARD_BYTES)
        if tokenizer is not None and any(staged.iterdir()):  # other ranks write nothing
            tokenizer.save_pretrained(staged)


def _compressed(
    model: Any, layers: Layers, ignored: list[str], stored: StoredNames, experts: dict[str, str], fp8_activations: bool
) -> tuple[dict[str, Any], list[str]]:
    """The `quantization_config` of compressed-tensors, and the caveats. `experts` has the packed ones' formats."""
    formats = {key: layer.format for name, layer in layers.items() for key in (name, stored.frozen[name])} | experts
    declared, used = declared_heads(model), set(formats.values())
    heads = [key for name, layer in layers.items() if layer in declared for key in (name, stored.frozen[name])]
    is_composite = model.config.get_text_config() is not model.config
    config = compressed_tensors_config(
        formats, heads, ignored + stored.matrices, stored.experts, fp8_activations, is_composite
    )
    fp4 = {layer for layer in layers.values() if layer.format in caveats.FP4_FORMATS}
    needs_weights = bool(fp4) and needs_weights_of(model, fp4)
    if needs_weights and len(used) == 1:
        config["dequantize"] = True  # as it loads, and not at the first call. Engines ignore the key
    found = [
        *caveats.of_transformers(used, stored.rearranged, model.dtype, needs_weights),
        *caveats.of_engines(model, layers, [*layers, *ignored], heads, () if fp8_activations else experts.values()),
    ]
    return config, found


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


def _has_tied_frozen_head(model: Any, layers: Layers) -> bool:
    """Whether the loader would put the embedding in a frozen head's place. Other such ties are refused."""
    ties = loaded_ties(model)
    tied = [name for name in layers if f"{name}.weight" in (*ties, *ties.values())]
    head = model.get_output_embeddings()
    # In the T5 family, tie_word_embeddings also decides whether the decoder's output is scaled.
    can_untie = head is not None and not getattr(model.config, "is_encoder_decoder", False)
    refused = [name for name in tied if not can_untie or layers[name] is not unwrap(head)]
    if refused:
        raise ValueError(f"model must leave {some(refused)} unfrozen, since a {type(model).__name__} ties the weight")
    return bool(tied)
