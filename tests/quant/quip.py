"""What QuIP#'s codes stand for, read without packing them."""

import torch

from gpuopt.quant.frozen.quip.codebooks import E8P, combine, magnitudes, small_points
from gpuopt.quant.frozen.quip.precision import full_precision
from gpuopt.quant.frozen.quip.rotation import unrotate


def e8p_values(code):
    """The points, float32 [..., G, 8]."""
    rows = magnitudes().to(code.index.device)[code.index.long()]
    return torch.where(code.negative, -rows, rows) + (0.25 - 0.5 * code.lowered.float())[..., None]


def values_of(codes):
    """The matrix that both stages stand for, float32 [N', K']."""
    values = e8p_values(codes.first)
    if isinstance(codes.second, E8P):
        values = combine(values, e8p_values(codes.second), 4)
    elif codes.second is not None:
        values = combine(values, small_points().to(values.device)[codes.second.long()], 3)
    return values.flatten(1)


def weight_of(quantized):
    """What a `QuipWeight` stands for, float32 [N, K]."""
    values = values_of(quantized)
    with full_precision(values):
        return unrotate(unrotate(values.T, quantized.outputs).T, quantized.inputs) * quantized.factor
