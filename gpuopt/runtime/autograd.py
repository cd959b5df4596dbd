"""Registering a differentiable op and its backward from their parts.

Both are given as `run`, whose annotations make the schema, and `allocate`, which takes the same arguments and returns
the unwritten outputs. `run` calls it, and it is the op's fake. An output that was not asked for is None, or a
placeholder where the call went through the dispatcher. Tensor arguments come first.
"""

import inspect
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch

from gpuopt.runtime.compat import bare_apply, saved_tensors_hooks
from gpuopt.runtime.library import define_op, is_plain_eager, refuse_unusual_backward

Outputs = Sequence[Any]
Function = Callable[..., Outputs]


def placeholders(like: torch.Tensor, tensors: Outputs) -> list[torch.Tensor]:
    """The tensors, with an empty one in place of each None, which an op cannot return."""
    return [like.new_empty(0, dtype=torch.uint8) if tensor is None else tensor for tensor in tensors]


def apply_pausing(apply: Callable[..., Any], call: tuple[Any, ...], *tensors: torch.Tensor) -> Any:
    """Apply a Function that takes `call` with a plan's `later` added, and then the tensors.

    A checkpoint stops its repeat once the last tensor has been saved. So under saved-tensor hooks the last product
    waits until the node has saved, and a block that ends in this node does not repeat that product.
    """
    later: list[Callable[[], object]] | None = None if saved_tensors_hooks() is None else []
    outputs = apply((*call, later), *tensors)
    for finish in later or ():
        with torch.no_grad():
            finish()
    return outputs


def _register(name: str, version: int, run: Function, allocate: Function) -> tuple[Any, int]:
    """The op, and how many tensors it takes."""
    signature = inspect.signature(run).replace(return_annotation=list[torch.Tensor])

    def with_placeholders(function: Function) -> Function:
        def call(*inputs: Any) -> Outputs:
            return placeholders(inputs[0], function(*inputs))

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    op = define_op(name, version, with_placeholders(run), with_placeholders(allocate))
    return op, sum("Tensor" in str(parameter.annotation) for parameter in signature.parameters.values())


def define_backward(name: str, version: int, run: Function, allocate: Function) -> Function:
    """Register the op `<name>_backward`. Returns a function that calls it, or `run` itself where that is safe."""
    op, tensors = _register(f"{name}_backward", version, run, allocate)

    def call(*inputs: Any) -> Outputs:
        return run(*inputs) if is_plain_eager(*inputs[:tensors]) else op(*inputs)

    return call


def define_forward(
    name: str,
    version: int,
    run: Function,
    allocate: Function,
    save: Callable[[Any, Sequence[Any], Outputs], None],
    gradients: Function,
    results: int = 1,
) -> Function:
    """Register the op `name` with its autograd. Returns a function that calls it, or the same code directly.

    Args:
        save: Takes the context, the inputs and the outputs.
        gradients: Takes the context and the gradient of each result, not all None. Returns those of the tensors.
        results: How many outputs are the caller's. The others are made for `save`.
    """
    op, tensors = _register(name, version, run, allocate)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Outputs) -> None:
        ctx.mark_non_differentiable(*output[results:])
        ctx.set_materialize_grads(False)
        save(ctx, inputs, output)

    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        for grad in given:
            refuse_unusual_backward(name, grad)
        found = gradients(ctx, *grads) if given else ()
        return tuple(grad if needed else None for grad, needed in zip_longest(found, ctx.needs_input_grad))

    def forward(ctx: Any, *inputs: Any) -> Outputs:
        outputs = run(*inputs)
        ctx.set_materialize_grads(False)
        save(ctx, inputs, outputs)
        return outputs[:results]

    torch.library.register_autograd(op, lambda ctx, grads: backward(ctx, *grads[:results]), setup_context=setup_context)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    apply = bare_apply(type(name.title().replace("_", ""), (torch.autograd.Function,), methods))

    def call(*inputs: Any) -> Outputs:
        if not is_plain_eager(*inputs[:tensors]):
            return op(*inputs)
        return apply(*inputs) if torch.is_grad_enabled() else run(*inputs)

    return call
