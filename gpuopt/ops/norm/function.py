"""`rms_norm`, `add_rms_norm` and `layer_norm`: checking the arguments and settling the output dtype."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.ops.norm.op import normalize
from gpuopt.ops.norm.reference import Form
from gpuopt.runtime.autocast import autocast_devices, is_autocast
from gpuopt.runtime.autograd import Outputs
from gpuopt.runtime.checks import NUMBERS, check_companion, check_flag, check_float_or_dtensor
from gpuopt.runtime.dtensor import guarded, map_shards
from gpuopt.runtime.library import refuse_transforms

DEFAULT_EPS = torch.finfo(torch.float32).eps  # PyTorch's for 16-bit inputs too, since it computes in float32
_IN_FLOAT32 = {False: autocast_devices("aten::rms_norm"), True: autocast_devices("aten::layer_norm")}  # by `centered`


def rms_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    eps: float | None = None,
    *,
    round_before_weight: bool = False,
    weight_offset: float = 0.0,
) -> torch.Tensor:
    """`F.rms_norm` in one kernel, which saves only the input and one float32 for each row.

    Args:
        round_before_weight: Round the normalized values to the input's dtype and then multiply, as Llama does. The
            result has that product's dtype.
        weight_offset: Multiply by `weight_offset + weight`, added in float32. Gemma uses 1.
    """
    return _checked("input", (input, None, weight, None), normalized_shape, eps, round_before_weight, weight_offset)[0]


def add_rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    eps: float | None = None,
    *,
    round_before_weight: bool = False,
    weight_offset: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`rms_norm(x + residual, ...)` and `x + residual`, in one kernel. The two tensors must have the same shape."""
    check_float_or_dtensor("x", x)
    check_companion("residual", residual, "x", x, x.shape)
    outputs = _checked("x", (x, residual, weight, None), normalized_shape, eps, round_before_weight, weight_offset)
    return outputs[0], outputs[1]


def layer_norm(
    input: torch.Tensor,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> torch.Tensor:
    """`F.layer_norm` in one kernel, which saves only the input and two float32 for each row."""
    if not (isinstance(eps, NUMBERS) and 0 <= eps < math.inf):
        raise ValueError(f"eps must be a finite number that is not negative; got {eps!r}")
    return _checked("input", (input, None, weight, bias), normalized_shape, eps, centered=True)[0]


def normalize_last(x: torch.Tensor, form: Form, residual: torch.Tensor | None = None) -> Outputs:
    """First the norm of x, or of its sum with a residual of its shape; then any such sum."""
    weight, (dtype, eps, offset, round_first, centered), bias = form
    return _checked("x", (x, residual, weight, bias), x.shape[-1:], eps, round_first, offset, centered, dtype)


def check_options(eps: float | None, round_before_weight: bool, weight_offset: float, has_weight: bool) -> None:
    if eps is not None and not (isinstance(eps, NUMBERS) and 0 <= eps < math.inf):
        raise ValueError(f"eps must be None or a finite number that is not negative; got {eps!r}")
    check_flag("round_before_weight", round_before_weight)
    if not (isinstance(weight_offset, NUMBERS) and -math.inf < weight_offset < math.inf):
        raise ValueError(f"weight_offset must be a finite number; got {weight_offset!r}")
    if weight_offset != 0 and not has_weight:
        raise ValueError(f"weight_offset must be 0 where there is no weight; got {weight_offset!r}")


def _checked(
    name: str,
    tensors: tuple[Any, ...],
    normalized_shape: Sequence[int],
    eps: float | None,
    round_first: bool = False,
    offset: float = 0.0,
    centered: bool = False,
    dtype: torch.dtype | None = None,
) -> Outputs:
    """`tensors` are those of the op. The first is the argument called `name`."""
    x, residual, weight, bias = tensors
    is_spread = check_float_or_dtensor(name, x)
    refuse_transforms("layer_norm" if centered else "rms_norm")
    if not isinstance(normalized_shape, (tuple, list)) or len(normalized_shape) == 0:
        raise TypeError(f"normalized_shape must be a tuple or list of one or more sizes; got {normalized_shape!r}")
    shape = tuple(normalized_shape)
    if tuple(x.shape)[-len(shape) :] != shape:
        raise ValueError(f"the shape of {name} must end in normalized_shape, {list(shape)}; got {list(x.shape)}")
    if weight is not None:
        check_companion("weight", weight, name, x, shape)
    if bias is not None:
        check_companion("bias", bias, name, x, shape)
    check_options(eps, round_first, offset, weight is not None)

    source = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    dtype = dtype or result_dtype(x, source, weight, round_first, centered)
    options = len(shape), dtype, DEFAULT_EPS if eps is None else float(eps), float(offset), round_first, centered
    if is_spread:
        y, *total = map_shards(normalize, tensors, options, results=1 if residual is None else 2, whole=len(shape))
        return guarded(y, weight, *(total or [x])), *total
    return normalize(*tensors, *options)


def result_dtype(
    x: torch.Tensor, dtype: torch.dtype, weight: torch.Tensor | None, round_first: bool, centered: bool = False
) -> torch.dtype:
    """The dtype of the result, where the values to normalize have `dtype` and x's device."""
    if round_first:
        return dtype if weight is None else torch.promote_types(dtype, weight.dtype)
    return torch.float32 if _IN_FLOAT32[centered] and is_autocast(x, _IN_FLOAT32[centered]) else dtype
