"""Keeping a product in its operands' dtype, whatever the caller has switched on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from gpuopt.runtime.autocast import autocast_dtype


def no_autocast(x: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if autocast_dtype(x) is None else torch.autocast(x.device.type, enabled=False)


@contextlib.contextmanager
def full_precision(x: torch.Tensor) -> Iterator[None]:
    """Inside, float32 products on x's device use neither autocast nor TF32 or bfloat16 arithmetic."""
    backends: Any = torch.backends
    with no_autocast(x), contextlib.ExitStack() as undo:
        for matmul in (backends.cuda.matmul, backends.mkldnn.matmul):
            if matmul.fp32_precision not in ("none", "ieee"):
                undo.callback(_restore, matmul, matmul.fp32_precision)
                matmul.fp32_precision = "ieee"
        yield


def _restore(matmul: Any, precision: str) -> None:
    """A setting that came from `torch.backends.fp32_precision` goes on following it."""
    matmul.fp32_precision = "none"
    if matmul.fp32_precision != precision:
        matmul.fp32_precision = precision
