"""The lessons of `tour.py`. Each has `run(card)`, which yields its comparisons, and `USED_IN`, the library's files."""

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
