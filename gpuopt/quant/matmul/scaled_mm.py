"""Products by PyTorch's `scaled_mm` and `scaled_grouped_mm`, which read the copies as the casts wrote them."""

from typing import Any

import torch
from torch.nn.functional import ScalingType, SwizzleType

from gpuopt.quant.dispatch import torch_multiplies, torch_writes
from gpuopt.quant.formats import FLOAT
from gpuopt.quant.operand import Operand, Product, extent, scale_grid, tensor_scale
from gpuopt.runtime import compat
from gpuopt.runtime.device import Device
from gpuopt.runtime.recording import compute

Tensor = torch.Tensor
MOST_GROUPS = 1023
_SWIZZLED, _PLAIN = SwizzleType.SWIZZLE_32_4_4.value, SwizzleType.NO_SWIZZLE.value


def takes(device: Device, product: Product) -> bool:
    """Whether `multiply` does."""
    a, b = product.a.encoding, product.b.encoding
    if a.local or a.decoded or not torch_multiplies(device, a.format, b.format, a.folded):
        return False
    M, N, _ = sizes = product.sizes
    if min(sizes) == 0 or max(sizes) >= 2**31 or (M % 4 and a.format.scale is FLOAT):
        return False
    return torch_writes(device, a.format, a.folded, N, product.out.dtype)


def _codes(copy: Operand) -> Tensor:
    format = copy.encoding.format
    return copy.data.view(torch.float4_e2m1fn_x2 if format.is_fp4 else format.element.dtype)


def _scaling(copy: Operand, is_second: bool) -> tuple[list[Tensor], list[int], list[int]]:
    """The scales of a copy, the kind of each, and its swizzle."""
    assert copy.scale is not None
    encoding, scale = copy.encoding, copy.scale
    if encoding.folded:
        return [scale.unsqueeze(0 if is_second else 1)], [ScalingType.RowWise.value], []
    if not encoding.swizzled:  # a square's scale is repeated on each of its lines
        across, along = scale_grid(*extent(copy), encoding)
        return [scale.view(along, across).t()], [ScalingType.BlockWise1x128.value], []
    blocks = scale[encoding.header :].view(encoding.format.scale.dtype)
    if not encoding.header:
        return [blocks], [ScalingType.BlockWise1x32.value], [_SWIZZLED]
    kinds = [ScalingType.BlockWise1x16.value, ScalingType.TensorWise.value]
    return [blocks, tensor_scale(scale)], kinds, [_SWIZZLED, _PLAIN]


def _multiply(first: tuple[Any, ...], second: tuple[Any, ...], out: Tensor, bias: Tensor | None) -> None:
    a, b = Operand(*first), Operand(*second)
    out = out.view(len(a.data), len(b.data))
    is_added = out.dtype == torch.float32 or a.encoding.format.is_mxfp4  # that kernel drops a bias without a word
    taken = None if bias is None or is_added else bias.to(out.dtype).contiguous()
    compat.scaled_mm(_codes(a), _codes(b).t(), *_scaling(a, False), *_scaling(b, True), taken, out.dtype, out=out)
    if bias is not None and is_added:
        out += bias


def multiply(product: Product) -> None:
    """Write a b^T + bias."""
    compute(_multiply, tuple(product.a), tuple(product.b), product.out, product.bias)


def _multiply_groups(first: tuple[Any, ...], second: tuple[Any, ...], out: Tensor, ends: Tensor) -> None:
    arguments, matrices = [], []
    for copy, is_stacked in ((Operand(*first), False), (Operand(*second), out.dim() == 2)):
        (scale,), kinds, swizzles = _scaling(copy, False)
        if is_stacked:
            scale = scale.view(len(ends), -1)
        else:
            scale = scale.view(-1, scale_grid(*extent(copy), copy.encoding)[1]) if swizzles else scale.flatten()
        matrices.append(_codes(copy).unflatten(0, (len(ends), -1)) if is_stacked else _codes(copy))
        arguments += [[scale], kinds, swizzles]
    written = out if out.dtype == torch.bfloat16 else torch.empty_like(out, dtype=torch.bfloat16)
    compat.scaled_grouped_mm(matrices[0], matrices[1].mT, *arguments, ends.int(), None, written.dtype, out=written)
    if written is not out:
        out.copy_(written)


def multiply_groups(a: Operand, b: Operand, out: Tensor, ends: Tensor) -> None:
    """Write a matrix of `out` for each group, if the groups end at these places along K.

    If `out` is a matrix they are groups of a's lines, and b's lines are an equal part for each. Rows of no group are
    left undefined. The result is rounded to bfloat16.
    """
    if out.numel():
        compute(_multiply_groups, tuple(a), tuple(b), out, ends)
