"""A whole transformers Llama in bf16: forward + backward with the loss, and no optimizer."""

import gc
import importlib.util
from collections import Counter
from collections.abc import Iterable, Iterator
from unittest import mock

import torch

from benchmarks.layers import HAS_TORCHAO
from benchmarks.llamas import FUSIONS, VOCABULARY, make_llama, make_step
from benchmarks.measure import Row, Work, captured, checked_error, peak_bytes, wall_seconds
from benchmarks.rows import HAS_LIGER

HAS_TRANSFORMERS = importlib.util.find_spec("transformers") is not None
# Hidden size, MLP size, heads, key-value heads and layers; then the batch.
LARGE, SMALL = ((4096, 14336, 32, 8, 4), (4, 4096)), ((768, 2048, 12, 12, 12), (16, 1024))
PEERS = ["Liger"] * HAS_LIGER + ["torchao tensorwise, compiled", "torchao rowwise, compiled"] * HAS_TORCHAO
# The first that a kernel's name holds a word of.
KINDS = {
    "FP8 matmuls": ("fp8_kernel",),
    "attention (PyTorch's)": ("sdpa", "cudnn", "flash", "fmha"),
    "bf16 matmuls": ("matmul", "nvjet", "gemm", "cutlass"),
    "casts with a norm or SwiGLU": ("fused_rows", "fused_scales", "fused_copies"),
    "other casts": ("cast_kernel", "line_scales", "clear_scales", "fold_strips"),
    "RMSNorm's own kernels": ("rms_norm", "finish_sums"),
    "loss": ("cross_entropy", "rescale"),
    "PyTorch's others: rotary embedding, sums, copies": ("",),
}


def _can_run(sizes: tuple[tuple[int, ...], ...]) -> bool:
    return HAS_TRANSFORMERS and torch.cuda.mem_get_info()[1] > (36 if sizes is LARGE else 20) * 2**30


def _steps(names: Iterable[str], sizes: tuple[tuple[int, ...], ...]) -> tuple[dict[str, Work], dict[str, Row]]:
    """A step of bf16 and of each named model, and each one's peak memory and the error of its gradients."""
    torch.compiler.reset()
    gc.collect()
    start = torch.cuda.memory_allocated()
    base, tokens = make_llama(*sizes[0]), torch.randint(VOCABULARY, sizes[1], device="cuda")
    resident = torch.cuda.memory_allocated() - start
    steps = {name: make_step(name, base, tokens) for name in ("bf16", *names)}
    expected, figures = steps["bf16"](), {}
    for name, step in steps.items():
        # Any FP8 moves the gradients of this untrained model far, so their limit only catches unrelated ones.
        limits = (2e-3, *[1.0] * (len(expected) - 1))
        errors = [checked_error(name, *case) for case in zip(step(), expected, limits, strict=True)]
        peak = peak_bytes(step) + resident
        figures[name] = {"peak GiB": round(peak / 2**30, 2), "worst gradient's error": round(max(errors), 3)}
    return steps, figures


def _compare(names: Iterable[str]) -> Iterator[Row]:
    if not _can_run(LARGE):
        return
    steps, figures = _steps(names, LARGE)
    seconds = wall_seconds(steps, seconds=0.4)
    for name, found in seconds.items():
        ratios = {f"x {base}": round(seconds[base] / found, 3) for base in seconds if base.startswith("bf16")}
        yield {"model": name, "ms": round(found * 1e3, 1), **ratios, **figures[name]}


def llama() -> Iterator[Row]:
    """Four layers of Llama 3 8B's shape, vocabulary 32000, 4 x 4096 tokens."""
    return _compare(["bf16, compiled", *PEERS, "gpuopt", "gpuopt, compiled", "gpuopt, no cuBLAS, compiled"])


def llama_fusions() -> Iterator[Row]:
    """The same model without torch.compile, one fusion at a time."""
    return _compare(FUSIONS)


def small_llama() -> Iterator[Row]:
    """Twelve layers of width 768, 16 x 1024 tokens, launched from Python and as one CUDA graph."""
    if not _can_run(SMALL):
        return
    steps, figures = _steps(["bf16, compiled", "gpuopt", "gpuopt, compiled"], SMALL)
    # While it is captured, transformers cannot see that the mask is plainly causal, and would build one.
    with mock.patch("transformers.models.llama.modeling_llama.create_causal_mask", lambda **_: None):
        graphs = {name: captured(step) for name, step in steps.items()}
    launched, replayed = wall_seconds(steps), wall_seconds(graphs)
    for name in steps:
        times = {"ms": round(launched[name] * 1e3, 1), "ms in a graph": round(replayed[name] * 1e3, 1)}
        yield {"model": name, **times, **figures[name]}


def llama_kernels() -> Iterator[Row]:
    """Kernel time of the converted four-layer Llama's step, in ms."""
    if not _can_run(LARGE):
        return
    names, turns = ["gpuopt", "gpuopt, compiled"], 5
    steps, totals = _steps(names, LARGE)[0], Counter[tuple[str, str]]()
    for name in names:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
            for _ in range(turns):
                steps[name]()
            torch.cuda.synchronize()
        for event in profile.key_averages():
            kind = next(kind for kind, words in KINDS.items() if any(word in event.key for word in words))
            totals[name, kind] += event.device_time_total
    for kind in KINDS:
        yield {"kernels": kind, **{name: round(totals[name, kind] / turns / 1e3, 1) for name in names}}
