"""Frozen weights for tests: made of random bytes, which reach every code and take no time to search for."""

from unittest.mock import patch

import torch

from gpuopt.quant.frozen import op, reference
from gpuopt.quant.frozen.function import frozen_linear
from gpuopt.quant.frozen.layout import PACKINGS, Packed, part_types
from gpuopt.quant.frozen.pack import pack
from gpuopt.quant.frozen.quip.rotation import draw_rotation

FACTOR = 0.3


def random_parts(format, out_features, in_features, device):
    packing = PACKINGS[format]
    types = part_types(packing, out_features, in_features)
    parts = {name: torch.randint(256, shape, dtype=torch.uint8) for name, (_, shape) in types.items()}
    codes = parts["codes"]
    if packing.element == "e4m3":
        codes[codes & 127 == 127] = 0
    if packing.scale == "e8m0":
        parts["scales"] = parts["scales"] % 4 + (116 if packing.bits == 8 else 122)
    elif packing.scale:
        parts["scales"] = parts["scales"] % 32 + 32
    if packing.has_factor:
        parts["factor"] = torch.tensor([FACTOR]).view(torch.uint8)
    if packing.is_rotated:
        parts["table"] = pack(torch.ones(1, 1), packing).table
        parts["in_signs"], parts["in_mixer"] = draw_rotation(in_features, "cpu")
        parts["out_signs"], parts["out_mixer"] = draw_rotation(out_features, "cpu")
    return Packed(**{name: part.to(device) for name, part in parts.items()})


def dequantized(format, packed, shape):
    """By the reference, whatever tier the test is in."""
    parts = [None if part is None else part.cpu() for part in packed]
    with patch.object(op, "backend", lambda device: reference):
        return op.weight(parts, format, list(shape), torch.float32).to(packed.codes.device)


def linear(format, packed, shape):
    return lambda x, bias=None: frozen_linear(x, list(packed), bias, format, shape, False)
