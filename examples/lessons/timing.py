"""Turning contenders into rows, by the benchmarks' method."""

from collections.abc import Mapping

from benchmarks import measure
from lessons.results import Row

_MILLISECONDS = 15  # for each contender in each round


def timed(works: Mapping[str, measure.Work], notes: Mapping[str, str] | None = None) -> list[Row]:
    """Device time of one call of each. They take turns, as CUDA graphs, with the L2 cache cleared before each call."""
    seconds = measure.kernel_seconds(works, _MILLISECONDS)
    return [Row(name, seconds[name], (notes or {}).get(name, "")) for name in works]
