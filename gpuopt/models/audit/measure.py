"""Measuring one product of a Linear: its error, what its casts lose, and what folding changes.

Each product is a b^T, for two matrices whose rows are lines along the reduction axis.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from gpuopt.quant.cast import cast, expand, reference, rules
from gpuopt.quant.dispatch import Stages, choose_encodings, choose_path
from gpuopt.quant.formats import FORMATS, MX
from gpuopt.quant.linear.products import compute_product, device_for
from gpuopt.quant.operand import tensor_scale
from gpuopt.quant.recipe import Recipe
from gpuopt.runtime.device import Device

Tensor = torch.Tensor

SEED = 0x5EED  # for stochastic rounding: fixed, so that folded and exact round alike and the step's draws are its own
TILE_ELEMENTS = 2**25  # in each operand and each result that is held at once
_TILE_LINES = 128  # every square block divides it
_SHORTEST_LINE = 8  # fewer results than this can all cancel to nearly nothing by chance
_COPIES = {
    "forward": ("x_rows", "w_rows"),
    "input_grad": ("dy_rows", "w_columns"),
    "weight_grad": ("dy_columns", "x_columns"),
}


@dataclass(frozen=True, kw_only=True)
class ProductAudit:
    """The figures of one product of one layer. Each error is the norm of a difference over the norm of the whole.

    Attributes:
        error: Against the unquantized product, as the recipe runs on the layer's device.
        exact_error: The same without folding.
        flushed: For each of the two operands, the share of its non-zero values that became zero.
        clipped: For each of the two operands, the share of its non-zero values beyond the range of their block.
        folding: Folded against exact. This and the next two are None unless the formats are MX.
        folding_row: The same for the worst row of the result.
        folding_column: The same for the worst column.
    """

    error: float
    exact_error: float
    flushed: tuple[float, float]
    clipped: tuple[float, float]
    folding: float | None
    folding_row: float | None
    folding_column: float | None


class Tally:
    """The sums behind a `ProductAudit`, over every call of a layer."""

    def __init__(self, product: str, recipe: Recipe) -> None:
        self.product, self.recipe = product, recipe
        self.formats: tuple[str, str] = getattr(recipe, product)
        self.is_mx = FORMATS[self.formats[0]].scale is MX
        self.spoiled = False
        self.squares = dict.fromkeys(("true", "error", "exact_error", "exact", "folding"), 0.0)
        self.worst_lines = [0.0, 0.0]
        self.counts = [[0, 0, 0], [0, 0, 0]]  # each operand's non-zero, flushed and clipped values

    def add(self, a: Tensor, b: Tensor) -> None:
        """Measure a b^T, a tile at a time. Tiles hold whole lines, so they are quantized as the whole would be."""
        if self.spoiled:
            return
        lines = max(int(min(TILE_ELEMENTS / a.shape[1], TILE_ELEMENTS**0.5)) // _TILE_LINES, 1) * _TILE_LINES
        if FORMATS[self.formats[0]].has_tensor_scale:  # which a tile would get wrong
            lines = max(len(a), len(b))
        tiles = a.split(lines), b.split(lines)
        if not all(tile.isfinite().all() for side in tiles for tile in side):
            self.spoiled = True
            return
        seed = torch.tensor([SEED], device=a.device)
        device = device_for(a.device, self.recipe)
        encodings = choose_encodings(device, self.recipe)
        for counts, side, name in zip(self.counts, tiles, _COPIES[self.product], strict=True):
            for tile in side:
                losses = _count_losses(device, tile, getattr(encodings, name), name.endswith("columns"), seed)
                counts[:] = [count + loss for count, loss in zip(counts, losses, strict=True)]

        # For each row and each column of the result, the squared norms of folded minus exact, and of exact.
        rows, columns = (side.new_zeros(2, len(side), dtype=torch.float64) for side in (a, b))
        for left, row_sums in zip(tiles[0], rows.split(lines, 1), strict=True):
            for right, column_sums in zip(tiles[1], columns.split(lines, 1), strict=True):
                for which, result in enumerate(self._compare(left, right, seed)):
                    row_sums[which] += _squares(result, 1)
                    column_sums[which] += _squares(result, 0)
        self.squares["folding"] += rows[0].sum().item()
        self.squares["exact"] += rows[1].sum().item()
        for axis, (sums, length) in enumerate(((rows, len(b)), (columns, len(a)))):
            if length >= _SHORTEST_LINE:
                worst = (sums[0] / sums[1]).masked_fill(sums[1] == 0, 0).max().sqrt().item()
                self.worst_lines[axis] = max(self.worst_lines[axis], worst)

    def _compare(self, a: Tensor, b: Tensor, seed: Tensor) -> tuple[Tensor, ...]:
        """Add up a tile's errors. For MX, return folded minus exact, and exact. If exact, it folds as Hopper would."""
        true = a.float() @ b.float().T
        exact = folded = compute_product(self.product, replace(self.recipe, folded=False), a, b, seed)
        path = choose_path(device_for(a.device, self.recipe), self.recipe, self.formats)
        if self.is_mx:
            folding = replace(self.recipe, folded=path.arithmetic == "folded" or "local")
            folded = compute_product(self.product, folding, a, b, seed)
        self.squares["true"] += _squares(true).item()
        self.squares["error"] += _squares((folded if path.folds else exact) - true).item()
        self.squares["exact_error"] += _squares(exact - true).item()
        self.spoiled |= not sum(self.squares.values()) < torch.inf
        return (folded - exact, exact) if self.is_mx else ()

    def result(self) -> ProductAudit | str:
        """The figures, or why there are none."""
        squares = self.squares
        if self.spoiled:
            return "holds a NaN or an infinity"
        if squares["true"] == 0:
            return "is zero"
        folding = (squares["folding"] / squares["exact"]) ** 0.5 if squares["exact"] else 0.0
        first, second = ([count / max(counts[0], 1) for count in counts] for counts in self.counts)
        return ProductAudit(
            error=(squares["error"] / squares["true"]) ** 0.5,
            exact_error=(squares["exact_error"] / squares["true"]) ** 0.5,
            flushed=(first[1], second[1]),
            clipped=(first[2], second[2]),
            folding=folding if self.is_mx else None,
            folding_row=max(self.worst_lines[0], folding) if self.is_mx else None,
            folding_column=max(self.worst_lines[1], folding) if self.is_mx else None,
        )


