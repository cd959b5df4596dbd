"""The results as a figure: a panel of bars for each comparison, and another where memory was measured."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lessons.results import Lesson
from lessons.table import duration, size

_COLUMNS = 3


class Bar(NamedTuple):
    name: str
    length: float
    value: str


class Panel(NamedTuple):
    lesson: Lesson
    title: str
    bars: list[Bar]


def _panels(lesson: Lesson) -> Iterator[Panel]:
    for comparison in lesson.comparisons:
        times, peaks = [], []
        for row in comparison.rows:
            name = f"{row.name} ({row.note})" if row.note else row.name
            if row.seconds is None:
                times.append(Bar(name, 0, "skipped"))
            else:
                times.append(Bar(name, row.seconds, f"{duration(row.seconds)}, {comparison.speed(row):.2f}x"))
            if row.peak_bytes is not None:
                peaks.append(Bar(row.name, row.peak_bytes, size(row.peak_bytes)))
        yield Panel(lesson, comparison.title, times)
        if peaks:
            yield Panel(lesson, f"{comparison.title}: peak memory", peaks)


def _draw_panel(axes: Axes, panel: Panel, slots: int) -> None:
    """Each panel has its own scale, so the bars carry their values and there is no axis."""
    longest = max(bar.length for bar in panel.bars) or 1
    colour = f"C{panel.lesson.number - 1}"
    for place, bar in enumerate(panel.bars):
        axes.barh(place, bar.length / longest, height=0.4, color=colour if place else "0.65")
        axes.text(0, place - 0.24, bar.name, va="bottom", fontsize=9)
        axes.text(bar.length / longest + 0.02, place, bar.value, va="center", fontsize=9, fontweight="bold")
    axes.set(xlim=(0, 1.5), ylim=(slots - 0.5, -1.25))
    axes.set_title(f"{panel.lesson.number}. {panel.lesson.title}", loc="left", fontweight="bold", color=colour, pad=2)
    axes.text(0, -1.2, panel.title, va="top", fontsize=9, fontstyle="italic", color="0.3")
    axes.set_axis_off()


def draw(lessons: Sequence[Lesson], title: str) -> Figure:
    panels = [panel for lesson in lessons for panel in _panels(lesson)]
    lines = [panels[first : first + _COLUMNS] for first in range(0, len(panels), _COLUMNS)]
    slots = [max(len(panel.bars) for panel in line) for line in lines]
    heights = [count + 0.75 for count in slots]
    inches = 4 * max(len(lines[0]), 2), 0.8 + sum(0.45 * height + 0.35 for height in heights)
    figure = Figure(figsize=inches, layout="constrained")
    grid = figure.add_gridspec(len(lines), len(lines[0]), height_ratios=heights)
    for i, line in enumerate(lines):
        for j, panel in enumerate(line):
            _draw_panel(figure.add_subplot(grid[i, j]), panel, slots[i])
    figure.suptitle(f"{title}\nDevice time, and speed against the grey bar. Shorter is better.\n", fontsize=11)
    return figure
