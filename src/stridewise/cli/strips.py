"""One axis's windows over its padded input: which cells to show, what each is, and the drawing for a terminal."""

from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from stridewise.cli.comparison import cells_past_end, tap_position
from stridewise.cli.terminal import counted, wrapped
from stridewise.core.window import Axis

MOST_WINDOWS = 12
FEWEST_CELLS = 7


class Mark(Enum):
    """What a cell of a strip shows, with its character and its meaning."""

    INPUT = "#", "input"
    UNREAD = "_", "input that no window reads"
    PADDING = ".", "padding"
    OVERHANG = "+", "ceil-mode overhang"
    TAP = "X", "tap on the input"
    EMPTY_TAP = "o", "tap outside it"
    SKIPPED = "-", "skipped by dilation"
    CUT = "~", "left out"
    BLANK = " ", ""


class Strip(NamedTuple):
    """The padded input in the first row, and a window in each of the others. None stands for what is left out."""

    title: str
    positions: Sequence[int | None]
    rows: Sequence[tuple[str, Sequence[Mark]]]


def strip(number: int, axis: Axis, most_cells: int) -> Strip:
    positions = shown_positions(axis, most_cells)
    rows = [("input", [Mark.CUT if position is None else cell_mark(axis, position) for position in positions])]
    most = MOST_WINDOWS
    if None in positions:
        # Beyond this many from either end, a window lies wholly in the part that is left out.
        most = min(most, 2 * max((most_cells // 2 - 1) // axis.stride, 1) + 1)
    for window in _both_ends(range(axis.out), most):
        rows.append(("...", []) if window is None else (f"out {window}", _window_marks(axis, window, positions)))
    title = (
        f"axis {number}: {counted(axis.size, 'cell')}, padding ({axis.before}, {axis.after}), "
        f"{counted(axis.out, 'window')}"
    )
    return Strip(title, positions, rows)


def shown_positions(axis: Axis, most: int) -> list[int | None]:
    return _both_ends(range(-axis.before, axis.size + max(axis.after, cells_past_end(axis))), most)


def cell_mark(axis: Axis, position: int) -> Mark:
    if position >= axis.size + axis.after:
        return Mark.OVERHANG
    if not 0 <= position < axis.size:
        return Mark.PADDING
    starts = (position + axis.before - tap * axis.dilation for tap in range(axis.kernel))
    is_read = any(start % axis.stride == 0 and 0 <= start // axis.stride < axis.out for start in starts)
    return Mark.INPUT if is_read else Mark.UNREAD


def tap_mark(axis: Axis, window: int, position: int) -> Mark:
    first = tap_position(axis, window, 0)
    if not first <= position <= tap_position(axis, window, axis.kernel - 1):
        return Mark.BLANK
    if (position - first) % axis.dilation:
        return Mark.SKIPPED
    return Mark.TAP if 0 <= position < axis.size else Mark.EMPTY_TAP


def marks_in(strips: Sequence[Strip]) -> list[Mark]:
    used = {mark for one in strips for _, marks in one.rows for mark in marks} - {Mark.BLANK}
    return [mark for mark in Mark if mark in used]


def as_text(axes: Sequence[Axis], width: int) -> Iterator[str]:
    """The lines of the drawing, in ASCII, which every terminal shows."""
    margin = len(f"  out {max(axis.out for axis in axes) - 1}  ")
    strips = [strip(number, axis, max((width - margin) // 2, FEWEST_CELLS)) for number, axis in enumerate(axes)]
    for number, (title, _, rows) in enumerate(strips):
        if axes[number] in axes[:number]:
            yield f"axis {number}: as axis {axes.index(axes[number])}\n"
            continue
        yield wrapped(title)
        for label, marks in rows:
            yield (f"  {label}".ljust(margin) + " ".join(mark.value[0] for mark in marks)).rstrip()
        yield ""
    # A key's words stay together on one line.
    keys = ["\N{MIDDLE DOT}".join(" ".join(mark.value).split()) for mark in marks_in(strips)]
    yield wrapped("   ".join(keys)).replace("\N{MIDDLE DOT}", " ")


def _window_marks(axis: Axis, window: int, positions: Sequence[int | None]) -> list[Mark]:
    marks = [Mark.BLANK if position is None else tap_mark(axis, window, position) for position in positions]
    if None in positions:
        cut = positions.index(None)
        left, right = positions[cut - 1] or 0, positions[cut + 1] or 0
        if tap_position(axis, window, 0) < right and tap_position(axis, window, axis.kernel - 1) > left:
            marks[cut] = Mark.CUT
    return marks


def _both_ends(items: range, most: int) -> list[int | None]:
    kept = (most - 1) // 2
    return list(items) if len(items) <= most else [*items[:kept], None, *items[-kept:]]
