"""Casts in plain PyTorch: the oracle for the kernels, and the path on devices without them."""

import torch
import torch.nn.functional as F
from einops import rearrange

from gpuopt.quant.formats import Element
from gpuopt.quant.operand import Copies, Encoding, Operand, allocate

_NAN_SCALE = 255
_NAN_CODE = 0x7F


def scale_byte(largest: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """The E8M0 scale, as int32, for blocks whose largest magnitudes are given in float32."""
    element = encoding.format.element
    if encoding.round_up:
        bits = (largest * (1.0 / element.largest)).view(torch.int32)
        # The smallest scale, 2^-127, is a float32 subnormal.
        byte = torch.where(bits > 0x00400000, ((bits - 1) >> 23) + 1, 0)
    else:
        byte = ((largest.view(torch.int32) >> 23) - element.max_exponent).clamp(min=0)
    return torch.where(largest.isfinite(), byte, _NAN_SCALE)


def scale_value(byte: torch.Tensor) -> torch.Tensor:
    """2^(byte - 127) in float32, or NaN."""
    byte = byte.to(torch.int32)
    return torch.where((byte == 0) | (byte == _NAN_SCALE), (byte << 23) | 0x00400000, byte << 23).view(torch.float32)


def encode(x: torch.Tensor, element: Element) -> torch.Tensor:
    """Clamp, round to nearest with ties to even, and return the codes as uint8."""
    codes = x.clamp(-element.largest, element.largest).to(element.dtype).view(torch.uint8)
    return codes.masked_fill(x.isnan(), _NAN_CODE)


def element_values(codes: torch.Tensor, element: Element) -> torch.Tensor:
    return codes.view(element.dtype).float()


def _as_blocks(lines: torch.Tensor, block: int) -> torch.Tensor:
    padded = F.pad(lines, (0, -lines.shape[-1] % block))
    return padded.unflatten(-1, (padded.shape[-1] // block, block))


def dequantize(codes: torch.Tensor, scale: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """The float32 values of lines that run along the last dimension."""
    values = element_values(codes, encoding.format.element)
    if encoding.folded:
        return values * scale[..., None]
    scaled = _as_blocks(values, encoding.format.block) * scale_value(scale)[..., None]
    return scaled.flatten(-2)[..., : codes.shape[-1]]


def decode(columns: Operand) -> torch.Tensor:
    """A column copy's values in bfloat16."""
    assert columns.scale is not None
    (lines, length), encoding = columns.data.shape, columns.encoding
    scale = columns.scale if encoding.folded else columns.scale.view(length // encoding.format.block, lines).t()
    return dequantize(columns.data, scale, encoding).bfloat16().contiguous()


def _copy(x: torch.Tensor, encoding: Encoding, columns: bool) -> Operand:
    lines = x.t() if columns else x
    blocks = _as_blocks(lines.float(), encoding.format.block)
    largest = blocks.abs().amax(-1)
    if encoding.folded:
        largest = F.pad(largest, (0, 1)).amax(-1, keepdim=True)  # the extra zero serves lines of no length
    byte = scale_byte(largest, encoding)
    codes = encode(blocks / scale_value(byte)[..., None], encoding.format.element)
    data = rearrange(codes, "line block element -> line (block element)")
    scale = scale_value(byte[:, 0]) if encoding.folded else byte
    if encoding.decoded:
        data = dequantize(data, scale, encoding)
    if not encoding.for_matmul:
        data = data[:, : x.shape[0]].t() if columns else data[:, : x.shape[1]]

    copy = allocate(x, encoding, columns=columns)
    copy.data.copy_(data)
    if copy.scale is not None:
        copy.scale.copy_((scale.t() if columns else scale).flatten())
    return copy


def cast(x: torch.Tensor, rows: Encoding | None, columns: Encoding | None, sum_dtype: torch.dtype | None) -> Copies:
    return (
        None if rows is None else _copy(x, rows, columns=False),
        None if columns is None else _copy(x, columns, columns=True),
        None if sum_dtype is None else x.sum(0, dtype=torch.float32).to(sum_dtype),
    )
