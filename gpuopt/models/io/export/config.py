"""The `quantization_config` that tells other libraries' loaders which layers are packed, and how."""

import re
from collections.abc import Iterable
from typing import Any

from gpuopt.models.io.export.layouts import SCHEMES
from gpuopt.models.io.export.names import experts_holding
from gpuopt.models.io.state import some
from gpuopt.quant.frozen.layout import PACKINGS

FP8_FORMATS = ("mxfp8", "fp8-128x128")


def _arguments(format: str, is_input: bool) -> dict[str, Any]:
    """How the weight is quantized, or how the input is as it arrives: along its rows, in blocks as wide."""
    packing, scheme = PACKINGS[format], SCHEMES[format]
    strategy = "group" if is_input else scheme.strategy
    shape: dict[str, Any] = (
        {"block_structure": [packing.lines, packing.block]} if strategy == "block" else {"group_size": packing.block}
    )
    scale = {} if scheme.scale_dtype is None else {"scale_dtype": str(scheme.scale_dtype)}
    return (
        dict(num_bits=packing.bits, type="float", strategy=strategy, symmetric=True, dynamic=is_input) | shape | scale
    )


def _targets(names: list[str], heads: list[str], is_only_format: bool, is_composite: bool) -> list[str]:
    """An engine's head is no Linear. In a composite model it lies deeper, and vLLM renames only a target with a dot."""
    named = [name for name in names if name in heads]
    deeper = [rf"re:.*\.{re.escape(name)}$" for name in named if is_composite and "." not in name]
    return ([*named, "Linear"] if is_only_format else names) + deeper


def _unpacked_experts(holders: list[str], packed: Iterable[str]) -> list[str]:
    """Patterns for `ignore`. An engine asks after each expert's projections, under names of its own."""
    taken = set(experts_holding(packed))
    starts = [re.escape(name) for name in holders if name not in taken] if taken else [r".*\.experts"] * bool(holders)
    return [rf"re:{start}(\..*)?$" for start in starts]


def compressed_tensors_config(
    formats: dict[str, str],
    heads: list[str],
    ignored: list[str],
    experts: list[str],
    fp8_activations: bool,
    is_composite: bool,
) -> dict[str, Any]:
    """Every layer is given by its name in the model, for transformers, and by that in the checkpoint, for engines.

    Args:
        formats: Of each packed layer.
        heads: The output heads.
        ignored: The other Linears.
        experts: The modules that hold experts, packed or not.
        fp8_activations: Declare that the loader is to quantize the inputs of FP8 layers.
        is_composite: The language model is only one part, as beside a vision tower.
    """
    used, groups = list(dict.fromkeys(formats.values())), {}
    for index, format in enumerate(used):
        groups[f"group_{index}"] = {
            "targets": _targets(
                [name for name in formats if formats[name] == format], heads, len(used) == 1, is_composite
            ),
            "format": SCHEMES[format].format,
            "weights": _arguments(format, False),
            "input_activations": _arguments(format, True) if fp8_activations and format in FP8_FORMATS else None,
            "output_activations": None,
        }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": SCHEMES[used[0]].format if len(used) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": list(dict.fromkeys(ignored)) + _unpacked_experts(experts, formats),
    }


def bitnet_config(frozen: list[str], ignored: list[str], kept_in_float32: Iterable[str]) -> dict[str, Any]:
    """For the loader's class that keeps the weight packed, and that adds the bias after it has scaled."""
    refused = [name for name in frozen if any(_spares(pattern, name) for pattern in kept_in_float32)]
    if refused:
        raise ValueError(f"model must leave {some(refused)} unfrozen, since the BitNet loader keeps them in float32")
    spared = [f"{re.escape(name)}$" if any(_spares(name, other) for other in frozen) else name for name in ignored]
    return {
        "quant_method": "bitnet",
        "linear_class": "bitlinear",
        "quantization_mode": "offline",
        "modules_to_not_convert": spared,
    }


def _spares(pattern: str, name: str) -> bool:
    """The BitNet loader takes an entry both as a pattern for a name's start, and as its end."""
    return name.endswith(pattern) or re.match(rf"(?:{pattern})(?:\.|$)", name) is not None
