"""Windows over their padded input as a picture: a strip for each axis, and for an image, the plane as well."""

from collections.abc import Sequence

from stridewise.cli import pictures
from stridewise.cli.pictures import CHARACTER_WIDTH, FAINT, LINE_HEIGHT, MARGIN, Box, Picture, Text
from stridewise.cli.strips import Mark, Strip, cell_mark, marks_in, shown_positions, strip, tap_mark
from stridewise.core.window import Axis

CELL = 18
MOST_STRIP_CELLS = 41
MOST_PLANE_CELLS = 21
SECTION_GAP = 2 * LINE_HEIGHT

FILLS = {
    Mark.INPUT: pictures.BLUE,
    Mark.UNREAD: pictures.RULE,
    Mark.PADDING: pictures.ORANGE,
    Mark.OVERHANG: pictures.PURPLE,
    Mark.TAP: pictures.DEEP_BLUE,
    Mark.EMPTY_TAP: pictures.DEEP_ORANGE,
    Mark.SKIPPED: pictures.WHITE,
}

# A cell of the plane is what the first of these says, that it is along either axis.
PRECEDENCE = (Mark.OVERHANG, Mark.PADDING, Mark.UNREAD, Mark.INPUT)


def draw_windows(title: str, axes: Sequence[Axis]) -> Picture:
    picture = Picture(texts=[Text(MARGIN, MARGIN + LINE_HEIGHT, title, weight="bold")])
    y: float = MARGIN + LINE_HEIGHT + SECTION_GAP
    if len(axes) == 2:
        y = _draw_planes(picture, y, *axes)
    strips = [strip(number, axis, MOST_STRIP_CELLS) for number, axis in enumerate(axes)]
    for axis, one in zip(axes, strips, strict=True):
        y = _draw_strip(picture, y, axis, one)
    x: float = MARGIN
    for mark in marks_in(strips):
        _draw_cell(picture, x, y - LINE_HEIGHT, mark)
        picture.texts.append(Text(x + CELL + 6, y - 1, mark.value[1], colour=FAINT))
        x = picture.texts[-1].right + CELL
    return picture


def _draw_strip(picture: Picture, y: float, axis: Axis, one: Strip) -> float:
    picture.texts.append(Text(MARGIN, y, one.title))
    left = MARGIN + (max(len(label) for label, _ in one.rows) + 1) * CHARACTER_WIDTH
    y += LINE_HEIGHT + 4
    for column, position in enumerate(one.positions):
        if position in (0, axis.size - 1):
            picture.texts.append(Text(left + (column + 0.5) * CELL, y, str(position), "middle", FAINT))
    y += 4
    for label, marks in one.rows:
        picture.texts.append(Text(MARGIN, y + CELL - 5, label, colour=FAINT))
        for column, mark in enumerate(marks):
            _draw_cell(picture, left + column * CELL, y, mark)
        y += CELL + 3
    return y + SECTION_GAP


def _draw_planes(picture: Picture, y: float, down: Axis, across: Axis) -> float:
    """The padded image under its first window, and under its last."""
    rows, columns = (
        [None if position is None else (position, cell_mark(axis, position)) for position in shown]
        for axis, shown in ((axis, shown_positions(axis, MOST_PLANE_CELLS)) for axis in (down, across))
    )
    left: float = MARGIN
    for name, window in (("first", (0, 0)), ("last", (down.out - 1, across.out - 1))):
        picture.texts.append(caption := Text(left, y, f"{name} window, out {window}"))
        for i, row in enumerate(rows):
            for j, column in enumerate(columns):
                if row is None or column is None:
                    mark = Mark.CUT
                else:
                    taps = {tap_mark(down, window[0], row[0]), tap_mark(across, window[1], column[0])}
                    if taps <= {Mark.TAP, Mark.EMPTY_TAP}:
                        mark = Mark.EMPTY_TAP if Mark.EMPTY_TAP in taps else Mark.TAP
                    else:
                        mark = min(row[1], column[1], key=PRECEDENCE.index)
                _draw_cell(picture, left + j * CELL, y + 8 + i * CELL, mark)
        left = max(left + len(columns) * CELL, caption.right) + SECTION_GAP
    return y + 8 + len(rows) * CELL + SECTION_GAP


def _draw_cell(picture: Picture, x: float, y: float, mark: Mark) -> None:
    if mark in FILLS:
        picture.boxes.append(Box(x, y, CELL, CELL, FILLS[mark], FAINT))
    elif mark is Mark.CUT:
        picture.texts.append(Text(x + CELL / 2, y + CELL - 5, mark.value[0], "middle", FAINT))
