"""Checkpointing each block of a model."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from gpuopt.models.convert.fused import CheckpointGraft
from gpuopt.models.convert.patching import Graft, become, on_revert, ungraft
from gpuopt.models.hf import is_pretrained, transformers_name
from gpuopt.nn.hooks import has_own_forward


def _switch(model: Any, verb: str) -> Callable[..., None]:
    """transformers has renamed the pair."""
    return getattr(model, f"activation_checkpointing_{verb}", None) or getattr(model, f"gradient_checkpointing_{verb}")


def _disable(model: Any) -> None:
    _switch(model, "disable")()


def _enable(model: Any) -> None:
    """transformers adds a hook that only the reentrant mode needs, and that cannot be pickled."""
    had_hook = _has_input_hook(model)
    _switch(model, "enable")({"use_reentrant": False})
    if not had_hook and _has_input_hook(model):
        model.disable_input_require_grads()


def _has_input_hook(model: Any) -> bool:
    return bool(vars(model).get("_require_grads_hooks") or vars(model).get("_require_grads_hook"))


def _own_checkpointers(module: nn.Module) -> list[Any]:
    if is_pretrained(module) and module.supports_gradient_checkpointing:
        return [module]
    return [found for child in module.children() for found in _own_checkpointers(child)]


def enable_own_checkpointing(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Have each transformers model checkpoint itself, since it must keep its blocks from writing a cache twice.

    Returns the other blocks, for `checkpoint_block`. If this raises, nothing has changed.
    """
    owners = _own_checkpointers(model)
    covered = {module for owner in owners for module in owner.modules()}
    others = [block for block in blocks if block not in covered and not isinstance(block, CheckpointGraft)]
    for block in others:
        if has_own_forward(block) or transformers_name(block):
            problem = "a replaced forward" if has_own_forward(block) else "no model around it that can checkpoint it"
            raise ValueError(f"checkpoint must be False for this model; got a {type(block).__name__} with {problem}")
    idle = [owner for owner in owners if not any(vars(m).get("gradient_checkpointing") for m in owner.modules())]
    with ExitStack() as undo:
        for owner in idle:
            _enable(owner)
            undo.callback(_disable, owner)
        undo.pop_all()
    for owner in idle:
        on_revert(owner, _disable)
    return others


def checkpoint_block(block: nn.Module) -> None:
    inner = block._mixin if isinstance(block, Graft) else None
    if inner is not None:
        ungraft(block)
    become(block, CheckpointGraft, _gpuopt_inner=inner)
