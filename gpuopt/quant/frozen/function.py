"""`frozen_linear`: checking the input and settling its dtype."""

import torch

from gpuopt.quant.bitnet.function import round_tokens
from gpuopt.quant.frozen.op import linear
from gpuopt.quant.weight import check_frozen
from gpuopt.runtime.autocast import autocast_dtype
from gpuopt.runtime.library import refuse_transforms

Tensor = torch.Tensor


def frozen_linear(
    x: Tensor, parts: list[Tensor | None], bias: Tensor | None, format: str, shape: tuple[int, int], rounds_tokens: bool
) -> Tensor:
    """`F.linear` with the weight of this `shape` that a `Packed`'s fields stand for, in x's or autocast's dtype."""
    refuse_transforms("a frozen Linear")
    check_frozen(x, parts, bias, shape)
    if rounds_tokens:
        x = round_tokens(x)
    dtype = autocast_dtype(x)
    return linear(x if dtype is None else x.to(dtype), bias, *parts, format, shape[0])[0]
