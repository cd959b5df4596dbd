"""Decoding and rotating in plain PyTorch: the oracle for the kernels, and the path on devices without them."""

import torch

from gpuopt.quant.cast import reference, rules
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.frozen.layout import NIBBLES, Packed, Packing
from gpuopt.quant.frozen.quip import rotation as rotations
from gpuopt.quant.frozen.quip.codebooks import combine
from gpuopt.quant.frozen.quip.rotation import Rotation
from gpuopt.runtime.device import Device

Tensor = torch.Tensor
_COORDINATES = [NIBBLES.index(coordinate) for coordinate in range(8)]


def _split(codes: Tensor, bits: int) -> Tensor:
    """Each byte as its fields, lowest first."""
    places = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)
    return (codes[..., None] >> places).bitwise_and_(2**bits - 1).flatten(-2)


def _ternary(codes: Tensor) -> Tensor:
    fields = _split(codes, 2).unflatten(1, (-1, 2, 8)).flip(3).transpose(2, 3).flatten(1).view(torch.int8)
    return (fields & 1) * (1 - (fields & 2))


def _e8p(codes: Tensor, table: Tensor) -> Tensor:
    index, signs = codes.unflatten(1, (-1, 2, 4)).unbind(2)
    flags = _split(signs, 1).unflatten(2, (8, 4)).transpose(2, 3).flatten(1, 2)
    negative = torch.cat([flags[..., :7], flags[..., :7].sum(2, True, dtype=torch.uint8) & 1], 2)
    return ((table[index.flatten(1).long()] ^ negative * 7) - (3.25 + flags[..., 7:] / 2))[..., _COORDINATES].float()


def scales_of(packing: Packing, packed: Packed) -> Tensor:
    """The block scales in float32."""
    assert packed.scales is not None
    is_power = packing.scale == "e8m0"
    return rules.scale_value(packed.scales) if is_power else rules.scale_factor(packed.scales, FORMATS[packing.name])


def values_of(packing: Packing, packed: Packed) -> Tensor:
    """The padded matrix that the codes and block scales stand for, without the factor. Ternary is int8."""
    if packing.element == "ternary":
        return _ternary(packed.codes)
    if packed.table is not None:
        tables = _split(packed.table, 4).view(-1, 256, 8)
        values = _e8p(packed.codes, tables[0])
        if packed.residual is not None and packing.residual_bits == 1:
            values = combine(values, (tables[1][:, _COORDINATES] / 2 - 2)[packed.residual.long()], 3)
        elif packed.residual is not None:
            values = combine(values, _e8p(packed.residual, tables[0]), 4)
        return values.flatten(1)
    scales = scales_of(packing, packed).repeat_interleave(packing.lines, 0)[: len(packed.codes)]
    return reference.dequantize(packed.codes, scales, FORMATS[packing.name])


# The rest take their launcher's arguments, and write the same outputs.


def unpack(device: Device, packing: Packing, packed: Packed, out: Tensor) -> None:
    out.copy_(values_of(packing, packed))


def rotate(device: Device, x: Tensor, rotation: Rotation, out: Tensor) -> None:
    out.copy_(rotations.rotate(x.detach().float(), rotation, out.shape[-1] // len(rotation.mixer)))


def unrotate(device: Device, y: Tensor, rotation: Rotation, out: Tensor, bias: Tensor | None) -> None:
    result = rotations.unrotate(y.detach().float(), rotation)
    out.copy_((result if bias is None else result + bias.detach()).reshape(out.shape))
