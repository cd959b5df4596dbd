"""A whole Linear, forward + backward, in wall-clock time with its casts. Shapes are tokens x in x out."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import nn

import gpuopt
from benchmarks.layers import HAS_TORCHAO, make_layer
from benchmarks.measure import (
    Row,
    Work,
    average_seconds,
    captured,
    checked_error,
    label,
    milliseconds_by_kind,
    peak_bytes,
    random_matrix,
    wall_seconds,
)

SHAPES = [(16384, 4096, 14336), (16384, 4096, 4096)]
OURS = ["mxfp8", "mxfp8, compiled", "mxfp8, W's copy saved", "mxfp8-exact", "mxfp8-exact, compiled"]
OTHER_RECIPES = ["fp8-block", "mxfp4", "mxfp4-exact", "nvfp4"]
HOST = ["mxfp8", "mxfp8-exact", *OTHER_RECIPES, "bf16, compiled", "mxfp8, compiled"]
PEERS = [f"torchao {name}, compiled" for name in ("tensorwise", "rowwise", "MXFP8 emulated")] if HAS_TORCHAO else []


def make_problem(shape: tuple[int, int, int], bias: bool = False) -> tuple[nn.Linear, torch.Tensor, torch.Tensor]:
    tokens, in_features, out_features = shape
    linear = nn.Linear(in_features, out_features, bias, device="cuda", dtype=torch.bfloat16)
    return linear, random_matrix(tokens, in_features).requires_grad_(), random_matrix(tokens, out_features)


def make_step(layer: nn.Module, x: torch.Tensor, dy: torch.Tensor) -> Work:
    leaves = (x, *layer.parameters())

    def step() -> tuple[torch.Tensor, ...]:
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    return step


def checked_steps(
    names: Iterable[str], shape: tuple[int, int, int], bias: bool = False
) -> tuple[dict[str, Work], dict[str, float]]:
    """A step of bf16 and of each named layer, and the worst error of its output and gradients against bf16's."""
    torch.compiler.reset()
    linear, x, dy = make_problem(shape, bias)
    steps = {name: make_step(make_layer(name, linear), x, dy) for name in ("bf16", *names)}
    expected = steps["bf16"]()
    errors = {
        name: max(
            checked_error(name, *pair, limit=0.3 if "fp4" in name else 0.1)
            for pair in zip(step(), expected, strict=True)
        )
        for name, step in steps.items()
    }
    return steps, errors


def linear() -> Iterator[Row]:
    """MXFP8, forward + backward without a bias. The error is the worst of Y, dX and dW against bf16's."""
    return _compare(OURS + PEERS)


def recipes() -> Iterator[Row]:
    """The other recipes, in the same way."""
    return _compare(OTHER_RECIPES)


def _compare(names: list[str]) -> Iterator[Row]:
    for shape in SHAPES:
        steps, errors = checked_steps(names, shape)
        seconds = wall_seconds(steps, seconds=0.4)  # long enough for the card to settle at its power limit
        for name, found in seconds.items():
            figures = {"ms": round(found * 1e3, 3), "x bf16": round(seconds["bf16"] / found, 3)}
            yield {"shape": label(shape), "layer": name, **figures, "error": round(errors[name], 3)}


def mlp() -> Iterator[Row]:
    """`MXMLP`, forward + backward, in ms of each kind of kernel. Shapes are tokens x features x hidden features."""
    for shape, recipe in itertools.product([(16384, 2048, 8192)], ("mxfp8", "mxfp8-folded")):
        layer = gpuopt.MXMLP(*shape[1:], device="cuda", dtype=torch.bfloat16, recipe=recipe)
        step = make_step(layer, random_matrix(*shape[:2]).requires_grad_(), random_matrix(*shape[:2]))
        average_seconds(step, 3)
        found = milliseconds_by_kind(step)
        yield {
            "shape": label(shape),
            "recipe": recipe,
            "ms": round(sum(found.values()), 2),
            "casts": round(found["casts"], 2),
        }


def host() -> Iterator[Row]:
    """Forward + backward at 64x128x256 with a bias, where the GPU waits for the host."""
    seconds = wall_seconds(checked_steps(HOST, (64, 128, 256), bias=True)[0])
    for name, found in seconds.items():
        yield {"layer": name, "us": round(found * 1e6), "x nn.Linear's": round(found / seconds["bf16"], 2)}


def break_even() -> Iterator[Row]:
    """Speed of mxfp8 against bf16 for a square layer of each width: eager / both in CUDA graphs."""
    for width in (1024, 2048, 3072, 4096, 8192):
        row: Row = {"width": width}
        for tokens in (1024, 2048, 4096, 8192, 16384):
            steps = checked_steps(["mxfp8"], (tokens, width, width))[0]
            graphs = {name: captured(step) for name, step in steps.items()}
            eager, replayed = (wall_seconds(works, seconds=0.02) for works in (steps, graphs))
            row[f"{tokens} tokens"] = " / ".join(f"{times['bf16'] / times['mxfp8']:.2f}" for times in (eager, replayed))
        yield row


def memory() -> Iterator[Row]:
    """MiB saved for backward, and the peak of one step above its inputs."""
    for shape in SHAPES:
        linear, x, dy = make_problem(shape)
        for name in ("bf16", "mxfp8", "mxfp8, W's copy saved", "mxfp8-exact", "fp8-block", "mxfp4", "nvfp4"):
            layer = make_layer(name, linear)
            step = make_step(layer, x, dy)
            first = step()  # held, since gradients that are freed late would lower the next step's peak
            peak = peak_bytes(step)
            del first
            saved_x = _saved_bytes(layer, x.detach())  # an input with no gradient needs nothing of W
            yield {
                "shape": label(shape),
                "layer": name,
                "X saved": round(saved_x / 2**20, 2),
                "share of bf16's": round(saved_x / x.nbytes, 4),
                "copy of W": round((_saved_bytes(layer, x) - saved_x) / 2**20, 2),
                "peak": round(peak / 2**20),
            }


def _saved_bytes(layer: nn.Module, x: torch.Tensor) -> int:
    """Bytes that a forward keeps for backward, apart from the layer's own parameters."""
    sizes = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()}
    return sum(size for address, size in sizes.items() if address not in parameters)
