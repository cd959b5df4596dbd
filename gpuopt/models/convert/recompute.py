"""Checkpointing each block of a model."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpuopt.models import hf
from gpuopt.models.convert.patching import Patch, on_revert, patch, unpatch
from gpuopt.nn.observers import has_own_forward


class CheckpointPatch(Patch):
    _wraps, _dataflow = True, None
    _gpuopt_inner: type[Patch] | None = None  # a patch that the block would have had otherwise

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = (self._gpuopt_inner or self._original).forward
        if not (self.training and torch.is_grad_enabled()):
            return forward(self, *args, **kwargs)
        return checkpoint(_call, forward, self, tuple(kwargs), *args, *kwargs.values(), use_reentrant=False)


def _call(forward: Callable[..., Any], module: nn.Module, keywords: tuple[str, ...], *values: Any) -> Any:
    """`checkpoint` finds the devices whose random state to keep among positional arguments alone."""
    positional = len(values) - len(keywords)
    return forward(module, *values[:positional], **dict(zip(keywords, values[positional:], strict=True)))


def enable_own_checkpointing(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """Have each transformers model checkpoint itself, since it must keep its blocks from writing a cache twice.

    Returns the other blocks, for `checkpoint_block`. If this raises, nothing has changed.
    """
    owners = hf.pretrained_models(model, checkpointing=True)
    covered = {module for owner in owners for module in owner.modules()}
    others = [block for block in blocks if block not in covered and not isinstance(block, CheckpointPatch)]
    for block in others:
        if has_own_forward(block) or hf.transformers_name(block):
            problem = "a replaced forward" if has_own_forward(block) else "no model around it that can checkpoint it"
            raise ValueError(f"checkpoint must be False for this model; got a {type(block).__name__} with {problem}")
    idle = [owner for owner in owners if not any(vars(m).get("gradient_checkpointing") for m in owner.modules())]
    with ExitStack() as undo:
        for owner in idle:
            hf.enable_checkpointing(owner)
            undo.callback(hf.disable_checkpointing, owner)
        undo.pop_all()
    for owner in idle:
        on_revert(owner, hf.disable_checkpointing)
    return others


def checkpoint_block(block: nn.Module) -> None:
    inner = block._mixin if isinstance(block, Patch) else None
    if inner is not None:
        unpatch(block)
    patch(block, CheckpointPatch, _gpuopt_inner=inner)
