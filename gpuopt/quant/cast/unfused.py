"""A cast as simpler ones, where no kernel makes it whole. A prologue's result is then written, cast and dropped.

That is also the reference for the prologues.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from gpuopt.ops.activation import op as activations
from gpuopt.ops.norm import op as norms
from gpuopt.ops.norm.reference import Norm
from gpuopt.quant.cast.request import Cast, Copies, NormTensors, Step
from gpuopt.runtime.device import Device
from gpuopt.runtime.memory import empty

Tensor = torch.Tensor


def write_out(device: Device, cast: Cast, with_result: bool) -> tuple[list[Callable[[], object]], list[Tensor | None]]:
    """Functions that write the matrix of each of a cast's targets, and those matrices."""
    x, targets, prologue, others, _ = cast
    if prologue is None:
        return [], [x]
    if isinstance(prologue, Norm):
        (weight, stats, bias, addend, total), y = NormTensors._make(others), empty(x, x.shape, prologue.dtype)
        stats = empty(x, stats.shape, torch.float32) if targets[0].rows is None else stats
        forward = norms.backend(device).forward
        return [partial(forward, device, x.shape, prologue, x, addend, weight, bias, y, total, stats)], [y]
    assert isinstance(prologue, str)
    backend, (factor, third), steps = activations.backend(device), others, list[Callable[[], object]]()
    wanted = with_result, third is not None, third is not None and factor is not None
    result, dx, dfactor = matrices = [empty(x, x.shape, x.dtype) if is_wanted else None for is_wanted in wanted]
    if third is not None:
        steps.append(partial(backend.backward, device, prologue, third, x, factor, None, dx, dfactor, None))
    if with_result:
        steps.append(partial(backend.forward, device, prologue, x, factor, None, result))
    return steps, matrices


def unfuse(device: Device, cast: Cast) -> Iterator[Step]:
    result = cast.targets[0]
    if cast.prologue is None:
        yield Cast(cast.x, (Copies(rows=result.rows, seed=result.seed),))
        yield Cast(cast.x, (result._replace(rows=None),))
        return
    steps, matrices = write_out(device, cast, result.is_wanted)
    yield from steps[:1]
    casts = [Cast(x, (copies,)) for x, copies in zip(matrices, cast.targets, strict=False) if x is not None]
    yield from casts[len(steps) - 1 :]  # the gradients are cast and dropped before the result is written
    yield from steps[1:]
    yield from casts[: len(steps) - 1]
