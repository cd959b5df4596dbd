"""Scaled matmuls of quantized copies, by kernel or by reference as the device allows."""

from collections.abc import Iterable

from gpuopt.ops.matmul import multiply
from gpuopt.quant.operand import Product
from gpuopt.runtime.device import Device, backend_of

backend = backend_of(__package__)


def matmul(device: Device, products: Iterable[Product]) -> None:
    """Write products that have the same encodings, accumulating in float32. On a GPU this is a part of a plan.

    One that cannot share a launch is made before the next is asked for, so that fewer operands are alive at once.
    """
    together = []
    for a, b, out, bias in products:
        if a.encoding.decoded:
            factors = (a.scale, b.scale) if a.encoding.header else (None, None)
            multiply(device, a.data, b.data.t(), out, bias, factors=factors)
        else:
            together.append(Product(a, b, out, None if bias is None else bias.contiguous()))
    if together:
        backend(device).matmul(device, together)
