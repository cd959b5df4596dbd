"""An output head and its loss, beside PyTorch eager and Liger-Kernel."""

import importlib
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F

from benchmarks.measure import Row, checked_error, label, peak_bytes, random_matrix, wall_seconds
from benchmarks.rows import HAS_LIGER, Function
from gpuopt.quant.head.function import linear_cross_entropy

Tensor = torch.Tensor
SHAPES = [(16384, 4096, 32000), (16384, 2048, 128256)]
FP8 = "gpuopt, FP8 backward"


def _eager(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def _contenders() -> dict[str, Function]:
    functions: dict[str, Function] = {"gpuopt": linear_cross_entropy}
    functions |= {FP8: partial(linear_cross_entropy, fp8_backward=True), "eager": _eager}
    if HAS_LIGER:
        module = importlib.import_module("liger_kernel.transformers.fused_linear_cross_entropy")
        for name, dtype in (("Liger", None), ("Liger, float32 sums", torch.float32)):
            liger = module.LigerFusedLinearCrossEntropyLoss(accum_dtype=dtype)
            functions[name] = lambda x, weight, target, liger=liger: liger(weight, x, target)
    return functions


def _step(function: Function, x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    result = function(x, weight, target)
    return result.detach(), *torch.autograd.grad(result, (x, weight))


def loss() -> Iterator[Row]:
    """Forward and backward at tokens x features x classes, in bfloat16. The peak includes the gradients."""
    for tokens, features, classes in SHAPES:
        x, weight = random_matrix(tokens, features), random_matrix(classes, features) * features**-0.5
        inputs = x.requires_grad_(), weight.requires_grad_(), torch.randint(classes, (tokens,), device="cuda")
        works = {name: partial(_step, function, *inputs) for name, function in _contenders().items()}
        expected = works["eager"]()
        for name, work in works.items():
            for found, true in zip(work(), expected, strict=True):
                checked_error(name, found, true, 6e-2 if name == FP8 else 2e-2)
        for name, seconds in wall_seconds(works, seconds=0.1).items():
            figures = {"ms": round(seconds * 1e3, 2), "peak MiB": round(peak_bytes(works[name]) / 2**20)}
            yield {"shape": label((tokens, features, classes)), "op": name, **figures}
