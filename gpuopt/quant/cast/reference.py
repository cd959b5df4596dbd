"""Casts in plain PyTorch: the oracle for the kernels, and the path on devices without them."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from einops import rearrange

from gpuopt.quant.cast import rules
from gpuopt.quant.cast.request import Copies
from gpuopt.quant.formats import FOLD_HEADROOM, NV_RANGE, Format
from gpuopt.quant.operand import SWIZZLE_BLOCKS, SWIZZLE_LINES, Encoding, Operand, allocate_expanded, extent, scale_grid
from gpuopt.runtime.device import Device

_PLAIN, _SWIZZLED = "(down fourth line) (along block)", "down along line fourth block"


def _as_blocks(lines: torch.Tensor, block: int) -> torch.Tensor:
    padded = F.pad(lines, (0, -lines.shape[-1] % block))
    return padded.unflatten(-1, (padded.shape[-1] // block, block))


def _line_maxima(values: torch.Tensor) -> torch.Tensor:
    return F.pad(values, (0, 1)).amax(-1, keepdim=True)  # the extra zero serves lines of no length


def dequantize(codes: torch.Tensor, factors: torch.Tensor, format: Format, block: int = 0) -> torch.Tensor:
    """The float32 values of lines that run along the last dimension, given a float32 factor for each block."""
    values = rules.element_values(codes, format.element)
    return (_as_blocks(values, block or format.block) * factors[..., None]).flatten(-2)[..., : values.shape[-1]]


def _stored_scales(copy: Operand) -> torch.Tensor:
    """The [lines, blocks] scales of a copy that a matmul can read."""
    assert copy.scale is not None
    lines, length = extent(copy)
    across, along = scale_grid(lines, length, copy.encoding)
    grid = copy.scale[copy.encoding.header :]
    if not copy.encoding.swizzled:
        return grid.view(along, across).t()[:lines]
    tiles = grid.view(across // SWIZZLE_LINES, along // SWIZZLE_BLOCKS, 32, 4, SWIZZLE_BLOCKS)
    return rearrange(tiles, f"{_SWIZZLED} -> {_PLAIN}")[:lines, : length // copy.encoding.block]


def _write_scales(copy: Operand, grid: torch.Tensor, is_transposed: bool, *header: torch.Tensor) -> None:
    """From [lines, blocks], and the float32 numbers of any header."""
    assert copy.scale is not None
    if copy.encoding.swizzled:
        padded = F.pad(grid, (0, -grid.shape[1] % SWIZZLE_BLOCKS, 0, -grid.shape[0] % SWIZZLE_LINES))
        tiles = padded.shape[0] // SWIZZLE_LINES, padded.shape[1] // SWIZZLE_BLOCKS
        grid = rearrange(padded, f"{_PLAIN} -> {_SWIZZLED}", down=tiles[0], along=tiles[1], line=32, block=4, fourth=4)
    elif is_transposed:
        grid = grid.t()
    copy.scale[copy.encoding.header :] = grid.flatten()
    if header:
        numbers = torch.cat(header).view(torch.uint8)
        copy.scale[: copy.encoding.header] = F.pad(numbers, (0, copy.encoding.header - len(numbers)))


def place_scales(device: Device, grid: torch.Tensor, factor: torch.Tensor | None, copy: Operand) -> None:
    blocks = extent(copy)[1] // copy.encoding.block
    _write_scales(copy, grid[:, :blocks], True, *([] if factor is None else [factor]))


def values_of(copy: Operand) -> torch.Tensor:
    """The float32 values of a copy of codes that a matmul can read, short of any tensor scale."""
    assert copy.scale is not None
    format = copy.encoding.format
    if copy.encoding.local:
        return dequantize(copy.data, _stored_scales(copy), format, copy.encoding.block)
    factors = copy.scale[:, None] if copy.encoding.folded else rules.scale_factor(_stored_scales(copy), format)
    return dequantize(copy.data, factors, format)


def expand(device: Device, copy: Operand, wanted: Encoding) -> Operand:
    result = allocate_expanded(copy, wanted)
    if wanted.folded and not copy.encoding.folded:
        assert result.scale is not None
        byte = _stored_scales(copy).int()
        line = _line_maxima(byte)
        spoiled, line = line == rules.NAN_BYTE, (line - FOLD_HEADROOM).clamp(min=0)
        result.scale.copy_(rules.scale_value(line.masked_fill(spoiled, rules.NAN_BYTE))[:, 0])
        factors = rules.scale_value((byte - line + 127).clamp(min=0).masked_fill(spoiled, rules.NAN_BYTE))
        codes = rules.encode(dequantize(copy.data, factors, copy.encoding.format), wanted.format.element)
        copy = Operand(codes, result.scale, wanted)
    result.data.copy_(values_of(copy) if wanted.decoded else copy.data)
    return result


def _amax(blocks: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """The amax under each block's scale."""
    amax, shared = blocks.abs().amax(-1), encoding.format.lines
    if encoding.folded:
        return _line_maxima(amax)
    if shared == 1:
        return amax
    return _as_blocks(amax.t(), shared).amax(-1).t().repeat_interleave(shared, 0)[: len(amax)]


