"""Each fused op beside the PyTorch code that it stands in for, and the comparison of the two with float64."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, settings

import gpuopt

ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "gelu-tanh": partial(F.gelu, approximate="tanh"), "silu": F.silu}
EPS = 1e-5
FEW_EXAMPLES = settings(
    max_examples=4,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    database=None,
    phases=[Phase.generate],
)


def norm(x, weight=None, function=gpuopt.rms_norm, **options):
    return function(x, x.shape[-1:], weight, EPS, **options)


def layer_norm(x, weight=None, bias=None, function=gpuopt.layer_norm):
    return function(x, x.shape[-1:], weight, bias, EPS)


def add_norm(x, residual, weight=None, **options):
    return gpuopt.add_rms_norm(x, residual, x.shape[-1:], weight, EPS, **options)


def torch_add_norm(x, residual, weight=None):
    total = x + residual
    return norm(total, weight, F.rms_norm), total


def torch_matmul(a, b, bias=None, activation=None):
    y = a @ b if bias is None else a @ b + bias
    return y if activation is None else ACTIVATIONS[activation](y)


class Case(NamedTuple):
    ours: Callable
    theirs: Callable
    kinds: str  # of the inputs: x is [..., width], v is [width], w is [width, 24] and b is [24]

    def inputs(self, device, shape=(35, 48), dtype=torch.bfloat16):
        shapes = {"x": shape, "v": shape[-1:], "w": (shape[-1], 24), "b": (24,)}
        return [
            torch.randn(shapes[kind], device="meta" if device == "meta" else "cpu").to(device, dtype)
            for kind in self.kinds
        ]


CASES = {
    "rms_norm": Case(norm, partial(norm, function=F.rms_norm), "xv"),
    "add_rms_norm": Case(add_norm, torch_add_norm, "xxv"),
    "layer_norm": Case(layer_norm, partial(layer_norm, function=F.layer_norm), "xvv"),
    "gelu": Case(gpuopt.gelu, F.gelu, "x"),
    "gelu-bias": Case(lambda x, bias: gpuopt.gelu(x, bias=bias), lambda x, bias: F.gelu(x + bias), "xv"),
    "swiglu": Case(gpuopt.swiglu, lambda gate, up: F.silu(gate) * up, "xx"),
    "softmax": Case(partial(gpuopt.softmax, dim=-1), partial(F.softmax, dim=-1), "x"),
    "softmax-first": Case(partial(gpuopt.softmax, dim=0), partial(F.softmax, dim=0), "x"),
    "matmul": Case(gpuopt.matmul, torch_matmul, "xwb"),
    "matmul-silu": Case(partial(gpuopt.matmul, activation="silu"), partial(torch_matmul, activation="silu"), "xwb"),
}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def leaves_of(inputs):
    return [tensor.detach().requires_grad_() for tensor in inputs]


def incoming(outputs):
    """A gradient for each output, whose values depend on the shapes alone and are exact in every dtype."""
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(y.shape, generator=generator) * 32).round().div(32).to(y) for y in outputs]


def evaluate(function, inputs, grads=None):
    """The outputs, then the gradient of each input."""
    leaves = leaves_of(inputs)
    outputs = as_tuple(function(*leaves))
    return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, grads or incoming(outputs))]


def _size(values):
    return values.square().mean().sqrt()


def assert_accurate(ours, theirs, inputs):
    """The error against float64 is at most twice PyTorch's: overall, in each row and in each column.

    PyTorch can be nearly exact by luck. So a line is also allowed the noise of float32 arithmetic; one that a few
    values dominate, a step of its dtype; and one of under 32 values, four times the size of PyTorch's errors.
    """
    found, baseline = evaluate(ours, inputs), evaluate(theirs, inputs)
    true, single = (evaluate(theirs, [x.to(dtype) for x in inputs]) for dtype in (torch.float64, torch.float32))
    for index, results in enumerate(zip(found, baseline, single, true, strict=True)):
        assert (results[0].shape, results[0].dtype) == (results[1].shape, results[1].dtype), f"result {index}"
        if results[0].numel() == 0:
            continue
        *errors, exact = (torch.atleast_2d(result.double()).flatten(0, -2) for result in results)
        error, allowed, single_error = (result - exact for result in errors)
        noise = 4 * _size(single_error) + 2**-22 * (exact.abs() + _size(exact))
        for dim in (0, 1, (0, 1)):
            size = exact.norm(dim=dim)
            dominated = size**4 < 8 * exact.pow(4).sum(dim)
            extra = dominated * torch.finfo(results[0].dtype).eps * size
            if dim != (0, 1) or min(exact.shape) < 32:
                extra += (noise + 4 * _size(allowed) * (exact.numel() // size.numel() < 32)).norm(dim=dim)
            ratio = error.norm(dim=dim) / (2 * allowed.norm(dim=dim) + extra + 1e-300)
            assert (ratio <= 1).all(), f"result {index}, over dim {dim}: error is {ratio.max():.3g}x allowed"
    return found
