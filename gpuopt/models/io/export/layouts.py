"""Other libraries' layouts for a frozen layer."""

from typing import NamedTuple

import torch

from gpuopt.nn.frozen import FrozenLinear
from gpuopt.quant.cast.rules import divide, scale_value
from gpuopt.quant.formats import FLOAT32_MAX
from gpuopt.quant.frozen.layout import PACKINGS, Packed
from gpuopt.quant.frozen.reference import values_of

Tensor = torch.Tensor


class Scheme(NamedTuple):
    """In the words of compressed-tensors."""

    format: str
    strategy: str
    scale_dtype: torch.dtype | None


SCHEMES = {
    "nvfp4": Scheme("nvfp4-pack-quantized", "tensor_group", torch.float8_e4m3fn),
    "mxfp4": Scheme("mxfp4-pack-quantized", "group", torch.uint8),
    "mxfp8": Scheme("mxfp8-quantized", "group", torch.uint8),
    "fp8-128x128": Scheme("float-quantized", "block", None),
}


def layout_skip_reason(layer: FrozenLinear) -> str | None:
    """Why no layout can hold this layer, or None if one can."""
    packing = PACKINGS[layer.format]
    if layer.format not in (*SCHEMES, "ternary"):
        return f"only {', '.join(SCHEMES)} and ternary have a layout, and {layer.format} has none"
    if layer._was_conv1d:
        return "the loaders quantize only nn.Linear, and not Conv1D"
    if layer.format == "ternary" and layer.out_features % 4:
        return f"ternary needs out_features to be a multiple of 4, and it is {layer.out_features}"
    if packing.block and packing.lines == 1 and layer.in_features % packing.block:
        return f"{layer.format} needs in_features to be a multiple of {packing.block}, and it is {layer.in_features}"
    return None


def exported_parts(format: str, packed: Packed, width: int) -> dict[str, Tensor]:
    """What stands for a weight of this width in a checkpoint. Codes are views of its own where they can be."""
    packing, factor = PACKINGS[format], packed.factor_value
    if format == "ternary":
        assert factor is not None
        # A byte holds a column of four rows that lie a quarter of the matrix apart. The loader divides by the scale.
        a, b, c, d = (values_of(packing, packed)[:, :width] + 1).view(torch.uint8).chunk(4)
        return {"weight": (a | b << 2 | c << 4 | d << 6).cpu(), "weight_scale": divide(1.0, factor)}
    assert packed.scales is not None
    codes, scales = packed.codes[:, : width * packing.bits // 8], packed.scales[:, : -(-width // packing.block)]
    dtype = SCHEMES[format].scale_dtype
    parts = {"weight_packed": codes} if packing.bits == 4 else {"weight": codes.view(torch.float8_e4m3fn)}
    parts["weight_scale"] = scale_value(scales) if dtype is None else scales.view(dtype)
    if factor is not None:
        parts["weight_global_scale"] = _global_scale(factor.cpu())
    return parts


def _global_scale(factor: Tensor) -> Tensor:
    """NVFP4's tensor scale as a divisor: its reciprocal, or a float32 next to that.

    A weight can lie halfway between two bfloat16s, and then the last bit decides which one the loader gives. So this is
    the candidate for which the most pairs of a code and a block scale round as they do here.
    """
    if not factor > 1 / FLOAT32_MAX:  # zeros, or as good as
        return torch.full_like(factor, FLOAT32_MAX if factor else 1.0)
    codes = factor.new_tensor([1, 1.5])[:, None, None]  # the others are these times a power of two
    scales = torch.arange(8, 16, dtype=factor.dtype, device=factor.device)[:, None]  # likewise
    nearest = divide(1.0, factor)
    candidates = torch.cat([nearest, nearest.nextafter(nearest * 0), nearest.nextafter(nearest * 2)])
    misses = (codes * (scales / candidates)).bfloat16() != (codes * scales * factor).bfloat16()
    return candidates[misses.sum((0, 1)).argmin()].reshape(1).clone()
