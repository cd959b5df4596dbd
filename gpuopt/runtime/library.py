"""Registering an op, and deciding when an eager call may go around the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch

from gpuopt.runtime import compat
from gpuopt.runtime.memory import PLAIN_TYPES

_library = torch.library.Library("gpuopt", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)


def define_op(name: str, version: int, run: Callable[..., Any], fake: Callable[..., Any], schema: str = "") -> Any:
    """Register `run`, whose annotations give the schema unless that is given, as `torch.ops.gpuopt.<name>.v<version>`.

    torch.compile's disk cache knows an op by name alone. Raise `version` whenever the op's outputs or its autograd
    formula change, or a user who upgrades keeps the old ones.
    """
    overload = f"{name}.v{version}"
    _library.define(overload + (schema or torch.library.infer_schema(run, mutates_args=())), tags=_TAGS)
    _library.impl(overload, compat.disable_dynamo(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"gpuopt::{overload}", fake, lib=_library)
    return getattr(getattr(torch.ops.gpuopt, name), f"v{version}")


def define_adapter(schema: str, run: Callable[..., Any]) -> None:
    """Register an earlier release's op, which exported programs hold, as `run`: calls of the present ones."""
    _library.define(schema, tags=_TAGS)
    _library.impl(schema.partition("(")[0], run, "CompositeImplicitAutograd")


def is_plain_eager(*tensors: torch.Tensor | None) -> bool:
    """True if no compiler, tracer, dispatch mode or subclass needs to see an op, and memory holds the values."""
    if torch.compiler.is_compiling() or compat.dispatch_modes() or compat.is_tracing():
        return False
    if compat.function_modes() and compat.pre_dispatch_modes():
        return False
    for tensor in tensors:
        # Autograd makes tensors whose negation, or whose zeros, only the dispatcher spells out.
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.is_neg() or compat.is_zero_tensor(tensor)):
            return False
    return True


def is_training() -> bool:
    """Whether to make the outputs that only a backward reads. A trace never does: it must not depend on the mode."""
    return torch.is_grad_enabled() and not torch.jit.is_tracing()


def is_in_backward() -> bool:
    """Whether autograd is running this code. A forward that it runs is a checkpoint's repeat."""
    return compat.graph_task_id() != -1


def refuse_transforms(name: str) -> None:
    """Raise under torch.func and forward-mode AD, where a custom op's tangent would be zero without a word."""
    if compat.are_transforms_active() or compat.is_in_forward_ad():
        raise NotImplementedError(f"{name} does not support torch.func transforms or forward-mode AD; use backward()")


def refuse_unusual_backward(name: str, grad: torch.Tensor) -> None:
    """Raise in a backward that is batched, or that is being recorded, when its result would pass for a constant."""
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{name} does not support double backward; got create_graph=True")
    if not torch.compiler.is_compiling() and compat.is_batched(grad):
        raise NotImplementedError(f"{name} does not support batched gradients; got is_grads_batched or vectorize")
    refuse_transforms(name)
