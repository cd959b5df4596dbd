"""Training from scratch with a real tokenizer, most of whose words the text never uses."""

import statistics
from collections.abc import Iterator
from pathlib import Path

import torch

import gpuopt
from benchmarks.jobs import Job
from benchmarks.measure import Row
from benchmarks.model import HAS_TRANSFORMERS

Tensor = torch.Tensor
TOKENIZER = "google-bert/bert-base-multilingual-cased"
SIZES, BATCH, STEPS, HELD_OUT_STEPS, SEEDS = (512, 1536, 6, 8, 8), (16, 512), 700, 32, 3
PEAK_RATE = 1e-3


def _batches() -> tuple[Tensor, int]:
    """PyTorch's own Python source as shuffled batches, and the size of the vocabulary."""
    from transformers import AutoTokenizer

    tokenizer, paths = AutoTokenizer.from_pretrained(TOKENIZER), sorted(Path(torch.__file__).parent.rglob("*.py"))
    files = tokenizer([path.read_text("utf-8") for path in paths], verbose=False).input_ids
    rows = torch.cat([torch.tensor(file) for file in files]).unfold(0, BATCH[1], BATCH[1])
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return rows[order[: (STEPS + HELD_OUT_STEPS) * BATCH[0]]].view(-1, *BATCH).cuda(), len(tokenizer)


def _held_out_loss(batches: Tensor, vocabulary: int, seed: int, converted: bool) -> float:
    torch.manual_seed(seed)
    model = Job("llama", (*SIZES, vocabulary), BATCH).build().float()
    if converted:
        gpuopt.convert(model, fused_loss="fp8")
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    @torch.autocast("cuda", torch.bfloat16)
    def loss(tokens: Tensor) -> Tensor:
        return model(tokens, labels=tokens).loss

    for step, tokens in enumerate(batches[torch.randperm(STEPS)]):
        progress = (step + 0.5) / STEPS
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min(progress / 0.2, (1 - progress) / 0.8)
        loss(tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return statistics.mean(loss(tokens).item() for tokens in batches[STEPS:])


def _row(seed: object, plain: float, converted: float) -> Row:
    change = f"{converted / plain - 1:+.2%}"
    return {"seed": seed, "bf16": round(plain, 4), "gpuopt": round(converted, 4), "change": change}


def convergence() -> Iterator[Row]:
    """Held-out loss of a small Llama after one pass, in bf16 and converted with the head's backward in FP8."""
    if not HAS_TRANSFORMERS:
        return
    data, losses = _batches(), []
    for seed in range(SEEDS):
        losses.append([_held_out_loss(*data, seed, converted) for converted in (False, True)])
        yield _row(seed, *losses[-1])
    yield _row("mean", *map(statistics.mean, zip(*losses, strict=True)))
