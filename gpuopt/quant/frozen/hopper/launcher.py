"""Launching Hopper's frozen matmul."""

import torch

from gpuopt.ops.matmul.config import MatmulConfig, Schedule
from gpuopt.ops.matmul.launcher import plan_finish
from gpuopt.quant.frozen.hopper.config import STEP, FrozenPlan
from gpuopt.runtime.launch import Launch
from gpuopt.runtime.memory import round_up
from gpuopt.runtime.tma import Describer


def launches(device, plan, schedule, sizes, dtype):
    from gpuopt.quant.frozen.hopper.kernels import hopper_frozen_kernel

    M, N, K = sizes
    bits = plan.packing.bits
    item = torch.float16 if 4 // dtype.itemsize * bits == 16 else torch.int32
    pitch = round_up(K, 64) * bits // 8 // item.itemsize
    descriptors = [
        Describer(dtype, (M, K), (K, 1), (plan.tokens, 128 // dtype.itemsize), True),
        Describer(item, (N, pitch), (pitch, 1), (plan.rows, STEP * bits // 8 // item.itemsize), True),
    ]
    scalars = (*sizes, schedule.whole, schedule.tail, schedule.share, schedule.units)
    constants = dict(PLAN=plan, num_warps=4, maxnreg=168 if plan.resident == 1 else 80)
    product = Launch(hopper_frozen_kernel, min(schedule.units, device.sms * plan.resident), scalars, constants, descriptors)
    config = MatmulConfig(True, plan.tokens, plan.rows, STEP, 0, 4, 1.0)
    return product, plan_finish(config, schedule, M, N, schedule.tail)
