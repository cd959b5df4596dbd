"""How a frozen weight is stored. Saved models hold these bytes, so a change here needs a new file version.

Every part is an integer tensor, which no cast of a model's floats can touch. Rows are padded to `ROW_MULTIPLE` weights.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpuopt.quant.formats import FORMATS, Format
from gpuopt.quant.frozen.quip.codebooks import RESIDUAL_WEIGHT
from gpuopt.quant.frozen.quip.rotation import Rotation, factor_width
from gpuopt.runtime.memory import round_up

ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Packing:
    """A frozen format. A weight is its code's value, times any block scale, times any factor."""

    name: str
    element: str  # "e4m3", "e2m1", "ternary" or "e8p"
    bits: int  # of a code, for each weight
    block: int = 0  # weights along a row that share a one-byte scale
    lines: int = 1  # rows that share it
    scale: str = ""  # "e8m0" or "e4m3"
    has_factor: bool = False
    residual_bits: int = 0  # of a second code, for what the first one missed

    @property
    def is_rotated(self) -> bool:
        return self.element == "e8p"

    @property
    def residual_weight(self) -> int:
        """What the second code's value is multiplied by, as the bits of a bfloat16."""
        return struct.unpack("I", struct.pack("f", RESIDUAL_WEIGHT[self.bits + self.residual_bits]))[0] >> 16

    @property
    def gain(self) -> float:
        """What the values of `decoders.py` must be multiplied by."""
        return 256.0 if self.scale == "e4m3" else {"ternary": 0.5, "e8p": 64.0}.get(self.element, 1.0)

    def padded_shape(self, codes: torch.Tensor) -> tuple[int, int]:
        return codes.shape[0], codes.shape[1] * 8 // self.bits

    def stored_shape(self, out_features: int, in_features: int) -> tuple[int, int]:
        """The rows and columns of the matrix that the codes stand for, without the rows' padding."""
        if not self.is_rotated:
            return out_features, in_features
        rows, columns = (a * b for a, b in map(factor_width, (out_features, in_features)))
        return rows, columns


def _scaled(format: Format) -> Packing:
    scale, bits = "e4m3" if format.has_tensor_scale else "e8m0", 8 // format.element.per_byte
    return Packing(format.name, format.element.name, bits, format.block, format.lines, scale, format.has_tensor_scale)


PACKINGS = {
    packing.name: packing
    for packing in (
        *(_scaled(FORMATS[name]) for name in ("mxfp8", "mxfp4", "nvfp4", "fp8-128x128")),
        Packing("ternary", "ternary", 2, has_factor=True),
        *(Packing(f"quip-{bits}", "e8p", 2, has_factor=True, residual_bits=bits - 2) for bits in (2, 3, 4)),
    )
}


class Packed(NamedTuple):
    """The parts of a weight: uint8, and int8 for the rotations. Words are little-endian.

    Attributes:
        codes: [rows, bytes]. FP8 and FP4 are as `quantize` gives them.
            Ternary: a 32-bit word holds 16 weights. Weight 2p + h has its sign in bit 16h + 15 - 2p, and below that a
            bit that is set unless it is zero. The factor is BitNet's gamma.
            E8P: two words hold four points of 8 weights. Byte j of the first is point j's row of the table. In the
            second, bit 4n + j is set where its coordinate `NIBBLES[n]` is negative, for n up to 6, and bit 28 + j where
            its shift is -1/4.
        scales: [rows / lines, blocks]. Block FP8's are powers of two, so they are E8M0 too.
        factor: The four bytes of a float32.
        residual: [rows, bytes]. More E8P points, or at one bit a weight, a byte that is a row of the second table.
        table: One or two tables of 256 words, with coordinate `NIBBLES[n]` in nibble n. E8P's holds 3.5 + m, where the
            last m is negated if that makes the sum even. The second holds 4 + 2v.
        in_signs, in_mixer, out_signs, out_mixer: QuIP#'s `Rotation` of the inputs, and that of the outputs.
    """

    codes: torch.Tensor
    scales: torch.Tensor | None = None
    factor: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    table: torch.Tensor | None = None
    in_signs: torch.Tensor | None = None
    in_mixer: torch.Tensor | None = None
    out_signs: torch.Tensor | None = None
    out_mixer: torch.Tensor | None = None

    @property
    def factor_value(self) -> torch.Tensor | None:
        """The factor as float32 [1]."""
        return None if self.factor is None else self.factor.view(torch.float32)

    @property
    def rotations(self) -> tuple[Rotation, Rotation]:
        return Rotation._make(self[5:7]), Rotation._make(self[7:])


# Neighbours lie 16 bits apart, so that one mask takes out a pair of them.
NIBBLES = (0, 2, 4, 6, 1, 3, 5, 7)


def part_types(packing: Packing, out_features: int, in_features: int) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The dtype and shape of each part that this format has, by name."""
    rows, columns = packing.stored_shape(out_features, in_features)
    padded = round_up(columns, ROW_MULTIPLE)
    types: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {"codes": (torch.uint8, (rows, padded * packing.bits // 8))}
    if packing.block:
        types["scales"] = torch.uint8, (-(-rows // packing.lines), -(-padded // packing.block))
    if packing.has_factor:
        types["factor"] = torch.uint8, (4,)
    if packing.residual_bits:
        types["residual"] = torch.uint8, (rows, padded * packing.residual_bits // 8)
    if packing.is_rotated:
        types["table"] = torch.uint8, (2048 if packing.residual_bits == 1 else 1024,)
        for side, width in (("in", in_features), ("out", out_features)):
            types[f"{side}_signs"] = torch.int8, (width,)
            types[f"{side}_mixer"] = torch.int8, (factor_width(width)[0],) * 2
    return types
