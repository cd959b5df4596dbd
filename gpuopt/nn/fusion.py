"""Running a module's children as one fused node, unless that would bypass something."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuopt.nn.hooks import is_unobserved
from gpuopt.nn.linear import MXLinear, Quantized
from gpuopt.nn.norm import FusableNorm, RMSNorm
from gpuopt.quant.fused.function import try_fused
from gpuopt.runtime.checks import is_local_float


class Patched(torch.nn.Module):
    """A module of another library's class, `_original`, to which `convert` has given a forward of gpuopt's."""

    _original: type[torch.nn.Module]


def is_fusable(module: Any, kind: type) -> bool:
    """Whether the module is of this kind, with gpuopt's own forward and nothing that watches it."""
    if not isinstance(module, kind):
        return False
    forward = type(module).forward  # type: ignore[attr-defined]
    ours = isinstance(module, Patched) or forward is MXLinear.forward or forward is RMSNorm.forward
    return ours and is_unobserved(module)  # type: ignore[arg-type]


def fuse(
    x: torch.Tensor, norm: Any, layers: Sequence[Any], activation: str | None = None
) -> tuple[torch.Tensor, Sequence[torch.Tensor] | None]:
    """Apply `norm` and the layers to x, in one node as far as they allow.

    Without an activation each layer reads the normalized x and gives an output. With one, the layers are an MLP: gate,
    any up, and down. Returns x and the outputs; or the layers' input and None, if the caller must call them itself.
    """
    members = [layer._member() for layer in layers if is_fusable(layer, Quantized)]
    whole = len(members) == len(layers)
    if norm is not None:
        options = norm._fused_form(x) if whole and is_local_float(x) and is_fusable(norm, FusableNorm) else None
        outputs = None if options is None else try_fused(x, members, activation, options)
        if outputs is not None:
            return x, outputs
        x = norm(x)
    return x, try_fused(x, members, activation) if whole else None
