"""Train the byte-level transformer with FSDP2, and resume it from a distributed checkpoint.

torchrun --standalone --nproc-per-node 2 examples/fsdp.py --checkpoint runs/fsdp
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import corpus
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from train import RECIPES, default_sizes, positive
from transformer import HEAD_SIZE, Transformer

import gpuopt

WARMUP_STEPS = 20


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", choices=RECIPES, default="mxfp8")
    parser.add_argument("--data", type=Path, metavar="FILE", help="any bytes (default: Python's standard library)")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER", help="resume from here, and save here at the end")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=positive, default=100, help="how many more to take (default: 100)")
    for size in ("width", "depth", "context"):
        parser.add_argument(f"--{size}", type=positive, help="default: sized for the device")
    parser.add_argument("--batch", type=positive, help="for each process (default: sized for the device)")
    args = parser.parse_args()

    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, such as: torchrun --standalone --nproc-per-node 2 examples/fsdp.py")
    index = int(os.environ["LOCAL_RANK"])
    if args.device == "cuda" and index >= torch.cuda.device_count():
        parser.error(f"--device cuda needs a GPU for each process; PyTorch sees {torch.cuda.device_count()}")
    args.device = torch.device("cuda", index) if args.device == "cuda" else torch.device("cpu")
    vars(args).update({size: getattr(args, size) or value for size, value in default_sizes(args.device).items()})
    if args.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}; got {args.width}")
    return args


def say(message: object) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def build(mesh: DeviceMesh, args: argparse.Namespace) -> Transformer:
    """A model of which no process ever holds more than its shards and the blocks in use."""
    with torch.device("meta"):
        model = Transformer(args.width, args.depth, args.context, gpuopt.RMSNorm, gpuopt.GELU)
    if args.recipe != "bf16":
        say(gpuopt.convert(model, args.recipe))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)

    model.to_empty(device=args.device)
    # On GPUs, DTensor gives each shard its own part of one random stream. On CPUs it does not.
    torch.manual_seed(dist.get_rank() if args.device.type == "cpu" else 0)
    for module in model.modules():
        if callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    with args.device:
        tables = Transformer(HEAD_SIZE, 0, args.context, gpuopt.RMSNorm, gpuopt.GELU)
    model.cos, model.sin = tables.cos, tables.sin  # `to_empty` left these unwritten too
    return model


def state_of(model: Transformer, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(model: Transformer, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Load the folder's last complete checkpoint, if it has one. Returns the steps taken so far."""
    taken = max((int(path.parent.name.removeprefix("step-")) for path in folder.glob("step-*/.metadata")), default=0)
    if taken:
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=folder / f"step-{taken}")
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        say(f"Resumed after step {taken}")
    return taken


def train(sequences: torch.Tensor, args: argparse.Namespace) -> None:
    rank, processes = dist.get_rank(), dist.get_world_size()
    model = build(init_device_mesh(args.device.type, (processes,)), args)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    taken = resume(model, optimizer, args.checkpoint) if args.checkpoint else 0
    last = taken + args.steps
    for step in range(taken + 1, last + 1):
        # The batch and any stochastic rounding follow from the step, so a resumed run repeats an unbroken one.
        torch.manual_seed(step * processes + rank)
        batch = sequences[torch.randint(len(sequences), (args.batch,))].to(args.device).long()
        optimizer.param_groups[0]["lr"] = 0.25 / args.width * min(step / WARMUP_STEPS, 1)
        loss = model(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in (taken + 1, last) or step % 10 == 0:
            mean = loss.detach() / processes
            dist.all_reduce(mean)
            say(f"step {step}: loss {mean.item():.6f}")
    if args.checkpoint:
        dcp.save(state_of(model, optimizer), checkpoint_id=args.checkpoint / f"step-{last}")
        say(f"Saved {args.checkpoint / f'step-{last}'}")


def main() -> None:
    args = parse()
    try:
        sequences, _ = corpus.split(args.data.read_bytes() if args.data else corpus.standard_library(), args.context)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot train on {args.data or 'the standard library'}: {getattr(error, 'strerror', error)}")
    if args.device.type == "cuda":
        torch.cuda.set_device(args.device)
    dist.init_process_group("nccl" if args.device.type == "cuda" else "gloo")
    try:
        train(sequences, args)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
