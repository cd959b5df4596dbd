"""Show what each of the library's seven single-GPU methods buys on this card, as a table and a figure."""

import argparse
import importlib
import importlib.util
import os
from pathlib import Path

import torch
from lessons import NAMES
from lessons.results import Card, Lesson, Unavailable
from lessons.table import describe

IMAGES = (".png", ".svg", ".pdf")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, help="default: all")
    parser.add_argument("--figure", type=Path, default=Path("tour.png"), metavar="FILE", help="default: %(default)s")
    args = parser.parse_args()
    if args.figure.suffix.lower() not in IMAGES:
        parser.error(f"--figure must end in one of {', '.join(IMAGES)}; got {args.figure}")
    if args.figure.is_dir() or not args.figure.parent.is_dir():
        parser.error(f"--figure must be a file in a folder that exists; got {args.figure}")
    if not os.access(args.figure if args.figure.exists() else args.figure.parent, os.W_OK):
        parser.error(f"--figure must be a file that can be written; got {args.figure}")
    return args


def find_card() -> Card:
    if not torch.cuda.is_available() or torch.version.hip is not None:
        raise Unavailable("PyTorch sees no NVIDIA GPU")
    if importlib.util.find_spec("triton") is None:
        raise Unavailable("Triton is not installed")
    found = torch.cuda.get_device_properties(0)
    if found.major < 8:
        raise Unavailable(f"the {found.name} is older")
    if found.total_memory < 7 * 2**30:  # a card reports a little less than it is sold with
        raise Unavailable(f"the {found.name} has less")
    return Card(found.name, torch.device("cuda", 0), 10 * found.major + found.minor, found.multi_processor_count)


def take(name: str, card: Card) -> Lesson:
    """Run one lesson. A wrong result raises; only what this card or this Triton lacks is skipped."""
    number = list(NAMES).index(name) + 1
    torch.manual_seed(0)
    try:
        module = importlib.import_module(f"lessons.{name}")
        return Lesson(number, NAMES[name], list(module.run(card)), module.USED_IN)
    except Unavailable as reason:
        return Lesson(number, NAMES[name], skipped=str(reason))


def save_figure(lessons: list[Lesson], title: str, path: Path) -> str:
    """Returns what to tell the user."""
    if not any(lesson.comparisons for lesson in lessons):
        return "Nothing was measured, so there is no figure."
    if importlib.util.find_spec("matplotlib") is None:
        return "For the figure, run `pip install matplotlib` and take the tour again."
    from lessons.figure import draw

    draw(lessons, title).savefig(path, dpi=120)
    return f"Saved {path}"


def main() -> None:
    args = parse()
    try:
        card = find_card()
    except Unavailable as reason:
        print(f"The tour needs Triton and an NVIDIA GPU, Ampere or newer, with 8 GiB of memory; {reason}.")
        return
    import triton

    title = f"{card.name}, torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{title}\nDevice time with a cleared L2 cache. Speed is against the first row of each comparison.")
    lessons = []
    for name in NAMES:
        if name in args.only:
            lessons.append(take(name, card))
            print(f"\n{describe(lessons[-1])}", flush=True)
    print(f"\n{save_figure(lessons, title, args.figure)}")


if __name__ == "__main__":
    main()
