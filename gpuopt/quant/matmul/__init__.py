"""Scaled matmuls of quantized copies, by PyTorch's kernels, by ours or by reference as the device allows."""

import functools
from collections.abc import Sequence

import torch

from gpuopt.ops.matmul import multiply
from gpuopt.quant.cast import expand
from gpuopt.quant.cast.request import Cast, Step
from gpuopt.quant.formats import FORMATS, Format
from gpuopt.quant.matmul import scaled_mm
from gpuopt.quant.operand import Encoding, LowRank, Operand, Product, find_copy, name_copy
from gpuopt.runtime.device import Device, backend_of
from gpuopt.runtime.memory import empty
from gpuopt.runtime.plan import Tensors, planned
from gpuopt.runtime.recording import compute

backend = backend_of(__package__)


def can_share(device: Device, encoding: Encoding | None) -> bool:
    """Whether products whose b is like this can be one launch, if they are large enough for Hopper's kernel."""
    return device.gluon and not device.scaled_mm and encoding is not None and encoding.folded


def matmul(device: Device, products: Sequence[Product]) -> None:
    """Write one product, or several that `can_share`, accumulating in float32. On a GPU this is a part of a plan."""
    a, b, out, bias, residual, low_rank = product = products[0]
    if scaled_mm.takes(device, product):
        scaled_mm.multiply(product)
        if low_rank is not None:
            _add_low_rank(device, out, low_rank)
    elif a.encoding.swizzled and not device.has_block_scaling:
        a, b = (expand(device, copy, _decoded(copy.encoding.format)) for copy in (a, b))
        return matmul(device, [product._replace(a=a, b=b)])
    elif a.encoding.decoded and low_rank is None:
        factors = (a.scale, b.scale) if a.encoding.header else (None, None)
        multiply(device, a.data, b.data.t(), out, bias, factors=factors)
    else:
        return backend(device).matmul(device, products)
    if residual is not None:
        compute(torch.Tensor.add_, out.reshape(residual.shape), residual)


@functools.cache
def _decoded(format: Format) -> Encoding:
    return Encoding(format, decoded=True)


def _add_low_rank(device: Device, out: torch.Tensor, term: LowRank) -> None:
    """A product of its own, or if it has a mask, which only an epilogue applies, the term of a product of zeros."""
    left, right, mask = term
    if mask is not None:
        compute(torch.Tensor.zero_, right := empty(right, right.shape, right.dtype))
    a, b = (Operand(factor, None, _decoded(FORMATS["mxfp8"])) for factor in (left, right))
    out = out.reshape(left.shape[0], right.shape[0])
    backend(device).matmul(device, [Product(a, b, out, None, out, None if mask is None else term)])


def in_epilogue(device: Device, product: Product, cast: Cast) -> list[Step] | None:
    """Steps that make a cast whose dy is this product, without writing the product. None if that is no faster."""
    if not device.gluon:
        return None
    from gpuopt.quant.matmul import casting

    return casting.in_epilogue(device, product, cast)


@planned
def _product(device: Device, options: tuple[Encoding, Encoding, torch.dtype], tensors: Tensors) -> Tensors:
    a, b = find_copy(tensors, "a", options[0]), find_copy(tensors, "b", options[1])
    assert a is not None and b is not None
    out = empty(a.data, (a.data.shape[0], b.data.shape[0]), options[2])
    matmul(device, [Product(a, b, out)])
    return {"out": out}


def multiply_copies(device: Device, a: Operand | None, b: Operand | None, dtype: torch.dtype) -> torch.Tensor:
    """One product, in a plan of its own. Both copies must have been made."""
    assert a is not None and b is not None
    return _product(device, (a.encoding, b.encoding, dtype), name_copy("a", a) | name_copy("b", b))["out"]
