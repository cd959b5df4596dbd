"""The memory-bound ops beside PyTorch eager, torch.compile and Liger-Kernel, in kernel time."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import nn

import gpuopt
from benchmarks.measure import Row, Work, checked_error, kernel_seconds, label, random_matrix, wall_seconds

HAS_LIGER = importlib.util.find_spec("liger_kernel") is not None
Function = Callable[..., torch.Tensor]
EPS = 1e-6


def _liger(name: str, *options: object) -> Function | None:
    if not HAS_LIGER:
        return None
    function = getattr(importlib.import_module("liger_kernel.ops"), f"Liger{name}Function")
    return lambda *inputs: function.apply(*inputs, *options)


def _passes(name: str, function: Function, inputs: list[torch.Tensor], true: list[torch.Tensor]) -> tuple[Work, Work]:
    """The forward and the backward, checked. Each contender has its own tensors, since Liger overwrites them."""
    dy, *leaves = (tensor.clone().requires_grad_(index > 0) for index, tensor in enumerate(inputs))
    y = function(*leaves)
    backward = partial(torch.autograd.grad, y, leaves, dy, retain_graph=True)
    for found, expected in zip((y, *backward()), true, strict=True):
        checked_error(name, found.detach(), expected, 1e-2)
    return partial(function, *leaves), backward


def _compare(
    ours: Function, eager: Function, liger: Function | None, inputs: list[torch.Tensor], traffic: tuple[int, int]
) -> Iterator[Row]:
    """A row for each contender. `traffic` is the bytes for each element that a forward and a backward must move."""
    torch.compiler.reset()
    x, dy = inputs[0], torch.randn_like(inputs[0])
    wide = [tensor.float().requires_grad_() for tensor in inputs]
    y = eager(*wide)
    true = [y.detach(), *torch.autograd.grad(y, wide, dy.float())]
    functions = {
        "gpuopt": ours,
        "eager": eager,
        "torch.compile": torch.compile(eager, dynamic=False),
        **({} if liger is None else {"Liger": liger}),
    }
    works: dict[str, Work] = {"copy": partial(torch.empty_like(x).copy_, x)}
    torch.cuda.synchronize()
    # With donated buffers, a compiled backward could run only once.
    with torch._functorch.config.patch(donated_buffer=False), torch.cuda.stream(torch.cuda.Stream()):
        for name, function in functions.items():
            works[name], works[f"{name} backward"] = _passes(name, function, [dy, *inputs], true)
        seconds = kernel_seconds(works, milliseconds=9)
    for name in functions:
        row: Row = {"shape": label(x.shape), "op": name}
        times = seconds[name], seconds[f"{name} backward"]
        for direction, size, time in zip(("forward", "backward"), traffic, times, strict=True):
            row[f"{direction} GB/s"] = round(size * x.numel() / time / 1e9)
            row[f"{direction} % of copy"] = round(100 * size / time / (4 / seconds["copy"]), 1)
        yield row | {"both, us": round(sum(times) * 1e6)}


def _norms(ours: Function, eager: Function, liger: str, parameters: int) -> Iterator[Row]:
    def with_eps(function: Function) -> Function:
        return lambda x, *vectors: function(x, x.shape[-1:], *vectors, EPS)

    for shape in [(32768, 4096), (131072, 1024), (1048576, 128), (8192, 16384)]:
        inputs = [random_matrix(*shape), *(random_matrix(1, shape[1])[0] for _ in range(parameters))]
        yield from _compare(with_eps(ours), with_eps(eager), _liger(liger, EPS), inputs, (4, 6))


def rms_norm() -> Iterator[Row]:
    """With a weight and its gradient. A forward counts 4 bytes for each element, and a backward 6."""
    return _norms(gpuopt.rms_norm, F.rms_norm, "RMSNorm", 1)


def layer_norm() -> Iterator[Row]:
    """With a weight, a bias and their gradients. A forward counts 4 bytes for each element, and a backward 6."""
    return _norms(gpuopt.layer_norm, F.layer_norm, "LayerNorm", 2)


def gelu() -> Iterator[Row]:
    """The erf form, then the same with a bias and its gradient. A forward counts 4 bytes, and a backward 6."""
    x, bias = random_matrix(32768, 4096), random_matrix(1, 4096)[0]
    yield from _compare(gpuopt.gelu, lambda x: F.gelu(x), None, [x], (4, 6))
    for row in _compare(lambda x, bias: gpuopt.gelu(x, bias=bias), lambda x, b: F.gelu(x + b), None, [x, bias], (4, 6)):
        yield row | {"shape": f"{row['shape']}, bias"}


def swiglu() -> Iterator[Row]:
    """A forward counts 6 bytes for each element, and a backward 10."""
    inputs = [random_matrix(32768, 4096) for _ in range(2)]
    yield from _compare(gpuopt.swiglu, lambda gate, up: F.silu(gate) * up, _liger("SiLUMul"), inputs, (6, 10))


def softmax() -> Iterator[Row]:
    """Along the rows. A forward counts 4 bytes for each element, and a backward 6. Liger stops at 65536 columns."""
    for shape in [(32768, 4096), (8192, 16384), (4096, 128256), (2048, 50257)]:
        liger = _liger("Softmax") if shape[1] <= 65536 else None
        ours = partial(gpuopt.softmax, dim=-1)
        yield from _compare(ours, lambda x: F.softmax(x, -1), liger, [random_matrix(*shape)], (4, 6))


def norm_host() -> Iterator[Row]:
    """An RMSNorm module's forward at 8x256, where the GPU waits for the host."""
    x, modules = random_matrix(8, 256).requires_grad_(), {"nn.RMSNorm": nn.RMSNorm(256), "gpuopt": gpuopt.RMSNorm(256)}
    if HAS_LIGER:
        modules["Liger"] = importlib.import_module("liger_kernel.transformers.rms_norm").LigerRMSNorm(256)
    works = {name: partial(module.to(x), x) for name, module in modules.items()}
    for name, work in works.items():
        checked_error(name, work(), works["nn.RMSNorm"](), 1e-2)
    for training in (True, False):
        with torch.set_grad_enabled(training):
            seconds = wall_seconds(works)
        for name, found in seconds.items():
            figures = {"us": round(found * 1e6, 1), "x nn.RMSNorm's": round(found / seconds["nn.RMSNorm"], 2)}
            yield {"autograd": "on" if training else "off", "module": name, **figures}