def _squares(values: Tensor, dim: int | None = None) -> Tensor:
    """In float64, since the squares of small gradients underflow in float32."""
    return torch.linalg.vector_norm(values, dim=dim, dtype=torch.float64).square()


def _count_losses(device: Device, lines: Tensor, stages: Stages, columns: bool, seed: Tensor) -> list[int]:
    """How many of the values that a cast rounds are non-zero, how many of those it flushes, and how many it clips."""
    encoding = stages.stored
    assert encoding is not None and stages.read is not None
    if columns:
        copy = cast(device, lines.T, None, encoding, None, seed)[1]
    else:
        copy = cast(device, lines, encoding, None, None, seed)[0]
    assert copy is not None and copy.scale is not None
    element, values = encoding.format.element, reference.values_of(copy)
    if encoding.header:
        values = values * tensor_scale(copy.scale)
    source = F.pad(lines.float(), (0, values.shape[1] - lines.shape[1]))
    if encoding.hadamard:
        source = rules.rotate(source.unflatten(1, (-1, encoding.format.block)), lines.dtype).flatten(1)
    # The margin is for float32's rounding of a scale that is no power of two.
    beyond = source.abs() > values.abs() * (1 + 2**-20)
    clipped = beyond & (rules.element_values(copy.data, element).abs() == element.max_value)
    if stages.read.folded and not encoding.folded:  # MXFP4 is folded after its cast
        copy = expand(device, copy, stages.read)
        values = copy.data if stages.read.decoded else reference.values_of(copy)
    present, kept = source != 0, values != 0
    return [int(mask.count_nonzero()) for mask in (present, present & ~kept, clipped & kept)]
