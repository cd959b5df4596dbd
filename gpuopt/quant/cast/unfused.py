"""A cast as simpler ones, where no kernel makes it whole. A prologue's result is then written, cast and dropped.

That is also the reference for the prologues.
"""

from collections.abc import Iterator
from functools import partial

import torch

from gpuopt.ops.activation import op as activations
from gpuopt.ops.norm import op as norms
from gpuopt.ops.norm.reference import Norm
from gpuopt.quant.cast.request import Cast, Copies, NormTensors, Step
from gpuopt.runtime.device import Device
from gpuopt.runtime.memory import empty


def unfuse(device: Device, cast: Cast) -> Iterator[Step]:
    x, (result, *grads), prologue, others = cast
    if prologue is None:
        yield Cast(x, (Copies(rows=result.rows, seed=result.seed),))
        yield Cast(x, (result._replace(rows=None),))
        return
    if isinstance(prologue, Norm):
        (weight, stats, bias, addend, total), y = NormTensors._make(others), empty(x, x.shape, prologue.dtype)
        stats = empty(x, stats.shape, torch.float32) if result.rows is None else stats
        yield partial(
            norms.backend(device).forward, device, x.shape, prologue, x, addend, weight, bias, y, total, stats
        )
        yield Cast(y, (result,))
        return
    assert isinstance(prologue, str)
    backend, (factor, third) = activations.backend(device), others
    if third is not None:
        dx, dfactor = empty(x, x.shape, x.dtype), None if factor is None else empty(x, x.shape, x.dtype)
        yield partial(backend.backward, device, prologue, third, x, factor, None, dx, dfactor, None)
        yield from (
            Cast(grad, (copies,)) for grad, copies in zip((dx, dfactor), grads, strict=False) if grad is not None
        )
    if result.is_wanted:
        y = empty(x, x.shape, x.dtype)
        yield partial(backend.forward, device, prologue, x, factor, None, y)
        yield Cast(y, (result,))
