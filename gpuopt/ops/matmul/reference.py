"""The matmul in plain PyTorch, in float32. It takes its launcher's arguments, and writes the same outputs."""

import torch

from gpuopt.ops.activation.reference import ACTIVATIONS
from gpuopt.runtime.device import Device


def multiply(
    device: Device,
    a: torch.Tensor,
    b: torch.Tensor,
    out: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    linear: torch.Tensor | None,
    factors: tuple[torch.Tensor | None, torch.Tensor | None],
) -> None:
    total = out.new_empty((*a.shape[:-1], b.shape[-1]), dtype=torch.float32)
    torch.matmul(a.detach().float(), b.detach().float(), out=total)  # autocast leaves a call with `out` in float32
    if factors[1] is not None:
        total *= factors[1] if factors[0] is None else factors[0] * factors[1]
    if bias is not None:
        total += bias
    out.copy_(total.view(out.shape))
    if linear is not None:
        linear.copy_(out)
    if activation is not None:
        out.copy_(ACTIVATIONS[activation][0](out.float()))
