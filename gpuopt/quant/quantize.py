"""`quantize` and `quantize_both`: a format's own codes and scales, the same on every device."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gpuopt.quant.cast import cast, draw_seed, reference, rules
from gpuopt.quant.formats import FORMATS, get_format
from gpuopt.quant.operand import Encoding, Operand, allocate, scale_grid, tensor_scale
from gpuopt.runtime.checks import check_choice, check_dequantized_dtype, check_flag, check_float_tensor
from gpuopt.runtime.compat import are_transforms_active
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
    _scale_bytes: torch.Tensor  # any header, then the scales, flat, as the ops pass it
    format: str
    dim: int
    _spare: int = 0  # 1 if the last byte along `dim` holds only one FP4 code

    @property
    def data(self) -> torch.Tensor:
        """The elements: contiguous, in the source's shape and the element's dtype. FP4 is uint8 with `dim` halved."""
        return self._codes.view(FORMATS[self.format].element.dtype)

    @property
    def scale(self) -> torch.Tensor:
        """The scales: contiguous, in the format's scale dtype and the source's shape with `dim` counting blocks."""
        scales = _block_scales(self._scale_bytes, self._shape, self.format, self.dim)
        return scales.view(FORMATS[self.format].scale.dtype)

    @property
    def tensor_scale(self) -> torch.Tensor | None:
        """NVFP4's float32 scalar, which multiplies every value. None in other formats."""
        # A copy, since torch.save refuses two dtypes in one storage.
        return tensor_scale(self._scale_bytes)[0].clone() if FORMATS[self.format].has_tensor_scale else None

    @property
    def _shape(self) -> tuple[int, ...]:
        return _source_shape(self._codes, self.format, self.dim, self._spare)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Each element times its block's scale, and then any tensor scale."""
        check_dequantized_dtype(dtype)
        return dequantize_op(self._codes, self._scale_bytes, self.format, self.dim, self._spare).to(dtype)

    def __repr__(self) -> str:
        shape, device = list(self._shape), self._codes.device
        return f"QuantizedTensor(format={self.format!r}, shape={shape}, dim={self.dim}, device='{device}')"


def _resized(shape: Sequence[int], dim: int, length: int) -> tuple[int, ...]:
    return (*shape[:dim], length, *shape[dim + 1 :])


def _source_shape(codes: torch.Tensor, format: str, dim: int, spare: int) -> tuple[int, ...]:
    return _resized(codes.shape, dim, codes.shape[dim] * FORMATS[format].element.per_byte - spare)


def _block_scales(scale: torch.Tensor, shape: Sequence[int], format: str, dim: int) -> torch.Tensor:
    """The flat scales of a source of `shape`, in their own shape."""
    encoding = Encoding(FORMATS[format], for_matmul=False)
    grids = [scale_grid(size, shape[dim], encoding) for size in shape]
    return scale[encoding.header :].view(_resized([across for across, _ in grids], dim, grids[dim][1]))


@functools.cache
def _encoding(format: str, scale_rounding: str, stochastic: bool) -> Encoding:
    return Encoding(FORMATS[format], scale_rounding, for_matmul=False, stochastic=stochastic)


def _flatten(*copies: Operand | None) -> list[torch.Tensor]:
    return [part for copy in copies if copy is not None for part in (copy.data, copy.scale) if part is not None]


def _run(
    x: torch.Tensor, format: str, scale_rounding: str, rows: bool, columns: bool, seed: torch.Tensor | None = None
) -> list[torch.Tensor]:
    encoding = _encoding(format, scale_rounding, seed is not None)
    copies = cast(describe(x.device), x, encoding if rows else None, encoding if columns else None, None, seed)
    return _flatten(*copies[:2])


def _fake(
    x: torch.Tensor, format: str, scale_rounding: str, rows: bool, columns: bool, *_: object
) -> list[torch.Tensor]:
    encoding = _encoding(format, scale_rounding, False)
    row_copy = allocate(x, encoding, columns=False) if rows else None
    return _flatten(row_copy, allocate(x, encoding, columns=True) if columns else None)


def _dequantize(codes: torch.Tensor, scale: torch.Tensor, format: str, dim: int, spare: int = 0) -> torch.Tensor:
    result, encoding = _fake_dequantize(codes, scale, format, dim, spare), _encoding(format, "up", False)
    factors = rules.scale_factor(_block_scales(scale, result.shape, format, dim), encoding.format).movedim(dim, -1)
    if encoding.scale_step > 1:
        factors = factors.repeat_interleave(encoding.scale_step, 0)[: codes.shape[1 - dim]]
    values = reference.dequantize(codes.movedim(dim, -1), factors, encoding.format)[..., : result.shape[dim]]
    return result.copy_((values * tensor_scale(scale) if encoding.header else values).movedim(-1, dim))


def _fake_dequantize(codes: torch.Tensor, scale: torch.Tensor, format: str, dim: int, spare: int = 0) -> torch.Tensor:
    return codes.new_empty(_source_shape(codes, format, dim, spare), dtype=torch.float32)


