"""The FP8 matmul in plain PyTorch: the oracle for the kernels, and the path on devices without them."""

from collections.abc import Sequence

import torch

from gpuopt.quant.cast.reference import values_of
from gpuopt.quant.cast.rules import element_values
from gpuopt.quant.lowrank.reference import value_of
from gpuopt.quant.operand import Product
from gpuopt.runtime.device import Device


def matmul(device: Device, products: Sequence[Product]) -> None:
    for a, b, out, bias, residual, low_rank in products:
        total = out.new_empty((a.data.shape[0], b.data.shape[0]), dtype=torch.float32)
        if a.encoding.decoded:
            torch.mm(a.data.float(), b.data.float().T, out=total)
            if a.encoding.header:
                assert a.scale is not None and b.scale is not None
                total *= a.scale * b.scale
        elif a.encoding.folded and b.encoding.folded:
            assert a.scale is not None and b.scale is not None
            left, right = (element_values(operand.data, operand.encoding.format.element) for operand in (a, b))
            torch.mm(left, right.T, out=total)  # autocast leaves a call with `out` in float32
            total *= a.scale[:, None] * b.scale
        else:
            torch.mm(values_of(a), values_of(b).T, out=total)
        if low_rank is not None:
            total += value_of(low_rank)
        out.copy_((total if bias is None else total + bias).view(out.shape))
        if residual is not None:
            out += residual.view(out.shape)
