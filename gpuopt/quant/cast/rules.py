"""The rounding rules in plain PyTorch. `rounding.py` and `fp4.py` have the same rules as device functions."""

import torch
from einops import rearrange

from gpuopt.quant.formats import (
    E2M1,
    E4M3,
    FLOAT32_MAX,
    HADAMARD_SIGNS,
    MX,
    NV,
    NV_RANGE,
    PHILOX_ROUNDS,
    Element,
    Format,
)
from gpuopt.quant.operand import Encoding

NAN_BYTE = 255
_NAN_CODE = 0x7F
_WORD = 0xFFFFFFFF


def divide(a: torch.Tensor | float, b: torch.Tensor | float) -> torch.Tensor:
    """a / b, rounded once. Given a Python number, PyTorch may multiply by a reciprocal."""
    like = a if isinstance(a, torch.Tensor) else b
    assert isinstance(like, torch.Tensor)
    return torch.div(*(side if isinstance(side, torch.Tensor) else torch.full_like(like, side) for side in (a, b)))


def scale_byte(amax: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """The E8M0 scale, as int32, for blocks whose amax are given in float32."""
    element = encoding.format.element
    if encoding.scale_rounding == "up":
        bits = (amax * (1.0 / element.max_value)).view(torch.int32)
        # The smallest scale, 2^-127, is a float32 subnormal.
        byte = torch.where(bits > 0x00400000, ((bits - 1) >> 23) + 1, 0)
    else:
        byte = ((amax.view(torch.int32) >> 23) - element.max_exponent).clamp(min=0)
    return torch.where(amax.isfinite(), byte, NAN_BYTE)


def scale_value(byte: torch.Tensor) -> torch.Tensor:
    """2^(byte - 127) in float32, or NaN."""
    byte = byte.to(torch.int32)
    return torch.where((byte == 0) | (byte == NAN_BYTE), (byte << 23) | 0x00400000, byte << 23).view(torch.float32)


def block_scale(
    amax: torch.Tensor, tensor_amax: torch.Tensor | None, encoding: Encoding
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's scale as it is stored, and what its elements are multiplied by. Both are NaN unless it is finite."""
    if encoding.format.scale is MX:
        byte = scale_byte(amax, encoding)
        return byte, divide(1.0, scale_value(byte))
    if encoding.format.scale is NV:
        assert tensor_amax is not None
        gain = divide(NV_RANGE, tensor_amax).clamp(max=FLOAT32_MAX)
        code = encode(torch.where(amax.isfinite(), amax * (gain * (1 / E2M1.max_value)), torch.nan), E4M3)
        return code, divide(1.0, element_values(code, E4M3) * divide(1.0, gain)).clamp(max=FLOAT32_MAX)
    multiplier = divide(encoding.format.element.max_value, amax).clamp(max=FLOAT32_MAX)
    if encoding.scale_rounding == "up":
        multiplier = (multiplier.view(torch.int32) & 0x7F800000).view(torch.float32)
    multiplier = torch.where(amax.isfinite(), multiplier.masked_fill(amax == 0, 1.0), torch.nan)
    return divide(1.0, multiplier), multiplier


def scale_factor(stored: torch.Tensor, format: Format) -> torch.Tensor:
    """The float32 values of stored block scales."""
    if format.scale is MX:
        return scale_value(stored)
    return element_values(stored, E4M3) if format.scale is NV else stored


def encode(x: torch.Tensor, element: Element) -> torch.Tensor:
    """Clamp, round to nearest with ties to even, and return the FP8 codes as uint8."""
    codes = x.clamp(-element.max_value, element.max_value).to(element.dtype).view(torch.uint8)
    return codes.masked_fill(x.isnan(), _NAN_CODE)


def encode_fp4(x: torch.Tensor, multiplier: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
    """The packed codes of x times `multiplier`: to nearest with ties to even, or by 22 bits of noise."""
    size = (x * multiplier).abs().nan_to_num(E2M1.max_value).clamp(max=E2M1.max_value)
    if noise is None:
        codes = torch.where(
            size < 2, (size * 2).round(), torch.where(size < 4, size.round() + 2, (size / 2).round() + 4)
        )
    else:
        fixed = torch.where(size < 1, (size * 2**23).round().int(), size.view(torch.int32) - (126 << 23))
        codes = (fixed + noise) >> 22  # the code, and under it 22 bits of a step
    codes = codes.to(torch.uint8) | ((x.signbit() & ~multiplier.isnan()).to(torch.uint8) << 3)
    return codes[..., ::2] | (codes[..., 1::2] << 4)


def element_values(codes: torch.Tensor, element: Element) -> torch.Tensor:
    """The codes' values in float32. FP4 is unpacked along the last dimension."""
    if element is not E2M1:
        return codes.view(element.dtype).float()
    codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)
    # With its two exponent bits at the bottom of E4M3's four, a code reads as its value over 64, subnormals included.
    return element_values(((codes & 8) << 4) | ((codes & 7) << 2), E4M3) * 64


def rotate(blocks: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The random Hadamard transform of each float32 block, rounded to bfloat16 if that is the source's `dtype`."""
    size = blocks.shape[-1]
    blocks = blocks * (1 - 2 * ((HADAMARD_SIGNS >> torch.arange(size, device=blocks.device)) & 1))
    for _ in range(size.bit_length() - 1):
        even, odd = blocks[..., ::2], blocks[..., 1::2]
        blocks = torch.cat((even + odd, even - odd), -1)
    blocks = blocks * size**-0.5
    return blocks.bfloat16().float() if dtype == torch.bfloat16 else blocks


def philox(words: list[torch.Tensor], seed: torch.Tensor) -> list[torch.Tensor]:
    """Four random words for four of a counter, each in the low half of an int64."""
    low, high = seed & _WORD, seed >> 32
    for _ in range(PHILOX_ROUNDS):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [((second >> 32) ^ words[1] ^ low) & _WORD, second, ((first >> 32) ^ words[3] ^ high) & _WORD, first]
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return words


def draw_noise(seed: torch.Tensor, lines: int, length: int, columns: bool) -> torch.Tensor:
    """For each element, a part of a step in units of 2^-22. Its top 16 bits are random.

    Philox 4x32 serves 32 adjacent elements, counting by their place in the copy. Its four words and the four XORs of
    three of them make eight words, of which any three are independent. Each byte leads for one element and trails for
    its neighbour, where it decides one rounding in 256.
    """
    counts = (torch.arange(n, device=seed.device) for n in (lines, (length + 31) // 32))
    line, group = torch.meshgrid(*counts, indexing="ij")
    words = philox([group, line, line * 0 + columns, line * 0], seed)
    words += [word ^ words[0] ^ words[1] ^ words[2] ^ words[3] for word in words]
    octets = [((word >> shift) & 0xFF).int() for word in words for shift in (0, 8, 16, 24)]
    parts = [(octets[place ^ 1] << 14) | (octets[place] << 6) for place in range(32)]
    return rearrange(parts, "part line group -> line (group part)")[:, :length]
