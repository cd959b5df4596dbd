"""Comparing the cast kernels with their reference."""

import torch

from gpuopt.quant.cast import cast, draw_seed, reference
from gpuopt.runtime.device import Device, describe
from tests.oracle import assert_product, assert_same, problem


def _comparable(copy):
    """The sign of a NaN that arithmetic made, and so of its FP4 code, depends on the processor."""
    if copy is None or not (copy.encoding.format.is_fp4 and copy.encoding.for_matmul):
        return copy and copy[:2]
    spoiled = reference.values_of(copy)[:, ::2].isnan()
    return copy.data.masked_fill(spoiled, 0), copy.scale


def assert_cast(x, rows, columns, sum_dtype=None):
    seed = draw_seed(x.device)
    found = cast(describe(x.device), x, rows, columns, sum_dtype, seed)
    for copy, expected in zip(found[:2], cast(Device(), x, rows, columns, None, seed)[:2], strict=True):
        assert_same(_comparable(copy), _comparable(expected))
    if sum_dtype is not None:
        assert_product(found[2], torch.ones(1, len(x), device=x.device), x.T)


def hard_values(device, height, width, dtype):
    """Blocks of very different sizes, a zero row and column, a subnormal row, and a NaN and an infinity."""
    x = problem(device, height, width, dtype=torch.float32)[0]
    x[: height // 2, : width // 2] *= 2.0**-13
    x[3], x[:, 5] = 0, 0
    x[7] *= torch.finfo(dtype).smallest_normal / 8
    x[-1, -2], x[-3, 9] = float("nan"), -float("inf")
    return x.to(dtype)
