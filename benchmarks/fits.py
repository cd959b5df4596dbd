"""What fits on a card: the peak memory of a training step, by optimizer and by the format of LoRA's base."""

import gc
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch
from torch.optim import Optimizer

from benchmarks.contenders import make_pass
from benchmarks.jobs import JOBS, Job, Model
from benchmarks.measure import Row, Work
from benchmarks.model import HAS_PEFT, HAS_TRANSFORMERS

HAS_BITSANDBYTES = importlib.util.find_spec("bitsandbytes") is not None
MakeOptimizer = Callable[[list[torch.Tensor]], Optimizer]
MODELS, BATCH = ("llama-1b", "qwen3-4b", "llama-8b", "llama-8b-lora"), (2, 2048)
BASES = {"bf16": "gpuopt", "mxfp8": "gpuopt, mxfp8 base", "nvfp4": "gpuopt, nvfp4 base"}  # each one's contender


def _adamw_8bit(parameters: list[torch.Tensor]) -> Optimizer:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(parameters, 0.0)


OPTIMIZERS: dict[str, MakeOptimizer] = {"AdamW": partial(torch.optim.AdamW, lr=0.0, fused=True)}
OPTIMIZERS |= {"8-bit AdamW": _adamw_8bit} if HAS_BITSANDBYTES else {}


def _update(optimizer: Optimizer, *_: torch.Tensor) -> None:
    optimizer.step()
    optimizer.zero_grad()


@contextmanager
def _stepping(model: Model, make: MakeOptimizer, in_backward: bool) -> Iterator[Work]:
    """Gives what is left to do after a backward."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    hooks = [p.register_post_accumulate_grad_hook(partial(_update, make([p]))) for p in trained if in_backward]
    try:
        yield (lambda: None) if in_backward else partial(_update, make(trained))
    finally:
        for hook in hooks:
            hook.remove()
        model.zero_grad()


def _peaks(job: Job, base: Model, contender: str, ways: dict[str, tuple[MakeOptimizer, bool]]) -> Iterator[Row]:
    """Converting takes longer than a step, so one copy is trained in every way, with checkpointing and without."""
    (model, run), tokens = make_pass(contender, job, base), job.tokens()
    dropped = sum(weight.nbytes for weight in set(base.parameters()) - set(model.parameters()))  # by `freeze`

    def measure(make: MakeOptimizer, in_backward: bool) -> dict[bool, float]:
        found: dict[bool, float] = {}
        with suppress(torch.OutOfMemoryError), _stepping(model, make, in_backward) as finish:
            for checkpoint in (True, True, False):  # the first step only makes the optimizer's state
                if checkpoint:
                    model.gradient_checkpointing_enable({"use_reentrant": False})
                else:
                    model.gradient_checkpointing_disable()
                found.pop(checkpoint, None)
                torch.cuda.reset_peak_memory_stats()
                run(tokens)
                finish()
                found[checkpoint] = round((torch.cuda.max_memory_allocated() - dropped) / 2**30, 1)
        return found

    for name, way in ways.items():
        gc.collect()  # the previous optimizer
        found = measure(*way)
        yield {"training": name, "GiB": found.get(False, "too large"), "checkpointed": found.get(True, "too large")}


def _full(job: Job) -> Iterator[Row]:
    ways = {
        f"{name}{' in backward' * in_backward}": (make, in_backward)
        for in_backward in (False, True)
        for name, make in OPTIMIZERS.items()
    }
    yield from _peaks(job, job.build(), "gpuopt", ways)


def _lora(job: Job) -> Iterator[Row]:
    base = job.build()
    for format, contender in BASES.items():
        yield from _peaks(job, base, contender, {f"AdamW, {format} base": (OPTIMIZERS["AdamW"], False)})


def fits() -> Iterator[Row]:
    """Peak GiB of a step on 2 x 2048 tokens, converted as in the jobs and not compiled."""
    for name in MODELS if HAS_TRANSFORMERS else ():
        job = replace(JOBS[name], batch=BATCH)
        if job.lora and not HAS_PEFT:
            continue
        try:
            yield from ({"model": name, **row} for row in (_lora if job.lora else _full)(job))
        except torch.OutOfMemoryError:
            print(f"{name} does not fit in this GPU's memory, so its remaining rows are left out.")
        gc.collect()
        torch.cuda.empty_cache()
