"""What a lesson is given, and what it hands back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch


class Unavailable(Exception):
    """This machine lacks something. The message says what."""


@dataclass(frozen=True)
class Card:
    name: str
    device: torch.device
    capability: int  # 90 for sm_90
    sms: int


@dataclass(frozen=True)
class Row:
    name: str
    seconds: float | None  # None if it was skipped, and then the note says why
    note: str = ""
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Comparison:
    """Ways to get one result. The first is the one that the others are measured against."""

    title: str
    rows: Sequence[Row]

    def speed(self, row: Row) -> float:
        assert self.rows[0].seconds is not None and row.seconds is not None
        return self.rows[0].seconds / row.seconds


@dataclass(frozen=True)
class Lesson:
    number: int
    title: str
    comparisons: Sequence[Comparison] = ()
    used_in: Mapping[str, str] = field(default_factory=dict)  # a path in the checkout, and what it does there
    skipped: str = ""  # the reason
