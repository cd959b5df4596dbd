"""Copies of a norm's or an activation's results, and of an activation's gradients.

Forward makes the row copy alone. Backward makes the column copy from the producer's inputs, which it needs anyway.
Where no fused kernel serves, the result is written by the ordinary op, cast and dropped. That is also the reference.
"""

from collections.abc import Sequence

import torch

from gpuopt.ops.activation import op as activations
from gpuopt.ops.norm import op as norms
from gpuopt.quant.cast import cast
from gpuopt.quant.fused.plan import Norm, Request
from gpuopt.quant.operand import Copies, Encoding, Operand
from gpuopt.runtime.device import HAS_TRITON, Device

if HAS_TRITON:
    from gpuopt.quant.fused import launcher

Tensor = torch.Tensor
_NOTHING = Request()


def _write(maker: Norm | str, x: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if isinstance(maker, str):
        return activations.run(x, factor, None, maker)[0], None
    y, _, rstd = norms.run(x, None, factor, 1, *maker)
    return y, rstd


def rows(
    device: Device, maker: Norm | str, x: Tensor, factor: Tensor | None, encoding: Encoding
) -> tuple[Operand | None, Tensor | None]:
    """The row copy of a norm of x with that weight, and its rstd; or of an activation of x, times `factor`."""
    fused = launcher.rows(device, maker, x, factor, encoding) if device.has_kernels else None
    if fused is not None:
        return fused
    result, rstd = _write(maker, x, factor)
    return cast(device, result, encoding, None)[0], rstd


def norm_columns(
    device: Device, norm: Norm, x: Tensor, weight: Tensor | None, rstd: Tensor, encoding: Encoding | None
) -> Operand | None:
    requests = (Request(columns=encoding), _NOTHING, _NOTHING)
    fused = launcher.copies(device, norm, (x, weight, rstd), requests) if device.has_kernels else None
    return cast(device, _write(norm, x, weight)[0], None, encoding)[1] if fused is None else fused[0][1]


def activation_copies(
    device: Device,
    kind: str,
    dy: Tensor | None,
    x: Tensor,
    up: Tensor | None,
    columns: Encoding | None,
    requests: Sequence[Request],
    seeds: Sequence[Tensor | None],
) -> tuple[Operand | None, list[Copies]]:
    """The result's column copy, and what is requested of the gradient of x and that of any `up`."""
    if device.has_kernels:
        wanted = (Request(columns=columns), requests[0], _NOTHING if up is None else requests[1])
        fused = launcher.copies(device, kind, (x, up, dy), wanted)
        if fused is not None:
            return fused[0][1], fused[1 : 1 + len(requests)]
    made: list[Copies] = [(None, None, None)] * len(requests)
    if dy is not None:
        grads = list(activations.run_backward(dy, x, up, None, kind, False))
        made = [cast(device, grads.pop(0), *request, seed) for request, seed in zip(requests, seeds, strict=True)]
    return None if columns is None else cast(device, _write(kind, x, up)[0], None, columns)[1], made
