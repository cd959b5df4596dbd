"""Frozen weights beside bf16: one Linear, and a whole model that generates. Shapes are out x in."""

import copy
import gc
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import gpuopt
from benchmarks.jobs import Job, Model
from benchmarks.measure import (
    Row,
    average_seconds,
    captured,
    checked_error,
    kernel_seconds,
    label,
    random_matrix,
)
from benchmarks.model import HAS_TRANSFORMERS
from gpuopt.check.rounds import ROUNDS
from gpuopt.nn.frozen import FrozenLinear
from gpuopt.quant.frozen.layout import PACKINGS

LAYERS, PROMPT, GENERATED = 32, 128, 20
BATCHES = (
    ("bf16", (8192, 28672), (32, 64, 128, 256, 1024)),
    ("bf16", (4096, 4096), (32, 256)),
    ("FP8", (8192, 28672), (64, 256, 1024, 4096)),
    ("FP8", (4096, 4096), (256, 4096)),
)


def _speeds(
    shape: tuple[int, int], counts: Sequence[int], formats: Sequence[str] = tuple(PACKINGS), converted: bool = False
) -> Iterator[Row]:
    linear = nn.Linear(shape[1], shape[0], bias=False, device="cuda", dtype=torch.bfloat16)
    layers: dict[str, Any] = {format: copy.deepcopy(linear) for format in formats}
    for format, layer in layers.items():
        gpuopt.freeze(layer, format)
        if converted:
            gpuopt.convert(layer, include_head=True)
    for tokens in counts:
        x = random_matrix(tokens, shape[1])
        for format, layer in layers.items():
            checked_error(format, layer(x), F.linear(x, layer.dequantize(x.dtype)), 5e-2 if converted else 1e-2)
        works = {name: partial(layer, x) for name, layer in {"bf16": linear, **layers}.items()}
        with torch.no_grad():
            seconds = kernel_seconds(works, 9)
        speeds = {format: round(seconds["bf16"] / seconds[format], 2) for format in layers}
        yield {"weight": label(shape), "tokens": tokens, "bf16 us": round(seconds["bf16"] * 1e6, 1), **speeds}


def frozen() -> Iterator[Row]:
    """Speed as a multiple of bf16 F.linear's, in kernel time with a cold L2. QuIP#'s includes its rotations."""
    yield from _speeds((8192, 28672), (1, 8, 16, 4096))
    yield from _speeds((28672, 8192), (1, 16))
    yield from _speeds((4096, 4096), (1, 16))


def frozen_batches() -> Iterator[Row]:
    """The same for more tokens: weight-only, and after `convert`, where the cast of the input is included."""
    formats = ("mxfp8", "fp8-128x128", "nvfp4", "mxfp4")
    for inputs, shape, counts in BATCHES:
        yield from ({"inputs": inputs, **row} for row in _speeds(shape, counts, formats, inputs == "FP8"))


def _stacked(model: Model, layer: nn.Module) -> Model:
    """The model with copies of this layer for its own. Each has its own memory, so no cache helps."""
    stack = copy.deepcopy(model)
    stack.config.num_hidden_layers = LAYERS
    stack.model.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(LAYERS))
    for index, block in enumerate(stack.model.layers):
        block.self_attn.layer_idx = index
    return stack


def _tokens_per_second(model: Model, prompt: torch.Tensor) -> int:
    """Of greedy generation after the prompt, with one CUDA graph for a token."""
    from transformers import StaticCache

    cache = StaticCache(config=model.config, max_cache_len=2 * PROMPT)
    token = model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
    step = captured(lambda: token.copy_(model(token, past_key_values=cache).logits.argmax(-1)))
    return round(len(prompt) / statistics.median(average_seconds(step, GENERATED) for _ in range(ROUNDS)))


@torch.no_grad()
def generation() -> Iterator[Row]:
    """A Llama of Llama 3 8B's shape with a vocabulary of 32000: 100 tokens after 128, in a CUDA graph."""
    if not HAS_TRANSFORMERS or torch.cuda.mem_get_info()[1] < 20 * 2**30:
        return
    job = Job("llama", (4096, 14336, 1, 32, 8, 32000), (16, PROMPT))
    base, prompts = job.build().eval(), job.tokens()
    for format in ("bf16", *PACKINGS):
        layer, dense = (copy.deepcopy(base.model.layers[0]) for _ in range(2))
        if format != "bf16":
            gpuopt.freeze(layer, format, include_head=True)
        for ours, theirs in zip(layer.modules(), dense.modules(), strict=True):
            if isinstance(ours, FrozenLinear):
                theirs.weight.copy_(ours.dequantize())
        x = random_matrix(1, base.config.hidden_size)[None]
        turns = base.model.rotary_emb(x, prompts[:1, :1])
        checked_error(format, layer(x, position_embeddings=turns), dense(x, position_embeddings=turns), 3e-2)

        model = _stacked(base, layer)
        size = sum(tensor.nbytes for tensor in model.state_dict().values())
        rates = {f"tokens/s, batch {batch}": _tokens_per_second(model, prompts[:batch]) for batch in (1, 16)}
        yield {"format": format, "GiB": round(size / 2**30, 2), **rates}
        del model
        gc.collect()
