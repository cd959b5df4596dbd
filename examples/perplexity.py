"""Freeze a Hugging Face language model in each format, and print its perplexity on held-out text and its size."""

import argparse
import copy
import sys
from pathlib import Path
from typing import Any

import torch
from corpus import python_help, read_text
from torch import nn
from train import positive
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import gpuopt

# At each width: QuIP#, QuIP# without calibration, and plain rounding on one grid for each row or each 64 weights.
LOW_BIT = ("quip-{}", "quip-{}-uncalibrated", "round-{}", "round-{}-g64")
FORMATS = (
    *("unfrozen", "mxfp8", "fp8-128x128", "nvfp4", "mxfp4"),
    *(name.format(bits) for bits in (4, 3, 2) for name in LOW_BIT),
    "ternary",
)
STEP_BITS = 16  # of a grid's spacing, in plain rounding


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--data", type=Path, metavar="FILE", help="UTF-8 text (default: the prose of Python's help)")
    parser.add_argument("--formats", nargs="+", choices=(*FORMATS, "fp8-block"), default=FORMATS, help="default: all")
    parser.add_argument("--context", type=positive, default=512, help="tokens in a sequence (default: 512)")
    parser.add_argument("--calibration", type=positive, default=16384, metavar="TOKENS", help="default: 16384")
    parser.add_argument("--held-out", type=positive, default=8192, metavar="TOKENS", help="default: 8192")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0, help="of QuIP#'s rotations (default: 0)")
    args = parser.parse_args()

    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    if not 2 <= args.context <= min(args.calibration, args.held_out):
        parser.error(f"--context must be from 2 up to --calibration and --held-out; got {args.context}")
    return args


def tokenize(tokenizer: Any, args: argparse.Namespace) -> list[torch.Tensor]:
    """Calibration sequences spread over the first two thirds of the text, and held-out ones over the last third."""
    text = read_text(args.data) if args.data else python_help()
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids, dtype=torch.int64)
    cut, chosen = 2 * len(tokens) // 3, []
    for option, part, wanted in (
        ("--calibration", tokens[:cut], args.calibration),
        ("--held-out", tokens[cut:], args.held_out),
    ):
        count, available = wanted // args.context, len(part) // args.context
        if count > available:
            raise ValueError(f"it has {len(part):,} tokens for {option}, which asks for {wanted:,}")
        sequences = part[: available * args.context].view(available, args.context)
        chosen.append(sequences[torch.arange(count) * available // count])
    return chosen


def round_plainly(weight: torch.Tensor, bits: int, group: int | None) -> int:
    """Round each row, or each group in it, to 2^bits even levels that span it and zero. Returns the bits to store.

    The usual baseline. Clipping a row to lower its squared error cuts its outliers, and makes SmolLM2 worse at 4 bits.
    """
    top, parts = 2**bits - 1, weight.split(group or weight.shape[1], 1)
    for part in parts:
        low, high = part.amin(1, keepdim=True).clamp(max=0), part.amax(1, keepdim=True).clamp(min=0)
        step = ((high - low) / top).clamp(min=1e-30).bfloat16().float()
        zero = (-low / step).round().clamp(max=top)
        part.div_(step).round_().add_(zero).clamp_(0, top).sub_(zero).mul_(step)
    return weight.numel() * bits + len(parts) * len(weight) * (STEP_BITS + bits)


@torch.no_grad()
def compress(model: Any, format: str, calibration: torch.Tensor, stored_bits: int) -> tuple[int, int]:
    """Change every Linear but the head. Returns how many weights were changed, and the bits that now hold them."""
    head = model.get_output_embeddings()
    weights = {
        name: layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not head
    }
    counts = {name: weight.numel() for name, weight in weights.items()}
    if format == "unfrozen":
        return sum(counts.values()), sum(counts.values()) * stored_bits
    if format.startswith("round-"):
        bits, group = int(format.split("-")[1]), 64 if format.endswith("-g64") else None
        return sum(counts.values()), sum(round_plainly(weight, bits, group) for weight in weights.values())

    calibrated = format.startswith("quip-") and not format.endswith("-uncalibrated")
    batches = [{"input_ids": sequence[None], "use_cache": False} for sequence in calibration]
    report = gpuopt.freeze(model, format.removesuffix("-uncalibrated"), calibration=batches if calibrated else None)
    parts = [part for layer in report.converted for part in model.get_submodule(layer).buffers()]
    return sum(counts[layer] for layer in report.converted), 8 * sum(part.nbytes for part in parts)


@torch.no_grad()
def perplexity(model: Any, sequences: torch.Tensor) -> float:
    losses = [model(input_ids=tokens, labels=tokens, use_cache=False).loss for tokens in sequences.split(1)]
    return torch.stack(losses).double().mean().exp().item()


def main() -> None:
    args = parse()
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        original: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {args.model}: {error}")
    try:
        calibration, held_out = tokenize(tokenizer, args)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot use {args.data or 'the default text'}: {getattr(error, 'strerror', error)}")
    if args.context > (limit := getattr(original.config, "max_position_embeddings", args.context)):
        sys.exit(f"--context must be at most {limit} for {args.model}; got {args.context}")

    stored, total = 8 * original.dtype.itemsize, sum(parameter.numel() for parameter in original.parameters())
    print(
        f"{args.model}: {held_out.numel():,} held-out and {calibration.numel():,} calibration tokens, in sequences of "
        f"{args.context}.\nActivations are float32. What is not frozen counts at the checkpoint's {stored} bits.\n"
    )
    print("| Format | Perplexity | Model, MiB | Bits per frozen weight |\n|---|--:|--:|--:|", flush=True)
    for format in args.formats:
        torch.manual_seed(args.seed)
        model = copy.deepcopy(original).to(args.device, torch.float32).eval()
        count, size = compress(model, format, calibration, stored)
        whole = (size + (total - count) * stored) / 8 / 2**20
        score = perplexity(model, held_out.to(args.device))
        print(f"| {format} | {score:,.2f} | {whole:.1f} | {size / count:.2f} |", flush=True)
        del model


if __name__ == "__main__":
    main()
