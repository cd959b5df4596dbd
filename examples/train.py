"""Train a small byte-level transformer once for each recipe, from the same seed, and compare the runs."""

import argparse
import gc
import json
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import corpus
import torch
from tqdm import tqdm
from transformer import HEAD_SIZE, Transformer

import gpuopt

MX_RECIPES = [f"{name}{suffix}" for name in ("mxfp8", "mxfp4") for suffix in ("", "-exact", "-folded")]
RECIPES = ("bf16", *MX_RECIPES, "mxfp8-local", "fp8-block", "nvfp4", "bitnet")
HELD_OUT_BATCHES = 32
UNTIMED_STEPS = 10  # these compile the kernels
LOGGED_POINTS = 10


@dataclass(frozen=True)
class Result:
    loss: float
    tokens_per_second: float
    peak_bytes: int | None


def default_sizes(device: torch.device) -> dict[str, int]:
    """Small enough for a CPU to finish in a minute or two. On a GPU, wide, since only wide layers gain."""
    if device.type != "cuda":
        return {"width": 128, "depth": 2, "context": 64, "batch": 16, "steps": 300}
    gibibytes = torch.cuda.get_device_properties(device).total_memory / 2**30
    width, batch = (4096, 32) if gibibytes > 20 else (2048, 32) if gibibytes > 10 else (1024, 16)
    return {"width": width, "depth": 2, "context": 512, "batch": batch, "steps": 500}


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer; got {text!r}")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", nargs="+", choices=RECIPES, default=["bf16", "mxfp8"], help="default: bf16 mxfp8")
    parser.add_argument("--data", type=Path, metavar="FILE", help="any bytes (default: Python's standard library)")
    parser.add_argument("--compile", action="store_true", help="run the model through torch.compile")
    parser.add_argument("--no-fuse", action="store_true", help="use PyTorch's RMSNorm and GELU, and fuse nothing")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0)
    for size in ("width", "depth", "context", "batch", "steps"):
        parser.add_argument(f"--{size}", type=positive, help="default: sized for the device")
    parser.add_argument("--keep-last", type=int, default=0, metavar="N", help="leave the last N blocks in bf16")
    parser.add_argument("--lr", type=float, help="peak learning rate (default: 0.5 / width)")
    parser.add_argument("--log", type=Path, metavar="FOLDER", help="save each run's loss curve there, for plot.py")
    args = parser.parse_args()

    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch sees no GPU")
    args.device = torch.device(args.device)
    for size, value in default_sizes(args.device).items():
        setattr(args, size, getattr(args, size) or value)
    if args.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}; got {args.width}")
    if not 0 <= args.keep_last < args.depth:
        parser.error(f"--keep-last must be from 0 to {args.depth - 1}; got {args.keep_last}")
    args.lr = 0.5 / args.width if args.lr is None else args.lr
    if not 0 < args.lr < math.inf:
        parser.error(f"--lr must be positive; got {args.lr}")
    if args.log is not None:
        try:
            args.log.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--log must be a folder; got {args.log}: {error.strerror}")
    return args


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def batch_order(sequences: int, args: argparse.Namespace) -> torch.Tensor:
    """[steps, batch] indices that use every sequence once before any is used again."""
    generator, needed = torch.Generator().manual_seed(args.seed), args.steps * args.batch
    epochs = [torch.randperm(sequences, generator=generator) for _ in range(math.ceil(needed / sequences))]
    return torch.cat(epochs)[:needed].view(args.steps, args.batch)


def learning_rate(step: int, args: argparse.Namespace) -> float:
    """Up over the first fifth of the run, then down to zero."""
    progress = (step + 0.5) / args.steps
    return args.lr * min(progress / 0.2, (1 - progress) / 0.8)


@torch.no_grad()
def held_out_loss(model: Transformer, held_out: torch.Tensor, args: argparse.Namespace) -> float:
    # Forked, so that looking at the loss does not change the noise of stochastic rounding.
    devices = [args.device] if args.device.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.autocast(args.device.type, torch.bfloat16):
        losses = [model(batch.to(args.device).long()) * len(batch) for batch in held_out.split(args.batch)]
    return torch.stack(losses).sum().item() / len(held_out)


