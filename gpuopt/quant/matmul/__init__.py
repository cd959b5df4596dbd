"""Scaled matmuls of quantized copies, by kernel or by reference as the device allows."""

from collections.abc import Sequence

import torch

from gpuopt.ops.matmul import multiply
from gpuopt.quant.cast.request import Cast, Step
from gpuopt.quant.operand import Encoding, Operand, Product, find_copy, name_copy
from gpuopt.runtime.device import Device, backend_of
from gpuopt.runtime.memory import empty
from gpuopt.runtime.plan import Tensors, planned
from gpuopt.runtime.recording import compute

backend = backend_of(__package__)


def can_share(device: Device, encoding: Encoding | None) -> bool:
    """Whether products whose b is like this can be one launch, if they are large enough for Hopper's kernel."""
    return device.gluon and encoding is not None and encoding.folded


def matmul(device: Device, products: Sequence[Product]) -> None:
    """Write one product, or several that `can_share`, accumulating in float32. On a GPU this is a part of a plan."""
    a, b, out, bias, residual, low_rank = products[0]
    if a.encoding.decoded and low_rank is None:
        multiply(
            device, a.data, b.data.t(), out, bias, factors=(a.scale, b.scale) if a.encoding.header else (None, None)
        )
        if residual is not None:
            compute(torch.Tensor.add_, out.reshape(residual.shape), residual)
    else:
        backend(device).matmul(device, products)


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
