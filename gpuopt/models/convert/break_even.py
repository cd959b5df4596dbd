"""Which layers are no faster for being quantized. The "auto" recipe leaves those in high precision."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import nn

from gpuopt.models.convert.experts import ExpertsPatch
from gpuopt.models.convert.lora import base_of
from gpuopt.models.convert.nodes import Node, find_fusions, find_nodes
from gpuopt.models.discover import features_of, is_experts
from gpuopt.nn.frozen import Frozen
from gpuopt.quant.dispatch import choose_path
from gpuopt.quant.linear.products import device_for
from gpuopt.quant.recipe import HIGH_PRECISION, Recipe

# The width of the square layer that breaks even with bf16 on an H100, given many tokens and no wait for the host.
# Casts grow with the sum of a layer's sizes and products with their product, so others go by their harmonic mean.
_BREAK_EVEN_WIDTH = 1600
# An expert's weights are cast however few its tokens are. With fewer than these, that costs more than it gains.
_BREAK_EVEN_TOKENS = 384


def too_small(nodes: Iterable[Node], layers: Collection[Any], *, whole: bool) -> set[Any]:
    """With `whole`, an MLP's last layer goes with its first."""
    sizes = {layer: features_of(layer) for layer in layers if not is_experts(layer)}
    for node in nodes:
        if node.obstacle is None:
            readers = list(map(base_of, node.readers))
            shared = features_of(readers[0])[0], sum(features_of(each)[1] for each in readers)
            sizes |= {layer: shared for layer in (map(base_of, node.layers) if whole else readers) if layer in sizes}
    return {layer for layer, (m, n) in sizes.items() if 2 * m * n <= _BREAK_EVEN_WIDTH * (m + n)}


def leave_what_loses(model: nn.Module, layers: Collection[Any]) -> None:
    """Put those that MXFP8 would slow down in high precision. Experts decide on each call, by their tokens."""
    small = too_small(find_nodes(model, find_fusions(model)), layers, whole=True)
    for layer in layers:
        if layer in small or not _is_fast(layer._device()):
            layer.recipe = HIGH_PRECISION
        elif isinstance(layer, ExpertsPatch) and not isinstance(layer, Frozen):
            layer._least_tokens = _BREAK_EVEN_TOKENS


def _is_fast(device: torch.device) -> bool:
    """Whether MXFP8 is. A weight that is not on a GPU is taken to be bound for the current one."""
    is_bound = device.type != "cuda" and torch.cuda.is_available()
    gpu = device_for(torch.device("cuda", torch.cuda.current_device()) if is_bound else device, Recipe())
    return not choose_path(gpu, Recipe(), ("mxfp8", "mxfp8")).decoded
