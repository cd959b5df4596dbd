"""Draw the held-out losses that `train.py --log FOLDER` saved, and print the final ones as a table."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("image", type=Path, help="a .png, .svg or .pdf to write")
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in sorted(args.folder.glob("*-seed*.json"))]
    baseline = next((run for run in runs if run["recipe"] == "bf16"), None)
    if baseline is None:
        parser.error(f"{args.folder} must hold a bf16 run of train.py --log; it has {len(runs)} runs and none is")
    if any(run["setup"] != baseline["setup"] for run in runs):
        parser.error(f"the runs in {args.folder} must have the same sizes, data and learning rate")

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    print("| Recipe | Seed | Held-out loss | Against bf16 |\n|---|---|---|---|")
    for run in runs:
        gap = [100 * (loss / base - 1) for loss, base in zip(run["losses"], baseline["losses"], strict=True)]
        same_seed = run["seed"] == baseline["seed"]
        label = run["recipe"] if same_seed else f"{run['recipe']}, seed {run['seed']}"
        style = dict(
            label=label, linestyle="-" if same_seed else ":", color="black" if run["recipe"] == "bf16" else None
        )
        losses.plot(run["steps"], run["losses"], **style)
        gaps.plot(run["steps"], gap, **style)
        print(f"| {run['recipe']} | {run['seed']} | {run['losses'][-1]:.4f} | {gap[-1]:+.2f}% |")
    losses.set(xlabel="step", ylabel="held-out loss, nats per byte")
    gaps.set(xlabel="step", ylabel="% above bf16")
    losses.legend()
    figure.savefig(args.image)


if __name__ == "__main__":
    main()
