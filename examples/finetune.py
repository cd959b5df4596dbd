"""Fine-tune a Hugging Face language model in low precision with the Trainer, then use it without gpuopt."""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import corpus
import torch
from train import RECIPES, positive
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import gpuopt

DEFAULT_TEXT_BYTES = 2_000_000
SIZES = {
    "cpu": {"context": 128, "batch": 2, "steps": 20, "held_out": 16},
    "cuda": {"context": 512, "batch": 8, "steps": 100, "held_out": 48},
}


def make_parser(description: str | None, output: str, lr: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--data", type=Path, metavar="FILE", help="UTF-8 text (default: Python's standard library)")
    parser.add_argument("--output", type=Path, default=Path(output), metavar="FOLDER")
    parser.add_argument("--recipe", choices=RECIPES, default="mxfp8", help="bf16 converts nothing")
    parser.add_argument("--device", choices=tuple(SIZES), default="cuda" if torch.cuda.is_available() else "cpu")
    for size in SIZES["cpu"]:
        parser.add_argument(f"--{size.replace('_', '-')}", type=positive, help="default: sized for the device")
    parser.add_argument("--lr", type=float, default=lr, help="peak learning rate (default: %(default)s)")
    parser.add_argument("--prompt", default="def mean(values):", help="for the fine-tuned model to continue")
    return parser


def checked(parser: argparse.ArgumentParser, args: argparse.Namespace) -> argparse.Namespace:
    """The arguments, with the device's size for each that was not given."""
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    if not 0 < args.lr < math.inf:
        parser.error(f"--lr must be positive; got {args.lr}")
    if args.context == 1:
        parser.error("--context must be 2 or more; got 1")
    vars(args).update({size: getattr(args, size) or value for size, value in SIZES[args.device].items()})
    return args


def tokenize(tokenizer: Any, args: argparse.Namespace) -> tuple[torch.Tensor, torch.Tensor]:
    """Training and held-out sequences of tokens, which share no part of the text."""
    text = (
        corpus.read_text(args.data)
        if args.data
        else corpus.standard_library()[:DEFAULT_TEXT_BYTES].decode(errors="replace")
    )
    tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    count, every = len(tokens) // args.context, corpus.HELD_OUT_EVERY
    if count < every:
        raise ValueError(
            f"it has {len(tokens):,} tokens, and a context of {args.context} needs {every * args.context:,}"
        )
    sequences = torch.tensor(tokens[: count * args.context]).view(count, args.context)
    held_out = torch.arange(count) % every == every - 1
    return sequences[~held_out], sequences[held_out][:: math.ceil(count // every / args.held_out)]


def load(args: argparse.Namespace, dtype: torch.dtype) -> tuple[Any, Any, torch.Tensor, torch.Tensor]:
    """The model, its tokenizer, and the training and held-out sequences."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {args.model}: {error}")
    try:
        return model, tokenizer, *tokenize(tokenizer, args)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot train on {args.data or 'the standard library'}: {getattr(error, 'strerror', error)}")


def dataset(sequences: torch.Tensor) -> torch.utils.data.Dataset:
    return torch.utils.data.StackDataset(input_ids=sequences, labels=sequences)  # type: ignore[arg-type]


def training_options(args: argparse.Namespace) -> dict[str, Any]:
    return dict(
        output_dir=str(args.output),
        max_steps=args.steps,
        per_device_train_batch_size=args.batch,
        per_device_eval_batch_size=args.batch,
        learning_rate=args.lr,
        warmup_steps=args.steps // 10,
        logging_steps=max(args.steps // 5, 1),
        use_cpu=args.device == "cpu",
        bf16=args.device == "cuda",  # autocast; most CPUs are slow in bfloat16
        save_strategy="no",
        report_to="none",
    )


def make_trainer(model: torch.nn.Module, train: torch.Tensor, held_out: torch.Tensor, args: argparse.Namespace) -> Any:
    options = TrainingArguments(**training_options(args))
    return Trainer(model, options, train_dataset=dataset(train), eval_dataset=dataset(held_out))


def show(reloaded: Any, losses: dict[str, float], held_out: torch.Tensor, args: argparse.Namespace) -> None:
    """Print each loss against the first, and how the reloaded model continues the prompt."""
    tokenizer = AutoTokenizer.from_pretrained(args.output)
    prompt = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False).to(args.device)
    tokens = reloaded.to(args.device).generate(**prompt, max_new_tokens=32, do_sample=False, use_cache=True)
    text = tokenizer.decode(tokens[0], skip_special_tokens=True)
    print(f"\nHeld-out loss over {len(held_out)} sequences of {args.context} tokens")
    for stage, loss in losses.items():
        print(f"  {stage:12}{loss:8.4f}{loss / next(iter(losses.values())) - 1:+9.2%}")
    print(f"\nSaved in {args.output}. Reloaded without gpuopt, it writes:\n\n{text}")


def main() -> None:
    parser = make_parser(__doc__, "runs/finetuned", lr=1e-4)
    args = checked(parser, parser.parse_args())
    model, tokenizer, train, held_out = load(args, torch.float32)

    trainer = make_trainer(model, train, held_out, args)
    losses = {"as loaded": trainer.evaluate()["eval_loss"]}
    if args.recipe != "bf16":
        print(gpuopt.convert(model, args.recipe))
        losses["converted"] = trainer.evaluate()["eval_loss"]
    trainer.train()
    losses["fine-tuned"] = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(args.output)
        show(AutoModelForCausalLM.from_pretrained(args.output), losses, held_out, args)  # an ordinary model


if __name__ == "__main__":
    main()
