"""Placing an acyclic graph in rows, so that every edge runs downwards and through no box."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

GAP = 18
SWEEPS = 3
MOST_SPOTS = 200_000


@dataclass(eq=False)
class Spot:
    """A place in a row: a box, or with no width, a point on an edge that passes the row."""

    row: int
    width: float = 0
    x: float = 0  # Of its middle.
    above: list["Spot"] = field(default_factory=list)
    below: list["Spot"] = field(default_factory=list)


def lay_out(widths: Sequence[float], sources: Sequence[Sequence[int]]) -> tuple[list[Spot], list[list[Spot]]]:
    """A spot for each box, and the rows of all spots, from x = 0. A box's `sources` are earlier boxes."""
    boxes = [Spot(row, width) for row, width in zip(_row_numbers(sources), widths, strict=True)]
    rows: list[list[Spot]] = [[] for _ in range(max((box.row for box in boxes), default=-1) + 1)]
    trunks = [[box] for box in boxes]  # All the edges from one box share a line for as long as they can.
    spots = 0
    for box, numbers in zip(boxes, sources, strict=True):
        rows[box.row].append(box)
        for trunk in (trunks[number] for number in numbers):
            for passed in range(trunk[-1].row + 1, box.row):
                trunk.append(_link(trunk[-1], Spot(passed)))
                rows[passed].append(trunk[-1])
                spots += 1
            _link(trunk[box.row - 1 - trunk[0].row], box)
        if spots > MOST_SPOTS:
            raise ValueError("the graph has too many long edges to draw")
    for _ in range(SWEEPS):
        for row in reversed(rows):
            _place(row, [fmean(other.x for other in spot.below or [spot]) for spot in row])
        for row in rows:
            _place(row, [fmean(other.x for other in spot.above or spot.below or [spot]) for spot in row])
    left = min((spot.x - spot.width / 2 for row in rows for spot in row), default=0)
    for spot in (spot for row in rows for spot in row):
        spot.x -= left
    return boxes, rows


def _row_numbers(sources: Sequence[Sequence[int]]) -> list[int]:
    """Each box goes as low as its readers allow, which keeps a late input beside its reader."""
    numbers: list[int] = []
    for earlier in sources:
        numbers.append(max((numbers[source] + 1 for source in earlier), default=0))
    lowest: dict[int, int] = {}
    for box in reversed(range(len(numbers))):
        numbers[box] = lowest.get(box, numbers[box])
        for source in sources[box]:
            lowest[source] = min(lowest.get(source, len(numbers)), numbers[box] - 1)
    return numbers


def _link(upper: Spot, lower: Spot) -> Spot:
    upper.below.append(lower)
    lower.above.append(upper)
    return lower


def _place(row: list[Spot], wishes: Sequence[float]) -> None:
    """Sort a row by where its spots wish to be, and put them as near to that as they can go without touching."""
    ranked = sorted(zip(wishes, row, strict=True), key=lambda pair: pair[0])
    row[:] = [spot for _, spot in ranked]
    # Spots that would overlap merge into a run, which shifts as one, by the mean of its members' wishes.
    runs: list[tuple[float, list[Spot]]] = []
    packed = 0.0
    for wish, spot in ranked:
        spot.x, packed = packed + spot.width / 2, packed + spot.width + GAP
        shift, members = wish - spot.x, [spot]
        while runs and runs[-1][0] > shift:
            other, others = runs.pop()
            shift = (shift * len(members) + other * len(others)) / (len(members) + len(others))
            others += members
            members = others
        runs.append((shift, members))
    for shift, members in runs:
        for spot in members:
            spot.x += shift
