"""Folding in plain PyTorch: the oracle for the kernels, and the path on devices without them."""

import torch.nn.functional as F

from gpuopt.quant.cast import rules
from gpuopt.quant.formats import FORMATS
from gpuopt.quant.frozen.layout import Packed, Packing
from gpuopt.quant.frozen.reference import scales_of, values_of
from gpuopt.quant.operand import Operand
from gpuopt.runtime.device import Device


def fold(device: Device, packing: Packing, packed: Packed, copy: Operand, columns: bool) -> None:
    assert copy.scale is not None
    (count, length), values, scales = copy.data.shape, values_of(packing, packed), scales_of(packing, packed)
    if packing.lines > 1:  # a square of zeros has a scale of 1
        scales = scales * F.max_pool2d(values.abs()[None], (packing.lines, packing.block), ceil_mode=True)[0].sign()
    tops = (
        scales.amax(0).repeat_interleave(packing.block) if columns else scales.amax(1).repeat_interleave(packing.lines)
    )
    byte, multiplier = rules.block_scale(tops[:count] * FORMATS[packing.name].element.max_value, None, copy.encoding)
    lines = (values.T if columns else values)[:count]
    lines = F.pad(lines, (0, length - lines.shape[1]))
    copy.data.copy_(rules.encode(lines * multiplier[:, None], copy.encoding.format.element))
    copy.scale.copy_(rules.scale_value(byte) * (1.0 if packed.factor_value is None else packed.factor_value))
