"""`BitLinear` beside a bf16 `nn.Linear`, and its int8 product beside cuBLAS's. Shapes are tokens x in x out."""

from collections.abc import Iterator
from functools import partial

import torch

import gpuopt
from benchmarks.linear import make_problem, make_step
from benchmarks.measure import Row, checked_error, kernel_seconds, label, wall_seconds
from gpuopt.ops.matmul import multiply
from gpuopt.quant.bitnet import reference
from gpuopt.runtime.device import describe

SHAPES = [(16384, 4096, 4096), (16384, 4096, 14336)]


def _check(results: tuple[torch.Tensor, ...], x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor) -> float:
    """The worst error of Y, dX and dW against PyTorch's products of the rounded operands."""
    x, weight = (torch.mul(*pair).bfloat16() for pair in (reference.quantize_tokens(x), reference.ternarize(weight)))
    expected = (x @ weight.T, dy @ weight, dy.T @ x)
    return max(checked_error("BitLinear", *pair, limit=1e-2) for pair in zip(results, expected, strict=True))


def bit_linear() -> Iterator[Row]:
    """BitLinear without a bias, in wall-clock time with its casts. The error is against the rounded operands'."""
    for shape in SHAPES:
        linear, x, dy = make_problem(shape)
        layer = gpuopt.BitLinear(*shape[1:], bias=False, device="meta")
        layer.weight = linear.weight
        layers = {"bf16": linear, "BitLinear": layer}
        steps = {name: make_step(module, x, dy) for name, module in layers.items()}
        error = _check(steps["BitLinear"](), x, linear.weight, dy)
        forwards = {name: partial(torch.no_grad()(module.forward), x) for name, module in layers.items()}
        for passes, works in (("forward", forwards), ("forward + backward", steps)):
            seconds = wall_seconds(works, 0.08)
            times = {f"{name} ms": round(found * 1e3, 3) for name, found in seconds.items()}
            speed = round(seconds["bf16"] / seconds["BitLinear"], 2)
            yield {"shape": label(shape), "passes": passes, **times, "x bf16": speed, "error": f"{error:.1e}"}


def int8_matmuls() -> Iterator[Row]:
    """TOP/s of the forward product in kernel time. Ours scales and writes bf16; torch._int_mm writes int32."""
    for shape in SHAPES:
        linear, x, y = make_problem(shape)
        (codes, scales), (ternary, gamma) = reference.quantize_tokens(x), reference.ternarize(linear.weight)
        ours = partial(multiply, describe(x.device), codes, ternary.T, y, factors=(scales, gamma))
        theirs = partial(torch._int_mm, codes, ternary.T)
        ours()
        checked_error("the int8 product", y, theirs() * (scales * gamma), 3e-3)
        seconds = kernel_seconds({"gpuopt": ours, "torch._int_mm": theirs}, 45)
        rates = {name: round(2 * x.numel() * shape[2] / found / 1e12) for name, found in seconds.items()}
        yield {"shape": label(shape), **rates}
