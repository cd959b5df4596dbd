"""`frozen_linear`: checking the input and settling its dtype."""

import torch

from gpuopt.quant.bitnet.function import round_tokens
from gpuopt.quant.frozen.op import linear
from gpuopt.runtime.autocast import autocast_dtype
from gpuopt.runtime.checks import check_companion, check_float_tensor
from gpuopt.runtime.library import refuse_transforms

Tensor = torch.Tensor


def frozen_linear(
    x: Tensor, parts: list[Tensor | None], bias: Tensor | None, format: str, shape: tuple[int, int], rounds_tokens: bool
) -> Tensor:
    """`F.linear` with the weight of this `shape` that a `Packed`'s fields stand for, in x's or autocast's dtype."""
    refuse_transforms("a frozen Linear")
    check_float_tensor("x", x)
    if x.dim() == 0 or x.shape[-1] != shape[1]:
        raise ValueError(f"x must have shape [..., {shape[1]}] to match the weight; got {list(x.shape)}")
    if bias is not None:
        check_companion("bias", bias, "x", x, shape[:1])
    for part in parts:
        if part is not None and part.device != x.device:
            raise ValueError(f"x must be on the device of the frozen weight, {part.device}; got {x.device}")
    if rounds_tokens:
        x = round_tokens(x)
    dtype = autocast_dtype(x)
    return linear(x if dtype is None else x.to(dtype), bias, *parts, format, shape[0])[0]
