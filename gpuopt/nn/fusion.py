"""Running a module's children as one fused node, unless that would bypass something."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.nn.deferred.value import resolve
from gpuopt.nn.linear import Projecting
from gpuopt.nn.norm import FusableNorm
from gpuopt.nn.observers import runs_as_stock
from gpuopt.quant.linear.function import try_fused
from gpuopt.runtime.checks import is_local_float


def is_fusable(module: Any, kind: type[Projecting] | type[FusableNorm]) -> bool:
    """Whether the module is of this kind, with gpuopt's own forward and nothing that watches it."""
    return isinstance(module, kind) and runs_as_stock(module)


def fuse(
    x: torch.Tensor, norm: Any, layers: Sequence[Any], activation: str | None = None
) -> tuple[torch.Tensor, Sequence[torch.Tensor] | None]:
    """Apply `norm` and the layers to x, in one node as far as they allow.

    Without an activation each layer reads the normalized x and gives an output. With one, the layers are an MLP: gate,
    any up, and down. Returns x and the outputs; or the layers' input and None, if the caller must call them itself.
    """
    x = resolve(x)
    projections: list[Any] = [layer._projection() if is_fusable(layer, Projecting) else None for layer in layers]
    whole = all([projection is not None for projection in projections])
    if norm is not None:
        options = norm._fused_form(x) if whole and is_local_float(x) and is_fusable(norm, FusableNorm) else None
        outputs = None if options is None else try_fused(x, projections, activation, options)
        if outputs is not None:
            return x, outputs
        x = norm(x)
    return x, try_fused(x, projections, activation) if whole else None
