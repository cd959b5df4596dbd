"""Scaled matmuls of quantized copies, by kernel or by reference as the device allows."""

from collections.abc import Sequence

from gpuopt.ops.matmul import multiply
from gpuopt.quant.operand import Encoding, Product
from gpuopt.runtime.device import Device, backend_of

backend = backend_of(__package__)


def can_share(device: Device, encoding: Encoding | None) -> bool:
    """Whether products whose b is like this can be one launch, if they are large enough for Hopper's kernel."""
    return device.gluon and encoding is not None and encoding.folded


def matmul(device: Device, products: Sequence[Product]) -> None:
    """Write one product, or several that `can_share`, accumulating in float32. On a GPU this is a part of a plan."""
    a, b, out, bias = products[0]
    if a.encoding.decoded:
        multiply(
            device, a.data, b.data.t(), out, bias, factors=(a.scale, b.scale) if a.encoding.header else (None, None)
        )
    else:
        backend(device).matmul(device, products)
