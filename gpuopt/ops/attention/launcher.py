"""Bringing attention's operands to a layout that the kernels read, and launching them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from gpuopt.ops.attention import kernels
from gpuopt.ops.attention.access import padded
from gpuopt.ops.attention.config import Sizes, Tiling, choose_parts, choose_tilings
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Launch
from gpuopt.runtime.memory import cdiv, empty, round_up
from gpuopt.runtime.tma import Describer

Tensor = torch.Tensor


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Problem(NamedTuple):
    layouts: tuple[_Layout, ...]  # of q, k, v, and then what else the kernels take
    dtype: torch.dtype
    causal: bool
    scale: float

    @property
    def widths(self) -> tuple[int, int]:
        return self.layouts[0].shape[3], self.layouts[2].shape[3]

    @property
    def sizes(self) -> Sizes:
        return Sizes.of(self.layouts[0].shape, self.layouts[1].shape)


def _problem(tensors: Sequence[Tensor], causal: bool, scale: float) -> _Problem:
    return _Problem(tuple([_Layout(x.shape, x.stride()) for x in tensors]), tensors[0].dtype, causal, scale)


def _kernels(gluon: bool) -> tuple[Any, Any, Any]:
    """Those of the forward, of the queries' gradient, and of the keys' and values'."""
    if not gluon:
        return kernels.attention_kernel, kernels.attention_query_grad_kernel, kernels.attention_key_grads_kernel
    # Imported late, so that a Triton whose Gluon has changed can still run the plain kernels.
    from gpuopt.ops.attention.hopper_forward import hopper_attention_kernel
    from gpuopt.ops.attention.hopper_key_grads import hopper_attention_key_grads_kernel
    from gpuopt.ops.attention.hopper_query_grad import hopper_attention_query_grad_kernel

    return hopper_attention_kernel, hopper_attention_query_grad_kernel, hopper_attention_key_grads_kernel


def _launch(
    device: Device,
    problem: _Problem,
    kernel: Any,
    tiling: Tiling,
    tiles: int,
    reads: Sequence[tuple[_Layout, int]],
    writes: Sequence[_Layout],
    more: Sequence[int] = (),
) -> Launch:
    """`reads` has each operand, and how many of its tokens are loaded at once. `more` scalars follow the scale."""
    descriptors = [
        Describer(problem.dtype, *layout, (1, 1, rows, padded(layout.shape[3])), tiling.gluon)
        for layout, rows in reads
        if tiling.tma
    ]
    strides = [None if tiling.tma else layout.strides[:3] for layout, _ in reads if not tiling.gluon]
    scalars = (*problem.sizes, problem.scale, *more, *strides, *(layout.strides[:3] for layout in writes))
    key_width, value_width = problem.widths
    constants = dict(tiling.constants(), CAUSAL=problem.causal, KEY_WIDTH=key_width, VALUE_WIDTH=value_width)
    programs = min(cdiv(tiles, 2 if problem.causal else 1), device.sms) if tiling.gluon else tiles
    return Launch(kernel, programs, scalars, constants, descriptors)


@functools.lru_cache(PLANS_KEPT)
def _plan_forward(device: Device, problem: _Problem) -> Launch:
    sizes, (q, k, v, out) = problem.sizes, problem.layouts
    tiling = choose_tilings(device, sizes, max(problem.widths), problem.dtype.itemsize).forward
    tiles = sizes.batches * sizes.heads * cdiv(sizes.queries, tiling.tile)
    reads = (q, tiling.held), (k, tiling.step), (v, tiling.step)
    return _launch(device, problem, _kernels(tiling.gluon)[0], tiling, tiles, reads, [out])


@functools.lru_cache(PLANS_KEPT)
def _plan_backward(device: Device, problem: _Problem) -> tuple[Launch, Launch, int]:
    """The two launches, and how many stats pass between them."""
    sizes, (q, k, v, dy, out, dq, dk, dv) = problem.sizes, problem.layouts
    _, first, second = choose_tilings(device, sizes, max(problem.widths), problem.dtype.itemsize)
    rounded = round_up(sizes.queries, math.lcm(first.tile, second.step))
    rows = sizes.batches * sizes.heads * rounded

    reads = [(q, first.held), (k, first.step), (v, first.step), (dy, first.held), (out, first.tile)]
    query_grad = _launch(device, problem, _kernels(first.gluon)[1], first, rows // first.tile, reads, [dq], [rounded])

    reads = [(q, second.step), (k, second.held), (v, second.held), (dy, second.step)]
    tiles, more = sizes.batches * dk.shape[1] * cdiv(sizes.keys, second.tile), (rounded, dk.shape[1] // k.shape[1])
    key_grads = _launch(device, problem, _kernels(second.gluon)[2], second, tiles, reads, [dk, dv], more)
    if second.gluon:
        stats = Describer(torch.float32, (2 * rows,), (1,), (second.step,), True)
        key_grads.descriptors = [*key_grads.descriptors, stats]
    return query_grad, key_grads, 2 * rows


def _readable(x: Tensor) -> Tensor:
    """x, or a copy if it is expanded or its rows are not contiguous and aligned. That is cheap beside the products."""
    *strides, last = x.stride()
    if last == 1 and x.data_ptr() % 16 == 0 and 0 not in strides and math.gcd(*strides) % 8 == 0:
        return x
    *leading, width = x.shape
    return empty(x, (*leading, round_up(width, 16)), x.dtype)[..., :width].copy_(x)


def forward(device: Device, causal: bool, scale: float, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    tensors = (*map(_readable, inputs), outputs[0])
    _plan_forward(device, _problem(tensors, causal, scale))(*tensors, outputs[1])


def backward(device: Device, causal: bool, scale: float, inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    (q, k, v, dy, out), logsumexp = map(_readable, inputs[:5]), inputs[5].contiguous()
    dq, dk, dv = grads
    parts = choose_parts(device, Sizes.of(q.shape, k.shape))
    if parts > 1:
        dk, dv = (empty(x, (len(x), x.shape[1] * parts, *x.shape[2:]), torch.float32) for x in (k, v))
    query_grad, key_grads, count = _plan_backward(device, _problem((q, k, v, dy, out, dq, dk, dv), causal, scale))
    stats = empty(q, (count,), torch.float32)
    query_grad(q, k, v, dy, out, logsumexp, stats, dq)
    key_grads(q, k, v, dy, stats, dk, dv)
    if parts > 1:
        for grad, sums in zip(grads[1:], (dk, dv), strict=True):
            grad.copy_(sums.unflatten(1, (-1, parts)).sum(2))