def train(recipe: str, sequences: torch.Tensor, held_out: torch.Tensor, args: argparse.Namespace) -> Result:
    on_gpu = args.device.type == "cuda"
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(args.seed)
    library = torch.nn if args.no_fuse else gpuopt
    with args.device:
        model = Transformer(args.width, args.depth, args.context, library.RMSNorm, library.GELU)
    if recipe != "bf16":
        kept = [f"blocks.{index}" for index in range(args.depth - args.keep_last, args.depth)]
        example = sequences[:2].to(args.device)
        print(gpuopt.convert(model, recipe, skip=kept, fuse=not args.no_fuse, example_inputs=(example,)))
    forward = torch.compile(model, fullgraph=True) if args.compile else model
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    batches = sequences[batch_order(len(sequences), args)].to(args.device)

    untimed = min(UNTIMED_STEPS, args.steps - 1)
    logged = {args.steps * point // LOGGED_POINTS for point in range(1, LOGGED_POINTS)} if args.log else set()
    losses, start = {}, 0.0
    bar = tqdm(batches, desc=recipe, unit="step")
    for step, batch in enumerate(bar):
        if step == untimed:
            start = clock(args.device)
        optimizer.param_groups[0]["lr"] = learning_rate(step, args)
        with torch.autocast(args.device.type, torch.bfloat16):
            loss = forward(batch.long())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if step + 1 in logged:
            paused = clock(args.device)
            losses[step + 1] = held_out_loss(model, held_out, args)
            start += clock(args.device) - paused
    rate = (args.steps - untimed) * args.batch * args.context / (clock(args.device) - start)
    peak = torch.cuda.max_memory_allocated() if on_gpu else process_peak()
    losses[args.steps] = held_out_loss(model, held_out, args)
    if args.log is not None:
        save_curve(recipe, losses, args)
    return Result(losses[args.steps], rate, peak)


def save_curve(recipe: str, losses: dict[int, float], args: argparse.Namespace) -> None:
    setup = {name: str(getattr(args, name)) for name in ("width", "depth", "context", "batch", "steps", "lr", "data")}
    if args.keep_last and recipe != "bf16":
        recipe += f", last {args.keep_last} in bf16"
    curve = {"recipe": recipe, "seed": args.seed, "setup": setup, "steps": [*losses], "losses": [*losses.values()]}
    (args.log / f"{recipe}-seed{args.seed}.json").write_text(json.dumps(curve) + "\n")


def process_peak() -> int | None:
    """The most memory that this process has held so far, where the system tells."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def report(results: dict[str, Result], bigram: float) -> None:
    print(f"\n{'recipe':14}{'tokens/s':>10}{'peak GiB':>10}{'held-out loss':>15}")
    baseline = results.get("bf16")
    for recipe, result in results.items():
        peak = "n/a" if result.peak_bytes is None else f"{result.peak_bytes / 2**30:.2f}"
        line = f"{recipe:14}{result.tokens_per_second:10,.0f}{peak:>10}{result.loss:15.4f}"
        if baseline is not None and result is not baseline:
            speed = result.tokens_per_second / baseline.tokens_per_second
            line += f"   {speed:.2f}x bf16's speed, loss {result.loss / baseline.loss - 1:+.2%}"
        print(line)
    print(f"{'byte bigrams':34}{bigram:15.4f}")


def main() -> None:
    args = parse()
    try:
        text = corpus.standard_library() if args.data is None else args.data.read_bytes()
        sequences, held_out = corpus.split(text, args.context)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot train on {args.data or 'the standard library'}: {getattr(error, 'strerror', error)}")
    held_out = held_out[:: math.ceil(len(held_out) / (HELD_OUT_BATCHES * args.batch))]

    name = torch.cuda.get_device_name() if args.device.type == "cuda" else "CPU"
    print(f"{name}: width {args.width}, depth {args.depth}, {args.steps} steps of {args.batch} x {args.context} bytes")
    results = {recipe: train(recipe, sequences, held_out, args) for recipe in dict.fromkeys(args.recipe)}
    report(results, corpus.bigram_loss(sequences, held_out))
    if args.device.type == "cpu":
        print("\nA CPU runs the PyTorch reference, which shows the numerics and not the speed.")
        print("Its peak is that of the whole process so far.")


if __name__ == "__main__":
    main()
