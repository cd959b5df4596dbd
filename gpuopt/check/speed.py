"""Timing a Linear's forward + backward in each recipe and on each path, against bf16."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

import gpuopt
from gpuopt.check.rounds import interleaved
from gpuopt.quant.dispatch import describe_paths
from gpuopt.quant.linear.products import device_for
from gpuopt.quant.recipe import RECIPES, Recipe

Tensor = torch.Tensor
_GPU_SIZES, _CPU_SIZES = (16384, 4096, 4096), (128, 128, 128)  # tokens, in-features, out-features
_ROUNDS, _ROUND_SECONDS = 3, 0.2  # long enough for a card to reach its power limit, as it does in training


def recipes(path: str | None) -> list[tuple[str, Recipe]]:
    """Each name on that path, or else on each but the reference."""
    paths = [path] if path else ("triton", "scaled_mm", "bf16")
    return [(name, replace(recipe, path=each)) for name, recipe in RECIPES.items() for each in paths]


def _inputs(device: torch.device) -> list[Tensor]:
    M, K, N = _GPU_SIZES if device.type == "cuda" else _CPU_SIZES
    return [
        torch.randn(shape, dtype=torch.bfloat16, device=device).requires_grad_() for shape in ((M, K), (N, K), (M, N))
    ]


def _seconds(linear: Callable[..., Tensor], inputs: Sequence[Tensor], calls: int) -> float:
    """Wall-clock time of one call."""
    start = time.perf_counter()
    for _ in range(calls):
        grads = torch.autograd.grad(linear(*inputs[:2]), inputs[:2], inputs[2])
    grads[0][0, 0].item()  # waits for the device
    return (time.perf_counter() - start) / calls


def warm_up(device: torch.device, named: tuple[str, Recipe]) -> str:
    """Compile its kernels. Returns the path that it gets."""
    recipe = named[1]
    _seconds(partial(gpuopt.mx_linear, recipe=recipe), _inputs(device), 1)
    return describe_paths(device_for(device, recipe), recipe)


def print_times(device: torch.device, named: Sequence[tuple[str, Recipe]], paths: Sequence[str]) -> None:
    """Where several choices of path come to the same, the row is that of the first."""
    rows, inputs = dict[tuple[str, str], Recipe](), _inputs(device)
    for (name, recipe), path in zip(named, paths, strict=True):
        rows.setdefault((name, path), recipe)
    linears: dict[Recipe | None, Callable[..., Tensor]] = {None: F.linear}
    linears |= {
        r: partial(gpuopt.mx_linear, recipe=r) for (_, path), r in rows.items() if not path.startswith("FAILED")
    }

    def measure(linear: Callable[..., Tensor]) -> float:
        _seconds(linear, inputs, 1)
        calls = int(_ROUND_SECONDS / _seconds(linear, inputs, 3)) if device.type == "cuda" else 0
        return _seconds(linear, inputs, max(calls, 3))

    seconds = interleaved(linears, measure, _ROUNDS)

    print("\nA Linear's forward + backward, {} tokens, {} to {}:\n".format(*inputs[0].shape, len(inputs[1])))
    print(f"{'recipe':14}{'path':11}{'ms':>8}{'x bf16':>8}\n{'bf16':25}{seconds[None] * 1e3:8.2f}{1:8.2f}  nn.Linear")
    for (name, path), recipe in rows.items():
        speed = f"{seconds[recipe] * 1e3:8.2f}{seconds[None] / seconds[recipe]:8.2f}" if recipe in seconds else ""
        print(f"{name:14}{recipe.path:11}{speed:16}  {path}")
