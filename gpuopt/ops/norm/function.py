"""`rms_norm` and `add_rms_norm`: checking the arguments and settling the output dtype."""

import math
from collections.abc import Sequence

import torch

from gpuopt.ops.norm.op import normalize
from gpuopt.runtime.autocast import autocast_devices, is_autocast
from gpuopt.runtime.autograd import Outputs
from gpuopt.runtime.checks import NUMBERS, check_companion, check_flag, check_float_or_dtensor
from gpuopt.runtime.dtensor import guarded, map_shards
from gpuopt.runtime.library import refuse_transforms

DEFAULT_EPS = torch.finfo(torch.float32).eps  # PyTorch's for 16-bit inputs too, since it computes in float32
_IN_FLOAT32 = autocast_devices("aten::rms_norm")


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
    spread = check_float_or_dtensor("input", input)
    return _checked("input", input, None, normalized_shape, weight, eps, round_before_weight, weight_offset, spread)[0]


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
    spread = check_float_or_dtensor("x", x)
    check_companion("residual", residual, "x", x, x.shape)
    outputs = _checked("x", x, residual, normalized_shape, weight, eps, round_before_weight, weight_offset, spread)
    return outputs[0], outputs[1]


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
    x: torch.Tensor,
    residual: torch.Tensor | None,
    normalized_shape: Sequence[int],
    weight: torch.Tensor | None,
    eps: float | None,
    round_first: bool,
    offset: float,
    spread: bool,
) -> Outputs:
    """`spread` says that the tensors are DTensors."""
    refuse_transforms("rms_norm")
    if not isinstance(normalized_shape, (tuple, list)) or len(normalized_shape) == 0:
        raise TypeError(f"normalized_shape must be a tuple or list of one or more sizes; got {normalized_shape!r}")
    shape = tuple(normalized_shape)
    if tuple(x.shape)[-len(shape) :] != shape:
        raise ValueError(f"the shape of {name} must end in normalized_shape, {list(shape)}; got {list(x.shape)}")
    if weight is not None:
        check_companion("weight", weight, name, x, shape)
    check_options(eps, round_first, offset, weight is not None)

    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    dtype, eps = result_dtype(x, dtype, weight, round_first), DEFAULT_EPS if eps is None else float(eps)
    if spread:
        options, results = (len(shape), dtype, eps, float(offset), round_first), 1 if residual is None else 2
        y, *total = map_shards(normalize, (x, residual, weight), options, results=results, whole=len(shape))
        return guarded(y, weight, *(total or [x])), *total
    return normalize(x, residual, weight, len(shape), dtype, eps, float(offset), round_first)


def result_dtype(x: torch.Tensor, dtype: torch.dtype, weight: torch.Tensor | None, round_first: bool) -> torch.dtype:
    """The dtype of the result, where the values to normalize have `dtype` and x's device."""
    if round_first:
        return dtype if weight is None else torch.promote_types(dtype, weight.dtype)
    return torch.float32 if _IN_FLOAT32 and is_autocast(x, _IN_FLOAT32) else dtype
