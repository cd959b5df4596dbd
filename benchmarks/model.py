"""Whole training steps, in wall-clock time. Each model has a process of its own, which its profile then slows."""

import gc
import importlib.util
import multiprocessing
import random
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch._inductor.config
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.contenders import BASES, FUSIONS, make_pass
from benchmarks.jobs import ANOTHER_FAMILY, FOUR_LAYERS, JOBS, LORA_WITH_DROPOUT, SMALL, Job
from benchmarks.layers import HAS_TORCHAO
from benchmarks.measure import (
    Row,
    Work,
    average_seconds,
    captured,
    checked_error,
    milliseconds_by_kind,
    seconds_by_kernel,
    wall_seconds,
)
from benchmarks.rows import HAS_LIGER
from gpuopt.check.rounds import interleaved

HAS_TRANSFORMERS, HAS_PEFT = (importlib.util.find_spec(name) is not None for name in ("transformers", "peft"))
BASELINE, OURS = "bf16, compiled", ["gpuopt", "gpuopt, compiled"]
CONTENDERS = ["Liger"] * HAS_LIGER + ["torchao tensorwise, compiled"] * HAS_TORCHAO + OURS


def _weights(model: torch.nn.Module) -> set[torch.Tensor]:
    return {*model.parameters(), *model.buffers()}


class _Training:
    """A job's model, and steps of each contender on its Parameters. The learning rate is zero, so those stay."""

    def __init__(self, job: Job) -> None:
        torch.manual_seed(0)
        self.job, self.model, self.tokens = job, job.build(), job.tokens()
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 0.0, fused=True)
        self.expected: dict[str | None, list[torch.Tensor]] = {}  # for each format of the weights
        self.weights = _weights(self.model)  # of every contender so far

    def _results(self, run: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
        loss, last = run(self.tokens), self.model.model.layers[-1].parameters()
        found = [loss.cpu(), torch.cat([p.grad.flatten()[: 2**20] for p in last if p.grad is not None]).cpu()]
        self.optimizer.zero_grad()
        return found

    def checked(self, name: str) -> tuple[Callable[..., None], Row]:
        """A step, its peak memory, and the error of its last layer's gradients against the first contender's.

        The peak leaves out weights that only other contenders hold. A frozen base's errors are against itself
        with no `convert`.
        """
        if (format := BASES.get(name.removesuffix(", compiled"))) and format not in self.expected:
            self.expected[format] = self._results(make_pass(format, self.job, self.model)[1])
        model, run = make_pass(name, self.job, self.model)
        self.weights |= (own := _weights(model))

        def step(tokens: torch.Tensor = self.tokens) -> None:
            run(tokens)
            if self.job.optimizer:
                self.optimizer.step()
            self.optimizer.zero_grad()

        found = self._results(run)
        expected = self.expected.setdefault(format, found)
        # Any FP8 moves the gradients of an untrained model far, so their limit only catches unrelated ones.
        limits = (5e-3 if format == "nvfp4" else 2e-3, 1.0)  # folding rounds those weights again
        errors = [checked_error(name, *case) for case in zip(found, expected, limits, strict=True)]
        step()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        step()
        peak = torch.cuda.max_memory_allocated() - sum(weight.nbytes for weight in self.weights - own)
        return step, {"peak GiB": round(peak / 2**30, 2), "error": round(errors[1], 2)}


def _profile(work: Work, seconds: float) -> Row:
    totals = milliseconds_by_kind(work)
    ratio = round(seconds * 1e3 / sum(totals.values()), 3)
    return {"wall / kernels": ratio, **{kind: round(found, 1) for kind, found in totals.items()}}


def compare(job: Job, names: Sequence[str]) -> list[Row]:
    training, steps, figures = _Training(job), {}, {}
    for name in (BASELINE, *names):
        try:
            steps[name], figures[name] = training.checked(name)
        except torch.OutOfMemoryError:
            print(f"{name} does not fit in this GPU's memory, so its row is left out.")
        training.optimizer.zero_grad()
        torch.cuda.empty_cache()

    def timed(step: Work) -> float:
        step()  # the allocator settles
        return average_seconds(step, 3)

    rows, seconds = [], interleaved(steps, timed, rounds=3)
    for name, found in seconds.items():
        speed = {"ms": round(found * 1e3, 1), "tokens/s": round(training.tokens.numel() / found)}
        speed[f"x {next(iter(seconds))}"] = round(next(iter(seconds.values())) / found, 3)
        rows.append({"contender": name, **speed, **figures[name], **_profile(steps[name], found)})
    return rows


def _apart(function: Callable[..., list[Row]], *arguments: Any) -> list[Row]:
    if not HAS_TRANSFORMERS:
        return []
    torch.cuda.empty_cache()
    settings = (torch._inductor.config.save_config(),)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _configure, settings) as process:
        try:
            return process.submit(function, *arguments).result()
        except torch.OutOfMemoryError:
            print("A model does not fit in this GPU's memory, so its rows are left out.")
            return []


