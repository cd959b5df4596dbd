"""Draw the held-out losses that `train.py --log FOLDER` saved, and print the final ones as a table."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("image", type=Path, help="a .png, .svg or .pdf to write")
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in sorted(args.folder.glob("*-seed*.json"))]
    curves: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for run in runs:
        curves[run["recipe"]][run["seed"]] = np.array(run["losses"])
    if not runs or any(run["seed"] not in curves["bf16"] for run in runs):
        parser.error(f"{args.folder} must hold a bf16 run of train.py --log for each seed")
    if any(run["setup"] != runs[0]["setup"] for run in runs):
        parser.error(f"the runs in {args.folder} must have the same sizes, data and learning rate")

    figure, steps, baseline = Figure(figsize=(10, 3.8), layout="constrained"), runs[0]["steps"], curves["bf16"]
    losses, gaps = figure.subplots(1, 2)
    print("| Recipe | Held-out loss, by seed | Against bf16, by seed | Mean |\n|---|---|---|---|")
    for recipe, seeds in sorted(curves.items()):
        gap = np.array([100 * (curve / baseline[seed] - 1) for seed, curve in seeds.items()])
        (line,) = losses.plot(
            steps, np.mean([*seeds.values()], 0), label=recipe, color="k" if seeds is baseline else None
        )
        gaps.plot(steps, gap.mean(0), color=line.get_color())
        gaps.fill_between(steps, gap.min(0), gap.max(0), color=line.get_color(), alpha=0.15, linewidth=0)
        finals = ", ".join(f"{curve[-1]:.4f}" for curve in seeds.values())
        print(f"| {recipe} | {finals} | {', '.join(f'{g:+.2f}%' for g in gap[:, -1])} | {gap[:, -1].mean():+.2f}% |")
    losses.set(xlabel="step", ylabel="held-out loss, nats per byte")
    gaps.set(xlabel="step", ylabel="% above bf16" + (": mean and range of seeds" if len(baseline) > 1 else ""))
    losses.legend()
    figure.savefig(args.image)


if __name__ == "__main__":
    main()
