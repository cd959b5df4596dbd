"""Quantizing a weight into the parts that `layout.py` describes."""

import torch
from torch.nn.functional import pad

from gpuopt.quant.bitnet import ternarize
from gpuopt.quant.frozen.layout import NIBBLES, ROW_MULTIPLE, Packed, Packing
from gpuopt.quant.frozen.quip.codebooks import E8P, magnitudes, small_points
from gpuopt.quant.frozen.quip.weights import QuipWeight, quantize_weight
from gpuopt.quant.quantize import quantize

Tensor = torch.Tensor


def pack(weight: Tensor, packing: Packing, hessian: Tensor | None = None, amax: Tensor | None = None) -> Packed:
    """The parts for a finite weight [N, K], on its device.

    Args:
        hessian: For QuIP#, E[x x^T] over the layer's inputs.
        amax: For NVFP4, the magnitude that sets the tensor scale, if it is shared. It is at least the weight's own.
    """
    weight = weight.detach()
    if packing.is_rotated:
        return pack_quip(quantize_weight(weight, hessian, packing.bits + packing.residual_bits))
    if packing.element == "ternary":
        codes, gamma = ternarize(weight)
        return Packed(_pack_ternary(_padded(codes)), factor=_bytes(gamma))
    rows, weight = len(weight), _padded(weight)
    if amax is not None:
        weight = torch.cat([weight, amax.expand(1, weight.shape[1])])
    quantized = quantize(weight, packing.name)
    scales, factor = quantized.scale, quantized.tensor_scale
    if scales.dtype == torch.float32:  # powers of two
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
    return Packed(
        _bytes(quantized.data[:rows]), _bytes(scales[:rows]), None if factor is None else _bytes(factor[None])
    )


def pack_quip(weight: QuipWeight) -> Packed:
    table = magnitudes()
    table[:, -1] *= 1 - 2 * (table.sum(1) % 2)
    tables, residual = [table + 3.5], None
    if isinstance(weight.second, E8P):
        residual = _pack_e8p(weight.second)
    elif weight.second is not None:
        tables, residual = [*tables, 2 * small_points() + 4], _bytes(weight.second)
    words = _join(torch.cat(tables)[:, NIBBLES].to(weight.factor.device, torch.uint8), 4).flatten()
    rotations = (part.contiguous() for part in (*weight.inputs, *weight.outputs))
    return Packed(_pack_e8p(weight.first), None, _bytes(weight.factor), residual, words, *rotations)


def _padded(matrix: Tensor) -> Tensor:
    spare = -matrix.shape[1] % ROW_MULTIPLE
    return pad(matrix, (0, spare)) if spare else matrix


def _bytes(tensor: Tensor) -> Tensor:
    """In memory of its own, so that no larger buffer is kept alive or saved."""
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _join(fields: Tensor, bits: int) -> Tensor:
    """Adjacent uint8 fields as bytes, with the first in the lowest bits."""
    places = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)
    return (fields.unflatten(-1, (-1, len(places))) << places).sum(-1, dtype=torch.uint8)


def _pack_ternary(codes: Tensor) -> Tensor:
    fields = (codes.view(torch.uint8) & 3).unflatten(1, (-1, 8, 2))  # two's complement: the sign, and "not zero"
    return _join(fields.transpose(2, 3).flip(3).flatten(1), 2)


def _pack_e8p(code: E8P) -> Tensor:
    flags = torch.cat([code.negative[..., NIBBLES[:-1]], code.lowered[..., None]], 2).to(torch.uint8)
    signs = _join(flags.unflatten(1, (-1, 4)).transpose(2, 3).flatten(2), 1)
    return torch.cat([code.index.unflatten(1, (-1, 4)), signs], 2).flatten(1)
