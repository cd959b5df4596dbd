"""Quantizing one weight by QuIP#: rotate both sides, scale, and round."""

from typing import NamedTuple

import torch

from gpuopt.quant.frozen.quip.codebooks import E8P, GROUP
from gpuopt.quant.frozen.quip.ldlq import block_ldlq, round_to_nearest
from gpuopt.quant.frozen.quip.precision import full_precision
from gpuopt.quant.frozen.quip.rotation import Rotation, draw_rotation, factor_width, rotate

# The RMS that weights are scaled to: the authors' without feedback. Feedback widens what is rounded, and with it their
# 1.03 costs 8 to 11% more loss at 4 bits, on layers of SmolLM2.
_NEAREST_RMS = {2: 1.03, 3: 0.98, 4: 1.03}
_LDLQ_RMS = {2: 1.0, 3: 0.98, 4: 0.92}
# Added to a Hessian's diagonal, whose mean is 1. The larger ones serve where float32 cannot factor it otherwise.
_DAMPINGS = (0.01, 0.1, 1.0)
_CHUNK = 2**24  # elements rotated at once


class QuipWeight(NamedTuple):
    """Stands for factor * U^T values V. The values are [N', K'], padded; U rotates the outputs and V the inputs."""

    first: E8P  # [N', K' / 8]
    second: E8P | torch.Tensor | None  # E8P at 4 bits, uint8 rows of `small_points()` at 3
    factor: torch.Tensor  # float32 [1]
    inputs: Rotation
    outputs: Rotation


def _rotate_transposed(matrix: torch.Tensor, rotation: Rotation, unit: torch.Tensor | float = 1.0) -> torch.Tensor:
    """R (matrix / unit)^T in float32, with small temporaries."""
    a, b = factor_width(matrix.shape[1])
    result = torch.empty(a * b, len(matrix), dtype=torch.float32, device=matrix.device)
    rows = max(_CHUNK // (a * b), 1)
    for part, out in zip(matrix.split(rows), result.split(rows, 1), strict=True):
        out.copy_(rotate(part.float() / unit, rotation, b).T)
    return result


def _amax(name: str, matrix: torch.Tensor) -> torch.Tensor:
    """The amax. Dividing by it first keeps squares and sums in float32's range."""
    amax = torch.stack(matrix.aminmax()).float().abs().max() if matrix.numel() else matrix.new_zeros(()).float()
    if not amax.isfinite():
        raise ValueError(f"{name} must be finite; it holds {amax.item()}")
    return amax


def _prepare(hessian: torch.Tensor, rotation: Rotation) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The Hessian rotated, normalized and damped, and its Cholesky factor. None if it is zero, and so says nothing."""
    amax = _amax("hessian", hessian)
    if amax == 0:
        return None
    rotated = _rotate_transposed(_rotate_transposed(hessian, rotation, amax), rotation)
    rotated /= rotated.diagonal().sum().abs() / len(hessian)
    diagonal = rotated.diagonal().clone()
    for damping in _DAMPINGS:
        rotated.diagonal().copy_(diagonal + damping)
        factor, failed = torch.linalg.cholesky_ex(rotated)
        if not failed and factor.diagonal().isfinite().all():
            return rotated, factor
        del factor
    raise ValueError("hessian must be positive semidefinite, as E[x x^T] is; it has a large negative eigenvalue")


@torch.no_grad()
def quantize_weight(weight: torch.Tensor, hessian: torch.Tensor | None, bits: int) -> QuipWeight:
    """Quantize a weight [N, K] on its own device. The rotations follow `torch.manual_seed`.

    Besides its arguments this holds two float32 copies each of the weight and of the Hessian, and the codes.

    Args:
        weight: It is not written.
        hessian: E[x x^T] over the layer's inputs, [K, K], at any scale. None rounds each group to its nearest point.
        bits: 2, 3 or 4.
    """
    if bits not in _NEAREST_RMS:
        raise ValueError(f"bits must be 2, 3 or 4; got {bits!r}")
    if weight.ndim != 2:
        raise ValueError(f"weight must be a matrix; got shape {tuple(weight.shape)}")
    if hessian is not None and hessian.shape != (weight.shape[1],) * 2:
        raise ValueError(f"hessian must have shape {(weight.shape[1],) * 2}; got {tuple(hessian.shape)}")
    amax = _amax("weight", weight)
    outputs, inputs = (draw_rotation(width, weight.device) for width in weight.shape)
    with full_precision(weight):
        prepared = None if hessian is None or amax == 0 else _prepare(hessian.to(weight.device), inputs)
        rotated = _rotate_transposed(_rotate_transposed(weight.T, outputs, amax if amax else 1.0), inputs)
        rms = rotated.view(-1, GROUP * GROUP).norm(dim=1).square().mean().sqrt() / GROUP
        scale = rms / (_NEAREST_RMS if prepared is None else _LDLQ_RMS)[bits]
        if amax:
            rotated /= scale
        codes = round_to_nearest(rotated, bits) if prepared is None else block_ldlq(rotated, *prepared, bits)
    return QuipWeight(*codes, (scale * amax).view(1), inputs, outputs)
