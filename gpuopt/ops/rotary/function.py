"""`rotary`: checking the arguments, and giving the op four dimensions."""

import torch

from gpuopt.ops.norm.function import DEFAULT_EPS, check_options, result_dtype
from gpuopt.ops.norm.reference import Norm
from gpuopt.ops.rotary.op import rotate
from gpuopt.runtime.checks import check_companion, check_float_tensor
from gpuopt.runtime.library import refuse_transforms

Tensor = torch.Tensor
WIDEST_HEAD = 8192


def rotary(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float | None = None,
    round_before_weight: bool = False,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`x * cos + cat((-x[..., half:], x[..., :half]), -1) * sin` for q and for k, in one kernel each.

    Args:
        cos: Broadcasts to the shapes of q and k, and has their last dimension, which is even. It gets no gradient.
        sin: Likewise.
        q_weight: Apply `rms_norm` with this weight to each head of q first. The last three options are that norm's.
        k_weight: Likewise for k.
    """
    refuse_transforms("rotary")
    check_options(eps, round_before_weight, weight_offset, q_weight is not None or k_weight is not None)
    pairs = {"q": (q, q_weight), "k": (k, k_weight)}
    for name, (x, weight) in pairs.items():
        check_float_tensor(name, x)
        check_companion("cos", cos, name, x)
        check_companion("sin", sin, name, x)
        if (misfit := find_misfit(name, x, cos, sin)) is not None:
            raise ValueError(misfit)
        if weight is not None:
            check_companion(f"{name}_weight", weight, name, x, x.shape[-1:])
    options = DEFAULT_EPS if eps is None else float(eps), float(weight_offset), round_before_weight
    q, k = (
        rotated(x, cos, sin, w, Norm(x.dtype if w is None else result_dtype(x, x.dtype, w, options[2]), *options))
        for x, w in pairs.values()
    )
    return q, k


def find_misfit(name: str, x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    """Why the op does not take tensors of these shapes, if it does not."""
    shape = x.shape
    if not shape or shape[-1] % 2 or shape[-1] > WIDEST_HEAD:
        return f"the last dimension of {name} must be even, and at most {WIDEST_HEAD}; got shape {list(shape)}"
    for argument, table in (("cos", cos), ("sin", sin)):
        sizes = table.shape
        fits = 0 < len(sizes) <= len(shape) and sizes[-1] == shape[-1]
        if not (fits and all([sizes[dim] == 1 or sizes[dim] == shape[dim] for dim in range(-len(sizes), -1)])):
            return (
                f"{argument} must broadcast to the shape of {name}, {list(shape)}, and have its last dimension; "
                f"got {list(sizes)}"
            )
        if table.requires_grad and torch.is_grad_enabled():
            return f"{argument} must not require a gradient; got one that does"
    return None


def rotated(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
    """Heads that were transposed with their tokens keep that layout, as they do in PyTorch's own ops."""
    tensors, shape = [x, cos, sin], x.shape
    if len(shape) > 4:
        tensors = [tensor.expand(shape).flatten(0, -4) for tensor in tensors]
    x, cos, sin = [tensor if tensor.dim() == 4 else tensor[(None,) * (4 - tensor.dim())] for tensor in tensors]
    y = rotate(x, cos, sin, weight, x.stride(1) < x.stride(2), *norm[:4])[0]
    return y if len(shape) == 4 else y.reshape(shape)