def _write_copy(
    x: torch.Tensor, copy: Operand, columns: bool, seed: torch.Tensor | None, amax: torch.Tensor | None
) -> None:
    encoding, format = copy.encoding, copy.encoding.format
    lines = (x.t() if columns else x).float()
    count, length = lines.shape
    plain = replace(encoding, swizzled=False)
    along = scale_grid(count, length, plain)[1]
    # Padding is quantized like the rest, as zeros, but for what swizzling adds.
    padding = (0, along * encoding.block - length, 0, -count % plain.scale_padding)
    blocks = F.pad(lines, padding).unflatten(-1, (along, encoding.block))
    if encoding.hadamard:
        blocks = rules.rotate(blocks, x.dtype)
    tensor_amax = _line_maxima(blocks.abs().nan_to_num(0.0, 0.0).flatten()) if format.has_tensor_scale else None
    amax = _amax(blocks, encoding) if amax is None else amax[:, None]
    scale, multiplier = rules.block_scale(amax, tensor_amax, encoding)

    if format.is_fp4:
        noise = None
        if encoding.stochastic:
            assert seed is not None
            noise = rules.draw_noise(seed, count, along * format.block, columns).view(blocks.shape)
        codes = rules.encode_fp4(blocks, multiplier[..., None], noise)
    else:
        codes = rules.encode(blocks * multiplier[..., None], format.element)
    data = rearrange(codes, "line block element -> line (block element)")
    if encoding.decoded:
        data = dequantize(data, rules.scale_factor(scale, format), format, encoding.block)
    target = copy.data.t() if columns and not encoding.for_matmul else copy.data
    target.copy_(data[:count, : target.shape[1]])

    if copy.scale is not None and encoding.folded:
        copy.scale.copy_(rules.scale_value(scale[:, 0]))
    elif copy.scale is not None:
        grid = rules.scale_value(scale) if encoding.local else scale[:: encoding.scale_step]
        header = () if tensor_amax is None else (rules.divide(tensor_amax, NV_RANGE), tensor_amax)
        _write_scales(copy, grid, columns or encoding.for_matmul, *header)


def sum_columns(x: torch.Tensor, sums: torch.Tensor) -> None:
    sums.copy_(x.sum(0, dtype=torch.float32))


def write(x: torch.Tensor, copies: Copies) -> None:
    for columns, copy in ((False, copies.rows), (True, copies.columns)):
        if copy is not None:
            _write_copy(x, copy, columns, copies.seed, copies.amax if columns else None)
    if copies.columns is None and copies.amax is not None:
        copies.amax.copy_(_line_maxima(x.t().abs())[:, 0])
    if copies.sums is not None:
        sum_columns(x, copies.sums)
