"""Frozen experts in a checkpoint: a Linear for each projection of each, named as transformers names them."""

from typing import Any, NamedTuple

import torch

from gpuopt.models.io.export.layouts import exported_parts
from gpuopt.models.io.export.names import as_stored
from gpuopt.models.io.state import some
from gpuopt.nn.frozen_experts import FrozenExperts
from gpuopt.quant.frozen.layout import PACKINGS, Packed

Tensor = torch.Tensor


class Written(NamedTuple):
    packed: dict[str, Tensor]  # by their names in the checkpoint
    decoded: dict[str, Tensor]  # by their names in the model
    formats: dict[str, str]  # of each packed Linear
    caveats: list[str]


class Piece(NamedTuple):
    """Some rows of one expert's weight."""

    stack: str
    expert: int
    rows: slice


def _find_pieces(model: Any, name: str, layer: FrozenExperts) -> dict[str, Piece] | str:
    """By the name of its Linear in a checkpoint, each piece of the layer's weights; or else why it has none."""
    packing, pieces = PACKINGS[layer.format], {}
    for stack, (experts, height, width) in layer._shapes.items():
        if packing.lines == 1 and width % packing.block:
            return f"{layer.format} needs widths that are multiples of {packing.block}"
        marks = torch.arange(experts * height, device="cpu").view(experts, height, 1).expand(-1, -1, 2)  # of each row
        for key, found in as_stored(model, {f"{name}.{stack}": marks.mT if layer.is_transposed else marks}).items():
            first = int(found.flatten()[0])
            rows = slice(first % height, first % height + len(found))
            if not (key.endswith(".weight") and torch.equal(found, marks[first // height, rows])):
                return "the family's checkpoints hold experts in one tensor, which the layouts cannot quantize"
            if rows.start % packing.lines:
                return f"{layer.format} needs gate and up to have a multiple of {packing.lines} rows"
            pieces[key.removesuffix(".weight")] = Piece(stack, first // height, rows)
    return pieces


def _exported_piece(layer: FrozenExperts, piece: Piece) -> dict[str, Tensor]:
    """On the host, since safetensors takes no views of one tensor, and the device may have no room for copies."""
    parts = {name: part[piece.expert] for name, part in layer._parts(piece.stack).items()}
    lines, rows = PACKINGS[layer.format].lines, piece.rows
    packed = Packed(
        parts["codes"][rows], parts["scales"][rows.start // lines : -(-rows.stop // lines)], parts.get("factor")
    )
    exported = exported_parts(layer.format, packed, layer._shapes[piece.stack][2])
    return {key: part.to("cpu", copy=True) for key, part in exported.items()}


def export_experts(model: Any, layers: dict[str, FrozenExperts], formats: set[str], always_pack: bool) -> Written:
    """`formats` are those of all the model's frozen layers."""
    written, reasons, is_readable = Written({}, {}, {}, []), dict[str, list[str]](), formats == {"mxfp4"}
    for name, layer in layers.items():
        pieces = _find_pieces(model, name, layer)
        if not (isinstance(pieces, str) or always_pack or is_readable):
            pieces = (
                "transformers reads packed experts only in MXFP4 (pack_experts=True packs them, for vLLM or SGLang)"
            )
        if isinstance(pieces, str):
            reasons.setdefault(pieces, []).append(name)
            written.decoded.update({f"{name}.{key}": getattr(layer, key).to("cpu", copy=True) for key in layer._shapes})
            continue
        for linear, piece in pieces.items():
            written.packed.update({f"{linear}.{key}": part for key, part in _exported_piece(layer, piece).items()})
            written.formats[linear] = layer.format
    written.caveats.extend(f"{some(names)} are exported decoded, since {reason}" for reason, names in reasons.items())
    if written.formats and not is_readable:
        written.caveats.append(
            "do not load this export with transformers: it fails on packed FP8 experts, and without a word it drops "
            "the tensor scale of NVFP4 ones"
        )
    return written
