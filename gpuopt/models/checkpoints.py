"""Checkpointing each block of a model."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from gpuopt.models.changes import become, on_revert
from gpuopt.models.parents import CheckpointGraft
from gpuopt.nn.graft import Graft, graft, ungraft


def _switch(model: Any, verb: str) -> Callable[..., None]:
    """transformers has renamed the pair."""
    return getattr(model, f"activation_checkpointing_{verb}", None) or getattr(model, f"gradient_checkpointing_{verb}")


def _disable(had_input_hook: bool, model: Any) -> None:
    _switch(model, "disable")()
    if not had_input_hook and _has_input_hook(model):
        model.disable_input_require_grads()


def _has_input_hook(model: Any) -> bool:
    return bool(vars(model).get("_require_grads_hooks") or vars(model).get("_require_grads_hook"))


def _own_checkpointers(module: nn.Module) -> list[Any]:
    if getattr(type(module), "supports_gradient_checkpointing", False):
        return [module]
    return [found for child in module.children() for found in _own_checkpointers(child)]


def _regraft(mixin: type[Graft], block: nn.Module) -> None:
    graft(block, mixin)


def checkpoint_blocks(model: nn.Module, blocks: list[nn.Module]) -> None:
    """A transformers model does it itself, since it must also keep its blocks from writing a cache twice."""
    covered: set[nn.Module] = set()
    for owner in _own_checkpointers(model):
        covered.update(owner.modules())
        if not any(vars(module).get("gradient_checkpointing") for module in owner.modules()):
            on_revert(owner, partial(_disable, _has_input_hook(owner)))
            _switch(owner, "enable")({"use_reentrant": False})
    for block in blocks:
        if block in covered or isinstance(block, CheckpointGraft):
            continue
        inner = block._mixin if isinstance(block, Graft) else None
        if inner is not None:
            ungraft(block)
            on_revert(block, partial(_regraft, inner))
        become(block, CheckpointGraft, _inner=inner)
