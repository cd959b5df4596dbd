"""Timing and checking, shared by every benchmark."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gpuopt.check.rounds import interleaved

Work = Callable[[], Any]
Row = dict[str, Any]
# A kernel is of the first kind that its name holds a word of.
KINDS = {
    "FP8 matmuls": ("hopper_fp8", "finish_tail", "nvjet_qq", "nvjet_sm90_qq", "e4m3", "e5m2"),
    "casts": ("cast_kernel", "scan_kernel", "expand_kernel", "fold_scales", "fold_kernel", "tops_kernel"),
    "adapters": ("thin_kernel", "add_parts", "draw_mask"),
    "attention": ("sdpa", "cudnn", "flash", "fmha"),
    "other matmuls": ("matmul", "nvjet", "gemm", "cutlass"),
    "norms, loss": ("norm_kernel", "norm_backward_kernel", "finish_sums", "cross_entropy", "rescale"),
    "optimizer": ("multi_tensor", "Adam"),
    "others": ("",),
}


def captured(work: Work) -> Work:
    """The same work as one CUDA graph, which takes the host out of its time.

    The backward of an earlier forward runs on that forward's stream, so both need a current stream of their own.
    """
    work()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    with torch.cuda.graph(graph, stream=None if stream == torch.cuda.default_stream() else stream):
        work()
    return graph.replay


def kernel_seconds(works: Mapping[str, Work], milliseconds: int = 60) -> dict[str, float]:
    """Device time of one call, with the L2 cache cleared before each."""
    from triton.testing import do_bench

    graphs = {name: captured(work) for name, work in works.items()}
    return interleaved(graphs, lambda work: do_bench(work, milliseconds // 3, milliseconds, return_mode="median") / 1e3)


def average_seconds(work: Work, calls: int) -> float:
    """Wall-clock time of one of these calls, made back to back."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def wall_seconds(works: Mapping[str, Work], seconds: float = 0.2) -> dict[str, float]:
    """Wall-clock time of one call among many made back to back, for about `seconds` a round."""
    for work in works.values():
        average_seconds(work, 3)
    return interleaved(works, lambda work: average_seconds(work, max(3, int(seconds / average_seconds(work, 3)))))


def seconds_by_kernel(work: Work) -> dict[str, float]:
    """Device time of one call. Take wall-clock times first, since a profiler slows what follows it."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        work()
        torch.cuda.synchronize()
    return {event.key: event.device_time_total / 1e6 for event in profile.key_averages()}


def milliseconds_by_kind(work: Work) -> dict[str, float]:
    totals = dict.fromkeys(KINDS, 0.0)
    for kernel, seconds in seconds_by_kernel(work).items():
        totals[next(kind for kind, words in KINDS.items() if any(word in kernel for word in words))] += seconds * 1e3
    return totals


def peak_bytes(work: Work) -> int:
    """The most memory that one call holds above what was held before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def checked_error(name: str, actual: torch.Tensor, expected: torch.Tensor, limit: float) -> float:
    """The relative error. Raises beyond `limit`, since the speed of a wrong result means nothing."""
    error = ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
    if not error <= limit:
        raise RuntimeError(f"{name} is wrong: relative error {error:.2e}, limit {limit:.0e}")
    return error


def random_matrix(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16)


def label(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def markdown(cells: list[list[str]]) -> str:
    """A table with aligned columns. The first line of cells is its heading."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [cells[0], ["-" * width for width in widths], *cells[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
