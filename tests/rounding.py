"""Each format's values in float64, with none of the library's rounding code.

Noise and the Hadamard transform are the library's. `tests/quant/test_fp4.py` checks those on their own.
"""

import torch
import torch.nn.functional as F

from gpuopt.quant.cast import rules

# Mantissa bits, exponent of the smallest normal value, largest value.
E4M3, E5M2, E2M1 = (3, -6, 448.0), (2, -14, 57344.0), (1, 0, 6.0)
# The element, and how many lines and elements share a scale.
FORMATS = {
    "mxfp8": (E4M3, 1, 32),
    "mxfp8-e5m2": (E5M2, 1, 32),
    "mxfp4": (E2M1, 1, 32),
    "mxfp4-32x32": (E2M1, 32, 32),
    "nvfp4": (E2M1, 1, 16),
    "nvfp4-16x16": (E2M1, 16, 16),
    "fp8-1x128": (E4M3, 1, 128),
    "fp8-128x128": (E4M3, 128, 128),
}


def power_of_two(exponent):
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def on_grid(values, element, noise=None):
    mantissa_bits, min_exponent, largest = element
    size = values.double().abs().clamp(max=largest)
    step = power_of_two((torch.frexp(size)[1] - 1).clamp(min=min_exponent) - mantissa_bits)
    steps = (size / step).round() if noise is None else (((size / step * 2**22).round() + noise) / 2**22).floor()
    return (steps * step).copysign(values)


def scale_up(largest, element):
    fraction, exponent = torch.frexp(largest.double() / element[2])
    return power_of_two((exponent - (fraction == 0.5).int()).clamp(min=-127).masked_fill(largest == 0, -127))


def ratio(a, b):
    """a / b in float32."""
    return (torch.as_tensor(a).double() / b.double() if isinstance(b, torch.Tensor) else a.double() / b).float()


def rounded(x, format="mxfp8", folded=False, *, free=False, hadamard=False, seed=None, columns=False):
    """Matrix x in float64, quantized along its rows and dequantized. Rotated, its rows stay padded to whole blocks.

    `folded` is "local" only for a product's first operand.
    """
    element, shared, block = FORMATS[format]
    (rows, length), folded = x.shape, format.startswith("mx") and folded
    if x.numel() == 0:
        return x.double()
    if folded and element != E2M1:
        block = 256 if folded == "local" else length
    blocks = F.pad(x.detach().float(), (0, -length % block, 0, -rows % shared)).unflatten(1, (-1, block))
    if hadamard:
        blocks = rules.rotate(blocks, x.dtype)
    noise = None if seed is None else rules.draw_noise(seed, *blocks.flatten(1).shape, columns).view(blocks.shape)
    largest = blocks.abs().unflatten(0, (-1, shared)).amax((1, 3)).repeat_interleave(shared, 0)[..., None]

    if format.startswith("nv"):
        gain = ratio(2688, largest.max())
        scale = on_grid(largest * (gain * (1 / 6)), E4M3)
        scaled = (blocks * ratio(1, scale.float() * ratio(1, gain))).nan_to_num()
        scale = scale * ratio(largest.max(), 2688)
    elif free:
        multiplier = ratio(448, largest).masked_fill(largest == 0, 1)
        scaled, scale = blocks * multiplier, ratio(1, multiplier)
    else:
        scale = scale_up(largest, element)
        scaled = blocks / scale
    values = on_grid(scaled, element, noise) * scale
    if folded and element == E2M1:
        line = (scale.amax(1, keepdim=True) / 64).clamp(min=2.0**-127)
        values = on_grid(values / line, E4M3) * line
    return values.flatten(1)[:rows, : None if hadamard else length]
