"""Launching Hopper's frozen matmul. Outputs are contiguous."""

import functools
import math

import torch

from gpuopt.ops.matmul.launcher import plan_finish
from gpuopt.quant.frozen.fold.launcher import find_tops
from gpuopt.quant.frozen.hopper.config import Sizes, choose, plan_for
from gpuopt.quant.frozen.layout import ROW_MULTIPLE, Packed, Packing
from gpuopt.quant.operand import Encoding, LowRank, Operand
from gpuopt.runtime.device import Device
from gpuopt.runtime.launch import PLANS_KEPT, Dtypes, Launch, dtypes_of
from gpuopt.runtime.memory import ALIGNMENT, cdiv, empty, round_up
from gpuopt.runtime.tma import Describer

Tensor = torch.Tensor


@functools.lru_cache(PLANS_KEPT)
def _plan(
    device: Device, packing: Packing, sizes: Sizes, encoding: Encoding | None, rank: int, dtypes: Dtypes
) -> tuple[Launch, Launch, int]:
    """The product, the launch that finishes its tail, and how many partial sums pass between them."""
    # Imported late, so that a Triton whose Gluon has changed can still run the plain kernel.
    from gpuopt.quant.frozen.hopper.kernels import hopper_frozen_kernel

    (M, N, K), dtype = sizes, dtypes[0] if encoding is None else encoding.format.element.dtype
    assert dtype is not None
    config, schedule = choose(device, packing, sizes, encoding is not None)
    plan = plan_for(device, packing, config, encoding, rank)
    # A thread's run of codes is an item, if it is no shorter than 16 bits.
    item = torch.float16 if 4 // dtype.itemsize * packing.bits == 16 else torch.int32
    pitch, width = (length * packing.bits // (8 * item.itemsize) for length in (round_up(K, ROW_MULTIPLE), plan.span))
    descriptors = (
        Describer(dtype, (M, K), (K, 1), plan.input_slot, True),
        Describer(item, (N, pitch), (pitch, 1), (plan.rows, width), True),
    )
    blocks = cdiv(round_up(K, ROW_MULTIPLE), packing.block) if packing.block else 0
    scalars = (*sizes, schedule.whole, schedule.tail, schedule.share, schedule.units, blocks)
    constants = dict(PLAN=plan, num_warps=4, maxnreg=168)
    product = Launch(hopper_frozen_kernel, min(schedule.units, device.sms), scalars, constants, descriptors)
    partial_count = schedule.tail * schedule.splits * plan.tokens * plan.rows
    return product, plan_finish(config, schedule, M, N, schedule.tail), partial_count


def _run(
    plan: tuple[Launch, Launch, int],
    x: Tensor,
    x_scales: Tensor | None,
    packed: Packed,
    out: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    term: LowRank | None = None,
) -> None:
    product, finish, partial_count = plan
    partial_sums = empty(out, (partial_count,), torch.float32) if partial_count else None
    bias = None if bias is None else bias.contiguous()
    weight = packed.codes, packed.scales, packed.factor
    product(x, *weight, x_scales, term and term.tensors, out, bias, residual, partial_sums)
    finish(partial_sums, out, None, bias, residual)


def multiply_values(
    device: Device, x: Tensor, packing: Packing, packed: Packed, out: Tensor, bias: Tensor | None
) -> None:
    """Write x W^T plus the bias, on 16-bit tensor cores. For what `takes_values`."""
    sizes, x = (math.prod(x.shape[:-1]), out.shape[-1], x.shape[-1]), x.contiguous()
    plan = _plan(device, packing, sizes, None, 0, dtypes_of(x, bias))
    _run(plan, x.clone() if x.data_ptr() % ALIGNMENT else x, None, packed, out, bias)


def multiply_codes(
    device: Device,
    a: Operand,
    packing: Packing,
    packed: Packed,
    out: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    term: LowRank | None = None,
) -> None:
    """Write a `Product` of a and W, on FP8 tensor cores. For what `takes_codes`, and a folded or local copy in E4M3.

    W is folded in registers, to the codes and scales of the row copy that `fold` writes. This is a part of a plan. A
    term has no mask.
    """
    sizes = a.data.shape[0], out.shape[-1], a.data.shape[1]
    packed = packed._replace(scales=find_tops(packing, packed, False))
    plan = _plan(device, packing, sizes, a.encoding, term.left.shape[1] if term else 0, dtypes_of(out, bias, residual))
    _run(plan, a.data, a.scale, packed, out, bias, residual, term)
