"""Text that fits the terminal, and JSON."""

import json
import math
import os
import shutil
import sys
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from stridewise.builder.summary import printable
from stridewise.core.dims import Shape
from stridewise.core.messages import shortened

GAP = "  "
NARROWEST_COLUMN = 12
WIDEST_PADDING = 60  # One very long cell must not widen every row of a table that is not being fitted.


def terminal_width() -> int | None:
    """None for a pipe or a file, whose reader wants every character, unless COLUMNS says otherwise."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else None


def tell(message: str) -> None:
    """One line on standard error, where it does not disturb the results."""
    print(f"stridewise: {printable(message)}", file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def json_number(number: float) -> float | str:
    """JSON has no NaN or infinity, so these become "nan", "inf" and "-inf"."""
    return number if math.isfinite(number) else str(number)


def json_shape(shape: Shape) -> list[int | str]:
    return [size if isinstance(size, int) else str(size) for size in shape]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def wrapped(text: str, label: str = "") -> str:
    """`text` after `label`, and under itself if it needs more lines."""
    width = max(terminal_width() or sys.maxsize, len(label) + NARROWEST_COLUMN)
    indents: dict[str, Any] = {"initial_indent": label, "subsequent_indent": " " * len(label)}
    return textwrap.fill(printable(text), width, break_on_hyphens=False, **indents)


def table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], numeric: Collection[str] = (), spare: Sequence[str] = ()
) -> str:
    """Aligned columns. To fit a terminal, text is shortened and the `spare` columns are left out, in that order."""
    columns = {heading: [heading, *(printable(row[place]) for row in rows)] for place, heading in enumerate(headings)}
    widths = {heading: max(map(len, cells)) for heading, cells in columns.items()}
    if (room := terminal_width()) is None:
        widths = {heading: min(width, WIDEST_PADDING) for heading, width in widths.items()}
    else:
        widths = _fitted(widths, room, numeric, spare)
        columns = {heading: [shortened(cell, widths[heading]) for cell in columns[heading]] for heading in widths}
    padded = [
        [cell.rjust(width) if heading in numeric else cell.ljust(width) for cell in columns[heading]]
        for heading, width in widths.items()
    ]
    head, *body = (GAP.join(line).rstrip() for line in zip(*padded, strict=True))
    lines = [head, GAP.join("-" * width for width in widths.values()), *body]
    if left_out := [heading for heading in headings if heading not in widths]:
        lines.append(wrapped(f"(No room for: {', '.join(left_out)}. Widen the terminal, or pipe the output.)"))
    return "\n".join(lines)


def _fitted(widths: dict[str, int], room: int, numeric: Collection[str], spare: Sequence[str]) -> dict[str, int]:
    def capped(cap: int) -> dict[str, int]:
        return {heading: width if heading in numeric else min(width, cap) for heading, width in widths.items()}

    def fits(cap: int) -> bool:
        return sum(capped(cap).values()) + len(GAP) * (len(widths) - 1) <= room

    for heading in spare:
        if not fits(2 * NARROWEST_COLUMN):
            widths = {other: width for other, width in widths.items() if other != heading}
    return capped(next(filter(fits, range(room, NARROWEST_COLUMN, -1)), NARROWEST_COLUMN))
