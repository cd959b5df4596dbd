"""A cast as simpler ones, where no kernel makes it whole. A prologue's result is then written, cast and dropped.

That is also the reference for the prologues.
"""

from collections.abc import Iterator
from functools import partial

import torch

from gpuopt.ops.activation import op as activations
from gpuopt.ops.norm import op as norms
from gpuopt.ops.norm.reference import Norm
from gpuopt.quant.cast.request import Cast, Copies, Step
from gpuopt.runtime.device import Device
from gpuopt.runtime.memory import empty


def unfuse(device: Device, cast: Cast) -> Iterator[Step]:
    x, (result, *grads), prologue, (factor, third) = cast
    if prologue is None:
        yield Cast(x, (Copies(rows=result.rows, seed=result.seed),))
        yield Cast(x, (result._replace(rows=None),))
        return
    if isinstance(prologue, Norm):
        y = empty(x, x.shape, prologue.dtype)
        rstd = empty(x, x.shape[:1], torch.float32) if result.rows is None else third
        yield partial(norms.backend(device).forward, device, x.shape, *prologue[1:], x, None, factor, y, None, rstd)
        yield Cast(y, (result,))
        return
    assert isinstance(prologue, str)
    backend = activations.backend(device)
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
