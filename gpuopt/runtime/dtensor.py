"""Running an op on the local shards of DTensors.

An op numbers its axes, as an einsum does, and says which axis each dimension of each tensor is. Each dimension of the
mesh then splits one axis, or none, and every placement follows from that:

    the tensor          an operand   its gradient   a result
    has the axis        Shard        Shard          Shard
    lacks the axis      Replicate    Partial        Partial
    no axis is split    Replicate    Replicate      Replicate

DTensor is imported only once a caller has passed one, since some builds of PyTorch lack it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

Axes = tuple[int, ...]  # the axis of each dimension of a tensor
Split = list[int | None]  # the axis that each dimension of the mesh splits


def choose_split(operands: Sequence[tuple[Any, Axes]], whole: Axes = ()) -> Split:
    """The split that keeps the first sharded operand where it is. The axes in `whole` are never split."""
    mesh = operands[0][0].device_mesh
    if mesh.get_coordinate() is None:
        raise ValueError("the DTensors must be on a mesh that includes this process; got one that does not")
    split: Split = [None] * mesh.ndim
    for tensor, axes in operands:
        for index, placement in enumerate(tensor.placements):
            if split[index] is None and placement.is_shard() and axes[placement.dim] not in whole:
                split[index] = axes[placement.dim]
    return split


def _placements(axes: Axes, split: Split, summed: bool) -> tuple[Any, ...]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    return tuple(
        Shard(axes.index(axis)) if axis in axes else Partial() if summed and axis is not None else Replicate()
        for axis in split
    )


def place(tensor: Any, axes: Axes, split: Split) -> Any:
    """The DTensor, gathered, sliced or summed to fit the split."""
    wanted = _placements(axes, split, summed=False)
    # Redistributing to the same placements is not free: its backward would sum a partial gradient at once.
    return tensor if tensor.placements == wanted else tensor.redistribute(placements=wanted)


def to_local(tensor: Any, axes: Axes, split: Split) -> torch.Tensor:
    """This process's part of an operand."""
    return place(tensor, axes, split).to_local(grad_placements=_placements(axes, split, summed=True))


def from_local(local: torch.Tensor, mesh: Any, shape: Sequence[int], axes: Axes, split: Split) -> torch.Tensor:
    """The DTensor of which this process has computed a part. Uneven shards do not tell its `shape`."""
    from torch.distributed.tensor import DTensor

    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    placements = _placements(axes, split, summed=True)
    return DTensor.from_local(local.contiguous(), mesh, placements, shape=torch.Size(shape), stride=stride)


def map_shards(
    op: Callable[..., Sequence[torch.Tensor]],
    tensors: Sequence[Any],
    options: Sequence[Any],
    *,
    results: int = 1,
    whole: int = 0,
) -> list[torch.Tensor]:
    """The first results of `op(*tensors, *options)`, each of the first tensor's shape.

    The other tensors are None or line up with its last dimensions, of which the op needs `whole` unsplit.
    """
    x = tensors[0]
    axes = tuple(range(x.dim()))

    def last(count: int) -> Axes:
        return axes[len(axes) - count :]

    split = choose_split([(tensor, last(tensor.dim())) for tensor in tensors if tensor is not None], last(whole))
    parts = [None if tensor is None else to_local(tensor, last(tensor.dim()), split) for tensor in tensors]
    return [from_local(local, x.device_mesh, x.shape, axes, split) for local in op(*parts, *options)[:results]]


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, saved: Sequence[torch.Tensor]) -> torch.Tensor:
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(result)  # or it would become a view, which could not be changed in place
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        _ = ctx.saved_tensors  # reading them checks their versions
        return grad, None


def guarded(result: torch.Tensor, *saved: torch.Tensor | None) -> torch.Tensor:
    """`result`, whose backward now raises if a DTensor of which the op saved the local part has been changed.

    An in-place op on a DTensor does not raise the version of its local tensor, so autograd would not notice.
    """
    return _Guard.apply(result, saved) if result.requires_grad and not torch.compiler.is_compiling() else result
