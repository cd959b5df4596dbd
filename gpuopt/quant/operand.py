"""A quantized copy of a matrix, as casts write it and matmuls read it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from gpuopt.quant.formats import Format
from gpuopt.runtime.memory import empty


@dataclass(frozen=True, eq=False)
class Encoding:
    """How a copy is made and stored. Hashed by identity: make each once, in a cached function.

    A copy is a set of lines, each running along the reduction axis: the rows of a matrix, or its columns.
    """

    format: Format
    round_up: bool = True  # the scale rule; otherwise the OCP floor
    folded: bool = False  # one float32 scale per line, in place of one byte per block
    decoded: bool = False  # the values that the codes and scales stand for, in bfloat16
    # Each line of codes is contiguous and zero-padded to whole blocks, as a matmul reads it. Otherwise codes
    # have the shape of the source.
    for_matmul: bool = True


class Operand(NamedTuple):
    """Codes and block scales are uint8, since compilers mishandle the 8-bit float dtypes at op boundaries.

    Block scales keep the orientation of the source: [lines, blocks] for rows, [blocks, lines] for columns. They
    are stored flat, or a compiled graph would hold only for counts on one side of a single block.
    """

    data: torch.Tensor
    scale: torch.Tensor | None  # not needed once decoded
    encoding: Encoding


def allocate(x: torch.Tensor, encoding: Encoding, *, columns: bool) -> Operand:
    """Room for a copy of matrix x."""
    height, width = x.shape
    lines, length = (width, height) if columns else (height, width)
    block = encoding.format.block
    blocks = (length + block - 1) // block
    shape = (lines, blocks * block) if encoding.for_matmul else (height, width)
    data = empty(x, shape, torch.bfloat16 if encoding.decoded else torch.uint8)
    if encoding.folded:
        return Operand(data, empty(x, (lines,), torch.float32), encoding)
    if encoding.decoded:
        return Operand(data, None, encoding)
    return Operand(data, empty(x, (lines * blocks,), torch.uint8), encoding)


Copies = tuple[Operand | None, Operand | None, torch.Tensor | None]  # rows, columns, column sums
