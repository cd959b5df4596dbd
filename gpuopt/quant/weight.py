"""A weight that is quantized already, and the copy of it that a product reads."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from gpuopt.quant.cast import backend as casts
from gpuopt.quant.cast import cast
from gpuopt.quant.cast.request import Step
from gpuopt.quant.dispatch import choose_encodings
from gpuopt.quant.formats import FLOAT, FORMATS
from gpuopt.quant.frozen import op as frozen
from gpuopt.quant.frozen.fold import fold
from gpuopt.quant.frozen.layout import PACKINGS, Packed
from gpuopt.quant.operand import Encoding, LowRank, Operand, allocate_lines, allocate_scales, name_copy
from gpuopt.quant.recipe import Recipe
from gpuopt.runtime.checks import check_companion, check_float_tensor
from gpuopt.runtime.device import Device
from gpuopt.runtime.memory import empty
from gpuopt.runtime.plan import Tensors
from gpuopt.runtime.recording import compute

Tensor = torch.Tensor
FROZEN_PARTS = ("codes", "scales", "factor")  # all that a format with block scales has


class QuantizedWeight(NamedTuple):
    """The `parts` of a weight [out_features, in_features], by name.

    In a frozen `format` they are the `FROZEN_PARTS` that it has. With none they are a recipe's own row copy and column
    copy, as `quantize_weight` makes them.
    """

    parts: Tensors
    shape: tuple[int, int]
    format: str | None = None

    def half(self, side: int) -> "QuantizedWeight | None":
        """Of its rows, if its parts can be cut there."""
        rows = self.shape[0] // 2
        if self.format is None or rows % PACKINGS[self.format].lines:
            return None
        parts = {name: part if name == "factor" else part.chunk(2)[side] for name, part in self.parts.items()}
        return QuantizedWeight(parts, (rows, self.shape[1]), self.format)


def quantize_weight(device: Device, weight: Tensor, recipe: Recipe) -> QuantizedWeight:
    encodings = choose_encodings(device, recipe)
    copies = cast(device, weight.detach(), encodings.w_rows.stored, encodings.w_columns.stored)
    parts = name_copy("rows", copies.rows) | name_copy("columns", copies.columns)
    return QuantizedWeight(parts, (weight.shape[0], weight.shape[1]))


def check_frozen(x: Tensor, parts: Sequence[Tensor | None], bias: Tensor | None, shape: tuple[int, int]) -> None:
    """Require an input that fits a frozen weight and its bias."""
    check_float_tensor("x", x)
    if x.dim() == 0 or x.shape[-1] != shape[1]:
        raise ValueError(f"x must have shape [..., {shape[1]}] to match the weight; got {list(x.shape)}")
    if bias is not None:
        check_companion("bias", bias, "x", x, shape[:1])
    for part in parts:
        if part is not None and part.device != x.device:
            raise ValueError(f"x must be on the device of the frozen weight, {part.device}; got {x.device}")


def _packed(weight: QuantizedWeight) -> Packed:
    return Packed(**{name: part.contiguous() for name, part in weight.parts.items()})


def folds_to(encoding: Encoding | None) -> bool:
    return encoding is not None and encoding.folded and encoding.format is FORMATS["mxfp8"]


def folded(device: Device, weight: QuantizedWeight, encoding: Encoding, columns: bool) -> tuple[list[Step], Operand]:
    """Steps that make a frozen weight's row copy or column copy in an encoding that it `folds_to`, and that copy."""
    assert weight.format is not None
    packed, (lines, length) = _packed(weight), weight.shape[:: -1 if columns else 1]
    copy = allocate_lines(packed.codes, lines, length, encoding)
    return [partial(fold, device, PACKINGS[weight.format], packed, copy, columns)], copy


def holds(weight: QuantizedWeight, encoding: Encoding) -> bool:
    """Whether a frozen weight's own codes and scales can be its row copy in this encoding, square or not."""
    if encoding.folded or encoding.format.scale is FLOAT:
        return False
    stored = FORMATS[weight.format or ""]
    return stored.element is encoding.format.element and stored.scale is encoding.format.scale


def as_stored(device: Device, weight: QuantizedWeight, encoding: Encoding) -> tuple[list[Step], Operand]:
    """Steps that make the row copy of a frozen weight that `holds` it, and that copy. Only the scales move."""
    packed, (lines, length) = _packed(weight), weight.shape
    codes = packed.codes.narrow(1, 0, encoding.line_bytes(length)).contiguous()
    copy = Operand(codes, allocate_scales(codes, lines, length, encoding), encoding)
    return [partial(casts(device).place_scales, device, packed.scales, packed.factor, copy)], copy


def folds_in_registers(device: Device, weight: QuantizedWeight, rows: Operand, encoding: Encoding | None) -> bool:
    """Whether `multiply_stored` takes these rows of X, and is faster than making a copy of W in this encoding."""
    assert weight.format is not None
    if not (device.has_kernels and rows.encoding.format is FORMATS["mxfp8"] and folds_to(encoding)):
        return False
    from gpuopt.quant.frozen.hopper.config import takes_codes  # which needs Triton

    return takes_codes(device, PACKINGS[weight.format], rows.data.shape[0], *weight.shape)


def multiply_stored(
    device: Device,
    rows: Operand,
    weight: QuantizedWeight,
    out: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    term: LowRank | None,
) -> None:
    """Write a `Product` of a frozen weight with no copy of that."""
    from gpuopt.quant.frozen.hopper.launcher import multiply_codes

    assert weight.format is not None
    multiply_codes(device, rows, PACKINGS[weight.format], _packed(weight), out, bias, residual, term)


def decoded(device: Device, weight: QuantizedWeight) -> tuple[list[Step], Tensor]:
    """Steps that write out a frozen weight, in a dtype that holds it exactly, and that matrix."""
    assert weight.format is not None
    packing, packed = PACKINGS[weight.format], _packed(weight)
    factor = packed.factor_value
    values = empty(
        packed.codes, packing.padded_shape(packed.codes), torch.bfloat16 if factor is None else torch.float32
    )
    steps: list[Step] = [partial(frozen.backend(device).unpack, device, packing, packed, values)]
    steps += [] if factor is None else [partial(compute, Tensor.mul_, values, factor)]
    return steps, values.narrow(1, 0, weight.shape[1])
