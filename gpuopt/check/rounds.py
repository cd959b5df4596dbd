"""Timing several contenders fairly, for the self-check and the benchmarks."""

import statistics
from collections.abc import Callable, Mapping
from typing import TypeVar

Key = TypeVar("Key")
Work = TypeVar("Work")
ROUNDS = 5


def interleaved(works: Mapping[Key, Work], measure: Callable[[Work], float], rounds: int = ROUNDS) -> dict[Key, float]:
    """Each one's median over rounds that take them in turn, since a card's clock falls as it warms.

    Each round starts one further on, so that none always follows the same neighbour.
    """
    keys = list(works)
    times: dict[Key, list[float]] = {key: [] for key in keys}
    for turn in range(rounds):
        for key in keys[turn % len(keys) :] + keys[: turn % len(keys)]:
            times[key].append(measure(works[key]))
    return {key: statistics.median(found) for key, found in times.items()}
