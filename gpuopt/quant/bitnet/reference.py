"""BitNet's rounding rules in plain PyTorch: the oracle for the kernels, and the path on devices without them.

What is not finite gets a scale of NaN and codes of zero, since an integer cannot carry it to the result.
"""

import torch

from gpuopt.runtime.device import Device

Tensor = torch.Tensor
FLOOR = 1e-5  # of gamma, and of a token's amax
LARGEST_CODE = 127


def _floored(size: Tensor) -> Tensor:
    return size.clamp(min=FLOOR).where(size.isfinite(), torch.nan)


def _codes(values: Tensor, multiplier: Tensor, limit: int) -> Tensor:
    return (values.detach().float() * multiplier).nan_to_num_(0.0).clamp_(-limit, limit).round_().to(torch.int8)


def mean_magnitude(weight: Tensor) -> Tensor:
    """Gamma, float32 [1]. It is summed in float64, so that the order, and with it the device, does not show."""
    total = weight.detach().abs().sum(dtype=torch.float32 if weight.is_mps else torch.float64)
    return _floored((total / max(weight.numel(), 1)).float().reshape(1))


def ternarize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 codes, each -1, 0 or 1, and the gamma that they are multiplied by."""
    gamma = mean_magnitude(weight)
    return _codes(weight, gamma.reciprocal(), 1).contiguous(), gamma


def quantize_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """The int8 codes, and the float32 scale [..., 1] that each token's are multiplied by."""
    amax = x.detach().abs().amax(-1, keepdim=True) if x.shape[-1] else x.new_zeros((*x.shape[:-1], 1))
    # In this order, as PyTorch evaluates transformers' `127 / largest`. It decides where half of the largest goes.
    multiplier = _floored(amax.float()).reciprocal() * LARGEST_CODE
    return _codes(x, multiplier, LARGEST_CODE), multiplier.reciprocal()


def _write_padded(codes: Tensor, out: Tensor) -> None:
    out[:, : codes.shape[1]] = codes
    out[:, codes.shape[1] :] = 0


# The rest take their launcher's arguments, and write the same outputs.


def find_gamma(device: Device, weight: Tensor, gamma: Tensor) -> None:
    gamma.copy_(mean_magnitude(weight))


def cast_weight(device: Device, weight: Tensor, gamma: Tensor, out: Tensor) -> None:
    _write_padded(_codes(weight, gamma.reciprocal(), 1), out)


def cast_tokens(device: Device, x: Tensor, out: Tensor, scales: Tensor | None) -> None:
    codes, found = quantize_tokens(x)
    if scales is None:
        decode_tokens(device, codes, found, out)
    else:
        _write_padded(codes, out)
        scales.copy_(found)


def decode_tokens(device: Device, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    out.copy_((codes[:, : out.shape[-1]] * scales).reshape(out.shape))
