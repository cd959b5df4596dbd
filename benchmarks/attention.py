"""`gpuopt.attention` beside each of PyTorch's fused kernels, in kernel time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import gpuopt
from benchmarks.measure import Row, checked_error, kernel_seconds, label, peak_bytes

Tensor = torch.Tensor
Attention = Callable[..., Tensor]


class Problem(NamedTuple):
    shape: tuple[int, int, int, int]  # batch, heads, tokens, head size
    key_heads: int
    causal: bool = True
    dtype: torch.dtype = torch.bfloat16
    transposed: bool = False  # from batch x tokens x heads, as a model's projections give them

    def tensors(self) -> list[Tensor]:
        """q, k, v and the result's gradient."""
        batch, heads, tokens, width = self.shape
        counts = heads, self.key_heads, self.key_heads, heads
        empty = partial(torch.empty_permuted, device="cuda", dtype=self.dtype)
        order = (0, 2, 1, 3) if self.transposed else (0, 1, 2, 3)
        return [empty((batch, count, tokens, width), order).normal_() for count in counts]

    def bind(self, function: Attention) -> Attention:
        return partial(function, is_causal=self.causal, enable_gqa=self.key_heads != self.shape[1])


PROBLEMS = [
    Problem((4, 32, 4096, 128), 32),
    Problem((4, 32, 4096, 128), 32, causal=False),
    Problem((4, 32, 4096, 128), 8, transposed=True),
    Problem((32, 32, 512, 128), 32),
    Problem((1, 32, 16384, 128), 32),
    Problem((4, 32, 4096, 64), 32),
    Problem((4, 16, 4096, 256), 16),
    Problem((2, 16, 2048, 128), 16, dtype=torch.float32),
]


def _through(backend: SDPBackend) -> Attention:
    def run(*inputs: Tensor, **options: bool) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*inputs, **options)  # type: ignore[arg-type]

    return run


def _step(function: Attention, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, tensors[3])


def _contenders(problem: Problem, tensors: Sequence[Tensor]) -> dict[str, Attention]:
    """Ours, and each of PyTorch's that takes the problem."""
    functions = {"gpuopt": gpuopt.attention}
    q, k, v = (x.detach().requires_grad_() for x in tensors[:3])
    cuda = torch.backends.cuda
    call = cuda.SDPAParams(q, k, v, None, 0.0, problem.causal, problem.key_heads != problem.shape[1])
    for name, backend, takes in (
        ("flash", SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention(call)),
        ("cuDNN", SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention(call)),
        ("efficient", SDPBackend.EFFICIENT_ATTENTION, problem.dtype == torch.float32),
    ):
        if takes:
            functions[name] = _through(backend)
    return {name: problem.bind(function) for name, function in functions.items()}


def _worst_error(name: str, function: Attention, problem: Problem, tensors: Sequence[Tensor]) -> float:
    """Of the result and the gradients against float64, in the last group of heads."""
    counts = [x.shape[1] // problem.key_heads for x in tensors]
    last = [x[-1:, -count:].double() for x, count in zip(tensors, counts, strict=True)]
    true = _step(problem.bind(_through(SDPBackend.MATH)), last)
    pairs = zip(_step(function, tensors), true, strict=True)
    return max(checked_error(name, found[-1:, -exact.shape[1] :], exact, 1e-2) for found, exact in pairs)


def attention() -> Iterator[Row]:
    """At batch x heads x tokens x head size. A step is forward + backward, and its peak includes the results."""
    for problem in PROBLEMS:
        tensors = problem.tensors()
        functions = _contenders(problem, tensors)
        errors = {name: _worst_error(name, function, problem, tensors) for name, function in functions.items()}
        works = {name: partial(_step, function, tensors) for name, function in functions.items()}
        steps = kernel_seconds(works)
        forwards = kernel_seconds({name: partial(function, *tensors[:3]) for name, function in functions.items()}, 30)
        for name, work in works.items():
            yield {
                "shape": label(problem.shape),
                "key heads": problem.key_heads,
                "causal": problem.causal,
                "transposed": problem.transposed,
                "dtype": str(problem.dtype).removeprefix("torch."),
                "kernel": name,
                "forward ms": round(forwards[name] * 1e3, 3),
                "step ms": round(steps[name] * 1e3, 3),
                "peak MiB": round(peak_bytes(work) / 2**20),
                "error": f"{errors[name]:.1e}",
            }


def attention_memory() -> Iterator[Row]:
    """The peak of a causal step at 1 x 8 x tokens x 128, in MiB above its inputs."""
    for tokens in (4096, 16384, 65536, 262144):
        problem = Problem((1, 8, tokens, 128), 8)
        tensors = problem.tensors()
        works = {name: partial(_step, function, tensors) for name, function in _contenders(problem, tensors).items()}
        yield {"tokens": tokens, **{name: round(peak_bytes(work) / 2**20, 1) for name, work in works.items()}}
