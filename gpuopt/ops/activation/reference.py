"""Activations in plain PyTorch, in float32. `forward` and `backward` take their launchers' arguments."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from gpuopt.runtime.device import Device

Tensor = torch.Tensor
_aten = torch.ops.aten

# Each one's value from x, and the gradient of x from dy and x.
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "relu": (F.relu, partial(_aten.threshold_backward, threshold=0)),
    "gelu": (F.gelu, _aten.gelu_backward),
    "gelu-tanh": (partial(F.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")),
    "silu": (F.silu, _aten.silu_backward),
}


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return (x.float() if bias is None else x.float() + bias).contiguous()


def forward(device: Device, kind: str, x: Tensor, up: Tensor | None, bias: Tensor | None, y: Tensor) -> None:
    values = ACTIVATIONS[kind][0](_biased(x, bias))
    y.copy_(values if up is None else values * up)


def backward(
    device: Device,
    kind: str | None,
    dy: Tensor,
    x: Tensor | None,
    up: Tensor | None,
    bias: Tensor | None,
    dx: Tensor | None,
    dup: Tensor | None,
    dbias: Tensor | None,
) -> None:
    grad = dy.float().contiguous()
    if kind is not None and x is not None and dx is not None:
        activate, activate_backward = ACTIVATIONS[kind]
        x = _biased(x, bias)
        if up is not None and dup is not None:
            dup.copy_(grad * activate(x))
            grad = grad * up
        grad = activate_backward(grad, x)
        dx.copy_(grad)
    if dbias is not None:
        dbias.copy_(grad.sum_to_size(dbias.shape))
