"""`matmul`: checking the arguments, and bringing them to the shapes and the dtype that the op takes."""

import math

import torch

from gpuopt.ops.activation.reference import ACTIVATIONS
from gpuopt.ops.matmul.op import product
from gpuopt.runtime.autocast import in_one_dtype
from gpuopt.runtime.checks import broadcasts, check_choice, check_companion, check_float_tensor
from gpuopt.runtime.library import is_training, refuse_transforms


def matmul(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None, *, activation: str | None = None
) -> torch.Tensor:
    """`torch.matmul`, with a bias and an activation fused into it. Transposed operands are read where they are.

    Args:
        bias: One value for each column of b, added in float32.
        activation: None, "relu", "gelu", "gelu-tanh" or "silu".
    """
    return checked_matmul(a, b, bias, activation, ("a", "b"))


def check_activation(activation: str | None) -> None:
    if activation is not None:
        check_choice("activation", activation, ACTIVATIONS)


def checked_matmul(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, activation: str | None, names: tuple[str, str]
) -> torch.Tensor:
    """`matmul`, for a caller that has its own `names` for the operands."""
    refuse_transforms("matmul")
    check_float_tensor(names[0], a)
    check_companion(names[1], b, names[0], a)
    check_activation(activation)
    batch = _batch_shape(a, b, names)
    if bias is not None:
        if b.dim() == 1:
            raise ValueError(f"bias must be None where {names[1]} is a vector; got shape {list(bias.shape)}")
        check_companion("bias", bias, names[0], a, b.shape[-1:])
    a, b, bias = in_one_dtype(a, b, bias, (*names, "bias"))

    left, right = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    if right.dim() > 2:
        # A lone matrix is not expanded, so that its gradient is one product and not one for each of the batch.
        if math.prod(right.shape[:-2]) == 1:
            left, right = left.expand(*batch, -1, -1), right.reshape(right.shape[-2:])
        elif math.prod(left.shape[:-2]) == 1:
            left, right = left.reshape(left.shape[-2:]), right.expand(*batch, -1, -1)
        else:
            left, right = left.expand(*batch, -1, -1), right.expand(*batch, -1, -1)
    training = is_training() and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad))
    out = product(left, right, bias, activation, training and activation is not None)[0]
    out = out.squeeze(-2) if a.dim() == 1 else out
    return out.squeeze(-1) if b.dim() == 1 else out


def _batch_shape(a: torch.Tensor, b: torch.Tensor, names: tuple[str, str]) -> tuple[int, ...]:
    """The broadcast leading dimensions. Raises unless the operands can be multiplied."""
    if a.dim() == 0 or b.dim() == 0:
        problem = "each have a dimension"
    elif a.shape[-1] != b.shape[max(b.dim() - 2, 0)]:
        problem = "agree in the dimension that is summed over"
    elif b.dim() <= 2:
        return a.shape[:-2]
    elif broadcasts(a.shape[:-2], b.shape[:-2]):
        return torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    else:
        problem = "have leading dimensions that broadcast"
    raise ValueError(f"{names[0]} and {names[1]} must {problem}; got shapes {list(a.shape)} and {list(b.shape)}")
