"""Training from scratch on PyTorch's own Python source.

The Llama has a real tokenizer, most of whose words the text never uses.
"""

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
# On bytes the loss drops by a sixth, at a step that varies from run to run. A shorter run may end on either side.
MIXTURE_STEPS, MIXTURE_SEEDS = 2000, 8
PEAK_RATE = 1e-3
_EXPERTS = dict(moe_intermediate_size=256, num_experts=16, num_experts_per_tok=4, router_aux_loss_coef=0.01)
MIXTURE = Job("qwen3_moe", (512, 1024, 4, 8, 8, 256), BATCH, dict(_EXPERTS, norm_topk_prob=True))


def _source() -> list[Path]:
    return sorted(Path(torch.__file__).parent.rglob("*.py"))


def _batches(tokens: Tensor, steps: int) -> Tensor:
    rows = tokens.unfold(0, BATCH[1], BATCH[1])
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return rows[order[: (steps + HELD_OUT_STEPS) * BATCH[0]]].view(-1, *BATCH).long().cuda()


def _held_out_loss(job: Job, batches: Tensor, seed: int, converted: bool) -> float:
    torch.manual_seed(seed)
    model, steps = job.build().float(), len(batches) - HELD_OUT_STEPS
    if converted:
        gpuopt.convert(model, fused_loss="fp8")
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    stacks = {name: weight for name, weight in model.named_parameters() if weight.dim() == 3 and not converted}

    @torch.autocast("cuda", torch.bfloat16)
    def loss(tokens: Tensor, **options: bool) -> Tensor:
        narrow = {name: weight.bfloat16() for name, weight in stacks.items()}  # autocast leaves `grouped_mm` alone
        return torch.func.functional_call(model, narrow, tokens, dict(options, labels=tokens)).loss

    for step, tokens in enumerate(batches[torch.randperm(steps)]):
        progress = (step + 0.5) / steps
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min(progress / 0.2, (1 - progress) / 0.8)
        loss(tokens, **({"output_router_logits": True} if job is MIXTURE else {})).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return statistics.mean(loss(tokens).item() for tokens in batches[steps:])


def _row(seed: object, plain: float, converted: float) -> Row:
    change = f"{converted / plain - 1:+.2%}"
    return {"seed": seed, "bf16": round(plain, 4), "gpuopt": round(converted, 4), "change": change}


def _compared(job: Job, tokens: Tensor, steps: int = STEPS, seeds: int = SEEDS) -> Iterator[Row]:
    batches, losses = _batches(tokens, steps), []
    for seed in range(seeds):
        losses.append([_held_out_loss(job, batches, seed, converted) for converted in (False, True)])
        yield _row(seed, *losses[-1])
    yield _row("mean", *map(statistics.mean, zip(*losses, strict=True)))


def convergence() -> Iterator[Row]:
    """Held-out loss of a small Llama after one pass, in bf16 and converted with the head's backward in FP8."""
    if HAS_TRANSFORMERS:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
        files = tokenizer([path.read_text("utf-8") for path in _source()], verbose=False).input_ids
        yield from _compared(Job("llama", (*SIZES, len(tokenizer)), BATCH), torch.cat(list(map(torch.tensor, files))))


def source_bytes() -> Tensor:
    return torch.frombuffer(bytearray(b"".join(path.read_bytes() for path in _source())), dtype=torch.uint8)


def mixture_convergence() -> Iterator[Row]:
    """The same for a small Qwen3-MoE on bytes. Its balancing loss is trained on, and left out of the held-out loss."""
    if HAS_TRANSFORMERS:
        yield from _compared(MIXTURE, source_bytes(), MIXTURE_STEPS, MIXTURE_SEEDS)
