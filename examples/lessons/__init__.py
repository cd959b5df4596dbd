"""The lessons of `tour.py`. Each has `run(card)`, which yields its comparisons, and `USED_IN`, the library's files."""

import sys
from pathlib import Path

# The lessons are timed and tabulated by `benchmarks`, which is in the checkout and is not installed.
sys.path.insert(1, str(Path(__file__).resolve().parents[2]))

# Each lesson's module and title, in order.
NAMES = {
    "divergence": "Control divergence",
    "precision": "Low precision",
    "fusion": "Fusion",
    "recomputation": "Recomputation",
    "coalescing": "Coalescing",
    "banks": "Bank conflicts",
    "tiling": "Tiling",
}
