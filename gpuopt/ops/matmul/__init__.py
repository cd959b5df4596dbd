"""The tiled matmul, by kernel or by reference as the device allows."""

import torch

from gpuopt.runtime.device import Device, backend_of

backend = backend_of(__package__)


def multiply(
    device: Device,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    linear: torch.Tensor | None = None,
    factors: tuple[torch.Tensor | None, torch.Tensor | None] = (None, None),
) -> None:
    """Write the activation of a b + bias to `out`, accumulating in float32, or for int8 in int32. No autograd here.

    a is [..., M, K], and b is [K, N] or has a's leading dimensions. The activation sees its input rounded to the dtype
    of `out`, which is also written to `linear` if that is given. Both are contiguous, of any shape that fits.
    a b is multiplied by the `factors`, float32 numbers in memory for b alone or for a and b. If a is a matrix, its own
    may be a column, [M, 1]. int8 operands must be contiguous along K, and have factors.
    """
    backend(device).multiply(device, a, b, out, bias, activation, linear, factors)
