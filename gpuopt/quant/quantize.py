"""`quantize` and `quantize_both`: a format's own codes and scales, the same on every device."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gpuopt.quant.cast import cast, reference
from gpuopt.quant.formats import FORMATS, SCALE_ROUNDINGS, get_format
from gpuopt.quant.operand import Encoding, Operand, allocate
from gpuopt.runtime.checks import FLOAT_DTYPES, check_choice, check_float_tensor
from gpuopt.runtime.device import describe
from gpuopt.runtime.library import define_op, is_plain_eager
from gpuopt.runtime.memory import as_matrix


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """What `quantize` returns. It is not a tensor, and no gradient flows through it.

    Attributes:
        format: The format's name.
        dim: The dimension that blocks run along, counted from the front.
    """

    _codes: torch.Tensor
    _scale_bytes: torch.Tensor  # flat, as the ops pass it
    format: str
    dim: int

    @property
    def data(self) -> torch.Tensor:
        """The elements: contiguous, in the source's shape and the element's dtype."""
        return self._codes.view(FORMATS[self.format].element.dtype)

    @property
    def scale(self) -> torch.Tensor:
        """The scales: contiguous float8_e8m0fnu, in the source's shape with `dim` counting blocks."""
        shape = _scale_shape(self._codes.shape, self.format, self.dim)
        return self._scale_bytes.view(shape).view(torch.float8_e8m0fnu)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Each element times its block's scale."""
        if dtype not in (*FLOAT_DTYPES, torch.float64):
            raise TypeError(f"dtype must be bfloat16, float16, float32 or float64; got {dtype}")
        return dequantize_op(self._codes, self._scale_bytes, self.format, self.dim).to(dtype)

    def __repr__(self) -> str:
        shape, device = list(self._codes.shape), self._codes.device
        return f"QuantizedTensor(format={self.format!r}, shape={shape}, dim={self.dim}, device='{device}')"


def _scale_shape(shape: Sequence[int], format: str, dim: int) -> tuple[int, ...]:
    block = FORMATS[format].block
    return (*shape[:dim], (shape[dim] + block - 1) // block, *shape[dim + 1 :])


@functools.cache
def _encoding(format: str, scale_rounding: str) -> Encoding:
    return Encoding(FORMATS[format], round_up=scale_rounding == "up", for_matmul=False)


def _flatten(*copies: Operand | None) -> list[torch.Tensor]:
    return [part for copy in copies if copy is not None for part in (copy.data, copy.scale) if part is not None]


def _run(x: torch.Tensor, format: str, scale_rounding: str, rows: bool, columns: bool) -> list[torch.Tensor]:
    encoding = _encoding(format, scale_rounding)
    return _flatten(*cast(describe(x.device), x, encoding if rows else None, encoding if columns else None)[:2])


def _fake(x: torch.Tensor, format: str, scale_rounding: str, rows: bool, columns: bool) -> list[torch.Tensor]:
    encoding = _encoding(format, scale_rounding)
    row_copy = allocate(x, encoding, columns=False) if rows else None
    return _flatten(row_copy, allocate(x, encoding, columns=True) if columns else None)


def _dequantize(codes: torch.Tensor, scale: torch.Tensor, format: str, dim: int) -> torch.Tensor:
    scale = scale.view(_scale_shape(codes.shape, format, dim))
    values = reference.dequantize(codes.movedim(dim, -1), scale.movedim(dim, -1), _encoding(format, "up"))
    return _fake_dequantize(codes).copy_(values.movedim(-1, dim))


def _fake_dequantize(codes: torch.Tensor, *_: object) -> torch.Tensor:
    return codes.new_empty(codes.shape, dtype=torch.float32)


quantize_op = define_op("quantize", 1, _run, _fake)
# An op because Inductor's CPU code for the same formula leaves a short last block unwritten (torch 2.11).
dequantize_op = define_op("dequantize", 1, _dequantize, _fake_dequantize)


def _quantize_matrix(
    x: torch.Tensor, format: str, scale_rounding: str, rows: bool, columns: bool
) -> list[torch.Tensor]:
    # A transform's tensors look plain, but have no memory for a kernel to read.
    direct = is_plain_eager(x) and not torch._C._are_functorch_transforms_active()
    return (_run if direct else quantize_op)(x.detach(), format, scale_rounding, rows, columns)


def _check(x: torch.Tensor, format: str, scale_rounding: str) -> None:
    check_float_tensor("x", x)
    get_format(format)
    check_choice("scale_rounding", scale_rounding, SCALE_ROUNDINGS)
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension; got a scalar")


def quantize(x: torch.Tensor, format: str, dim: int = -1, *, scale_rounding: str = "up") -> QuantizedTensor:
    """Quantize x in blocks along `dim`. The last block may be short.

    Args:
        x: A bfloat16, float16 or float32 tensor of any shape and strides.
        format: "mxfp8" (E4M3) or "mxfp8-e5m2".
        dim: The dimension that blocks run along.
        scale_rounding: "up" never clips. "floor" is the OCP rule, which clips by up to 12.5%.
    """
    _check(x, format, scale_rounding)
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim must be an integer from {-x.dim()} to {x.dim() - 1}; got {dim!r}")
    dim %= x.dim()
    if dim == x.dim() - 1:
        codes, scale = _quantize_matrix(as_matrix(x), format, scale_rounding, True, False)
        return QuantizedTensor(codes.view(x.shape), scale, format, dim)
    leading = x.movedim(dim, 0)
    matrix = leading.reshape(x.shape[dim], math.prod(leading.shape[1:]))
    codes, scale = _quantize_matrix(matrix, format, scale_rounding, False, True)
    if dim > 0:
        scale = scale.view(_scale_shape(leading.shape, format, 0)).movedim(0, dim).flatten()
    return QuantizedTensor(codes.view(leading.shape).movedim(0, dim).contiguous(), scale, format, dim)


def quantize_both(
    x: torch.Tensor, format: str, *, scale_rounding: str = "up"
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """The row copy and the column copy of x, from one read of it.

    They equal `quantize(x, format)` and `quantize(x.reshape(-1, x.shape[-1]), format, dim=0)`: as in a Linear,
    column blocks run through all the leading dimensions.
    """
    _check(x, format, scale_rounding)
    row_codes, row_scale, column_codes, column_scale = _quantize_matrix(
        as_matrix(x), format, scale_rounding, True, True
    )
    rows = QuantizedTensor(row_codes.view(x.shape), row_scale, format, x.dim() - 1)
    return rows, QuantizedTensor(column_codes, column_scale, format, 0)
