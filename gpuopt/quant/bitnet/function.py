"""`bit_linear` and `round_tokens`: checking the arguments and settling the output dtype."""

import torch

from gpuopt.quant.bitnet.op import linear, rounding
from gpuopt.quant.linear.function import check_linear
from gpuopt.runtime.checks import check_float_tensor, is_dtensor
from gpuopt.runtime.library import refuse_transforms


def bit_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`F.linear` of x rounded to 8 bits and the weight to three values. Gradients pass straight through both."""
    refuse_transforms("BitLinear")
    for argument, value in (("x", x), ("weight", weight)):
        if is_dtensor(value):
            raise TypeError(
                f"{argument} must be a local tensor; got a DTensor. BitLinear's scales span whole tokens and the whole "
                "weight, so it runs under FSDP and DDP but not under tensor parallelism"
            )
    check_float_tensor("x", x)
    return linear(x, weight, bias, check_linear(x, weight, bias))[0]


def round_tokens(x: torch.Tensor) -> torch.Tensor:
    """The values that `bit_linear` multiplies in place of x, in x's dtype. The gradient passes straight through."""
    refuse_transforms("round_tokens")
    check_float_tensor("x", x)
    if x.dim() == 0:
        raise ValueError("x must have shape [..., features]; got []")
    return rounding(x)[0]