quantize_op = define_op("quantize", 1, _run, _fake)
# An op because Inductor's CPU code for the same formula leaves a short last block unwritten (torch 2.11).
dequantize_op = define_op("dequantize", 1, _dequantize, _fake_dequantize)


def _quantize_matrix(
    x: torch.Tensor, format: str, scale_rounding: str | None, stochastic: bool, rows: bool, columns: bool
) -> list[torch.Tensor]:
    # A transform's tensors look plain, but have no memory for a kernel to read.
    direct = is_plain_eager(x) and not are_transforms_active()
    rounding, seed = scale_rounding or FORMATS[format].scale.roundings[0], draw_seed(x.device) if stochastic else None
    return (_run if direct else quantize_op)(x.detach(), format, rounding, rows, columns, seed)


def _assemble(codes: torch.Tensor, scale: torch.Tensor, format: str, shape: Sequence[int], dim: int) -> QuantizedTensor:
    """A tensor of `shape`, from the row copy of a matrix if `dim` is the last, or else from the column copy."""
    if dim == len(shape) - 1:
        codes = codes.view(_resized(shape, dim, codes.shape[1]))
    elif dim == 0:
        codes = codes.view(_resized(shape, 0, codes.shape[0]))
    else:
        leading = (shape[dim], *shape[:dim], *shape[dim + 1 :])
        codes = codes.view(_resized(leading, 0, codes.shape[0])).movedim(0, dim).contiguous()
        moved = _block_scales(scale, leading, format, 0).movedim(0, dim).flatten()
        scale = torch.cat((scale[: len(scale) - len(moved)], moved))
    return QuantizedTensor(codes, scale, format, dim, shape[dim] % 2 if FORMATS[format].is_fp4 else 0)


def _check(x: torch.Tensor, name: str, scale_rounding: str | None, stochastic_rounding: bool) -> str:
    """Returns the format's own name."""
    check_float_tensor("x", x)
    format = get_format(name)
    name = format.name
    if scale_rounding is not None:
        check_choice(f"scale_rounding for {name}", scale_rounding, format.scale.roundings)
    check_flag("stochastic_rounding", stochastic_rounding)
    if stochastic_rounding and not format.is_fp4:
        raise ValueError(f"stochastic_rounding must be False for {name}, which is not FP4; got True")
    if format.is_fp4 and torch.jit.is_tracing():  # a trace would hold only for lengths as odd or even as this one
        raise NotImplementedError(f"torch.jit.trace cannot record quantizing to {name}; use torch.export")
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension; got a scalar")
    if format.lines > 1 and x.dim() != 2:
        raise ValueError(f"x must be a matrix for {name}, whose blocks are square; got shape {list(x.shape)}")
    return name


def quantize(
    x: torch.Tensor,
    format: str,
    dim: int = -1,
    *,
    scale_rounding: str | None = None,
    stochastic_rounding: bool = False,
) -> QuantizedTensor:
    """Quantize x in blocks along `dim`. The last block may be short.

    Args:
        x: A bfloat16, float16 or float32 tensor of any shape and strides; a matrix, for square blocks.
        format: "mxfp8", "mxfp8-e5m2", "mxfp4", "mxfp4-32x32", "nvfp4", "nvfp4-16x16", "fp8-1x128" or "fp8-128x128",
            which is also called "fp8-block".
        dim: The dimension that blocks run along, and that FP4 is packed along.
        scale_rounding: "up", the default for MX and block FP8, gives a power of two that never clips. MX also takes
            "floor", the OCP rule, and block FP8 "none", a free float32. NVFP4's scales round to "nearest".
        stochastic_rounding: Round FP4 elements at random and without bias, following `torch.manual_seed`.
    """
    format = _check(x, format, scale_rounding, stochastic_rounding)
    if not isinstance(dim, int) or not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim must be an integer from {-x.dim()} to {x.dim() - 1}; got {dim!r}")
    dim %= x.dim()
    rows, leading = dim == x.dim() - 1, x.movedim(dim, 0)
    matrix = as_matrix(x) if rows else leading.reshape(x.shape[dim], math.prod(leading.shape[1:]))
    codes, scale = _quantize_matrix(matrix, format, scale_rounding, stochastic_rounding, rows, not rows)
    return _assemble(codes, scale, format, x.shape, dim)


def quantize_both(
    x: torch.Tensor, format: str, *, scale_rounding: str | None = None, stochastic_rounding: bool = False
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """The row copy and the column copy of x, from one read of it. NVFP4 reads it once more, for its tensor scale.

    They equal `quantize(x, format)` and `quantize(x.reshape(-1, x.shape[-1]), format, dim=0)`: as in a Linear,
    column blocks run through all the leading dimensions.
    """
    format = _check(x, format, scale_rounding, stochastic_rounding)
    matrix = as_matrix(x)
    parts = _quantize_matrix(matrix, format, scale_rounding, stochastic_rounding, True, True)
    rows = _assemble(parts[0], parts[1], format, x.shape, x.dim() - 1)
    return rows, _assemble(parts[2], parts[3], format, matrix.shape, 0)
