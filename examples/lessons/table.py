"""A lesson's results as Markdown."""

from benchmarks.measure import markdown
from lessons.results import Comparison, Lesson, Row


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def size(count: float) -> str:
    return f"{count / 2**20:.0f} MiB"


def _cells(comparison: Comparison, row: Row) -> list[str]:
    title = comparison.title if row is comparison.rows[0] else ""
    if row.seconds is None:
        return [title, row.name, "skipped", "", row.note]
    notes = [row.note, "" if row.peak_bytes is None else f"peak {size(row.peak_bytes)}"]
    return [title, row.name, duration(row.seconds), f"{comparison.speed(row):.2f}x", ", ".join(filter(None, notes))]


def describe(lesson: Lesson) -> str:
    heading = f"{lesson.number}. {lesson.title}"
    if lesson.skipped:
        return f"{heading}\n\nSkipped: {lesson.skipped}."
    cells = [["Work", "Method", "Time", "Speed", "Note"]]
    cells += [_cells(comparison, row) for comparison in lesson.comparisons for row in comparison.rows]
    uses = [f"- {path}: {use}" for path, use in lesson.used_in.items()]
    return "\n".join([heading, "", markdown(cells), "", "In the library:", *uses])