def _configure(settings: bytes) -> None:
    torch._inductor.config.load_config(settings)


def jobs(chosen: Sequence[str] = tuple(JOBS), contenders: Sequence[str] | None = None) -> Iterator[Row]:
    """Forward, loss, backward and AdamW. The last columns are the ms of each kind of kernel."""
    for name in chosen:
        if HAS_PEFT or not JOBS[name].lora:
            yield from ({"job": name, **row} for row in _apart(compare, JOBS[name], contenders or CONTENDERS))


def lora() -> Iterator[Row]:
    """llama-8b-lora on each base, by the jobs' method; and the same with dropout 0.05 and float32 adapters."""
    first, *others = BASES
    names = [first, f"{first}, compiled", *others, *OURS]
    for job, chosen in ((JOBS["llama-8b-lora"], names), (LORA_WITH_DROPOUT, names[:2])) if HAS_PEFT else ():
        yield from ({"dropout": job.dropout, **row} for row in _apart(compare, job, chosen))


def smollm3() -> list[Row]:
    """SmolLM3-3B's shape, 4 x 2048 tokens, by the jobs' method."""
    return _apart(compare, ANOTHER_FAMILY, OURS)


def llama() -> list[Row]:
    """Four layers of Llama 3 8B's shape, vocabulary 32000, 4 x 4096 tokens, with no optimizer."""
    others = ["torchao rowwise, compiled"] * HAS_TORCHAO + ["gpuopt, bf16 head, compiled"]
    return _apart(compare, FOUR_LAYERS, ["bf16", *CONTENDERS, *others])


def llama_fusions() -> list[Row]:
    """The same model without torch.compile, one fusion at a time."""
    return _apart(compare, FOUR_LAYERS, ["bf16", *FUSIONS])


def _graphed() -> list[Row]:
    training = _Training(SMALL)
    checked = {name: training.checked(name) for name in ("bf16", BASELINE, *OURS, "gpuopt, auto, compiled")}
    steps = {name: step for name, (step, _) in checked.items()}
    launched = wall_seconds(steps)
    # While it is captured, transformers cannot see that the mask is plainly causal, and would build one.
    with mock.patch("transformers.models.llama.modeling_llama.create_causal_mask", lambda **_: None):
        replayed = wall_seconds({name: captured(step) for name, step in steps.items()})
    return [
        {
            "contender": name,
            "ms": round(launched[name] * 1e3, 1),
            "ms in a graph": round(replayed[name] * 1e3, 1),
            **row,
        }
        for name, (_, row) in checked.items()
    ]


def small_llama() -> list[Row]:
    """Twelve layers of width 768, 16 x 1024 tokens, launched from Python and as one CUDA graph."""
    return _apart(_graphed)


def _padded(steps: int = 12) -> list[Row]:
    training, lengths = _Training(JOBS["llama-1b"]), random.Random(0).sample(range(1536, 2048), 6 * steps)
    step, runs = training.checked("gpuopt")[0], {}

    def run(backend: SDPBackend, lengths: list[int]) -> None:
        with sdpa_kernel(backend):
            for length in lengths:
                step(training.tokens[:, :length].contiguous())

    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        run(backend, [lengths.pop() for _ in range(2 * steps)])  # compiles the few kernels that other lengths need
        work = partial(run, backend, [lengths.pop() for _ in range(steps)])
        runs[backend.name] = work, average_seconds(work, 1), average_seconds(work, 1)
    rows = []
    for name, (work, *times) in runs.items():
        kernels = sum(seconds_by_kernel(work).values())
        for kind, seconds in zip(("new", "seen before"), times, strict=True):
            speed = {"ms": round(seconds / steps * 1e3, 1), "wall / kernels": round(seconds / kernels, 3)}
            rows.append({"attention": name, "lengths": kind, **speed})
    return rows


def lengths() -> list[Row]:
    """llama-1b, converted and not compiled, with another length from 1536 to 2047 at each step."""
    return _apart(_padded)
