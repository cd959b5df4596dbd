"""Groups of a matrix's rows, such as each expert's tokens or each expert's part of a stack of weights.

In a quantized copy each group starts a local block of its own, and has one at least. So no scale spans two groups, and
no tile of a product does. Matrices that are not quantized have no such padding. Nor have the codes of a swizzled row
copy, since `scaled_grouped_mm` writes a row for each; its scales pad each group to whole tiles.
"""

from typing import NamedTuple

import torch

from gpuopt.quant.formats import LOCAL_BLOCK
from gpuopt.quant.operand import Encoding, Operand, allocate_lines
from gpuopt.runtime.memory import empty, round_up

Tensor = torch.Tensor
TILE_ROWS = 128  # of every grouped product


class Groups(NamedTuple):
    """Either a `size` that is known to the host, or int32 tables on the device.

    Attributes:
        height: Rows in a copy, padding included. With tables, it is enough for any sizes.
        size: Rows in each of a group's equal `parts`, which are padded one by one and share their columns' scales.
        blocks: For each block: its group, what to add to a copy's row to get the matrix's, the end of the group in the
            matrix, the group's first row in a copy, and the rows in the tiles of the groups before it. The group of a
            block that is left over is -1.
        tiles: How many tiles of TILE_ROWS hold some row. Then for each, its block's first three and its first row.
        starts: Each group's first row in a copy, and then the end of the last.
        sources: For each row of the matrix, the row of another that it is gathered from.
    """

    number: int
    height: int
    size: int = 0
    parts: int = 1
    blocks: Tensor | None = None
    tiles: Tensor | None = None
    starts: Tensor | None = None
    sources: Tensor | None = None

    def room(self, like: Tensor, width: int, encoding: Encoding, *, columns: bool) -> Operand:
        """For a sliced copy, or for swizzled columns. Folded columns have a scale in each group."""
        if not columns:
            return allocate_lines(like, self.height, width, encoding)
        copy = allocate_lines(like, width, self.height, encoding)
        return copy._replace(scale=empty(like, (self.number * width,), torch.float32)) if encoding.folded else copy


def equal_groups(number: int, rows: int, parts: int = 1) -> Groups:
    return Groups(number, number * parts * round_up(rows // parts, LOCAL_BLOCK), rows // parts, parts)


class Grouping(NamedTuple):
    """What makes a `Product` of sliced copies a grouped one. Any bias has a row for each group.

    Each group of a's lines meets its own part of b, unless the groups lie `along_k`. Each then has a matrix of `out`.
    """

    groups: Groups
    along_k: bool = False
    line_step: int = 0  # from one group's part of b's codes to the next, counting the lines of every slice
    scale_step: int = 0  # and of its scales
