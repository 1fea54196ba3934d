"""A graph as boxes and arrows, from its inputs at the top to its outputs at the bottom."""

import itertools
from collections.abc import Sequence

from stridewise.builder.nodes import GraphNode
from stridewise.builder.summary import Entry, printable, shape_text
from stridewise.cli import pictures
from stridewise.cli.layout import lay_out
from stridewise.cli.pictures import CHARACTER_WIDTH, FAINT, LINE_HEIGHT, MARGIN, Box, Picture, Text
from stridewise.core.messages import shortened
from stridewise.core.recorder import Call
from stridewise.core.window import Window

MOST_BOXES = 5000
LONGEST_LABEL = 40
MOST_WEIGHT_LINES = 4
INSET = 6
ROW_GAP = 28
ARROW = 5
CURVE_STEPS = 10


def draw_graph(entries: Sequence[Entry], outputs: Sequence[GraphNode]) -> Picture:
    """One box for each op and placeholder. Stored arrays are listed in the boxes that read them."""
    ends = {node.call for node in outputs}
    groups: dict[Call, list[Entry]] = {}
    for entry in entries:
        if entry.node.cell is None or entry.node.call in ends:
            groups.setdefault(entry.node.call, []).append(entry)
    if len(groups) > MOST_BOXES:
        raise ValueError(f"the graph has {len(groups):,} ops and inputs, but a drawing holds at most {MOST_BOXES:,}")

    numbers = {call: number for number, call in enumerate(groups)}
    labels = [_label(results, call in ends) for call, results in groups.items()]
    spots, rows = lay_out(
        [max(len(line.text) for line in label) * CHARACTER_WIDTH + 2 * INSET for label in labels],
        [sorted({numbers[node.call] for node in call.inputs if node.call in numbers}) for call in groups],
    )
    heights = {spot: len(label) * LINE_HEIGHT + 2 * INSET for spot, label in zip(spots, labels, strict=True)}
    depths = (max(heights.get(spot, 0) for spot in row) + ROW_GAP for row in rows)
    tops = list(itertools.accumulate(depths, initial=MARGIN))

    picture = Picture()
    for call, spot, label in zip(groups, spots, labels, strict=True):
        x, y = MARGIN + spot.x, tops[spot.row]
        picture.boxes.append(Box(x - spot.width / 2, y, spot.width, heights[spot], _fill(call, call in ends)))
        for number, line in enumerate(label, 1):
            picture.texts.append(line._replace(x=x, y=y + INSET + number * LINE_HEIGHT - 3))
        if spot.above:
            picture.lines.append([(x - 0.7 * ARROW, y - ARROW), (x, y), (x + 0.7 * ARROW, y - ARROW)])
    for upper in itertools.chain.from_iterable(rows):
        start, end = MARGIN + upper.x, tops[upper.row + 1]
        for lower in upper.below:
            bend = _curve(start, end - ROW_GAP, MARGIN + lower.x, end - ARROW)
            picture.lines.append([(start, tops[upper.row]), *bend, (MARGIN + lower.x, end)])
    return picture


def _label(results: Sequence[Entry], is_output: bool) -> list[Text]:
    first = results[0]
    call = first.node.call
    names = ", ".join(entry.node.name for entry in results)
    stored = [node for node in call.inputs if node.cell is not None]
    details = [_window_text(call), *map(_stored_text, stored[:MOST_WEIGHT_LINES])]
    if len(stored) > MOST_WEIGHT_LINES:
        details.append(f"and {len(stored) - MOST_WEIGHT_LINES} more")
    lines = [
        Text(0, 0, f"{first.op} (output)" if is_output else first.op, weight="bold"),
        Text(0, 0, names if first.node.is_named or is_output or call.op is None else ""),
        *(Text(0, 0, detail, colour=FAINT) for detail in details),
        *(Text(0, 0, f"{entry.node.dtype} {shape_text(entry.shape)}") for entry in results[:MOST_WEIGHT_LINES]),
    ]
    return [
        line._replace(text=shortened(printable(line.text), LONGEST_LABEL), anchor="middle")
        for line in lines
        if line.text
    ]


def _window_text(call: Call) -> str:
    window = getattr(call.op, "window", None)
    if not isinstance(window, Window):
        return ""
    steps = {"stride": window.stride, "dilation": window.dilation}
    shown = {"kernel": window.kernel} | {name: values for name, values in steps.items() if max(values) > 1}
    return ", ".join(f"{name} {'x'.join(map(str, values))}" for name, values in shown.items())


def _stored_text(node: GraphNode) -> str:
    if node.ndim == 0 and node.kind == "constant":
        return f"constant {float(node.value):g}"
    return f"{shortened(node.name, LONGEST_LABEL // 2)} {node.shape}"


def _fill(call: Call, is_output: bool) -> str:
    if is_output:
        return pictures.ORANGE
    if call.op is None:
        return pictures.GREEN
    if any(node.kind == "variable" for node in call.inputs):
        return pictures.BLUE
    return pictures.PURPLE if hasattr(call.op, "window") else pictures.GREY


def _curve(x0: float, y0: float, x1: float, y1: float) -> list[tuple[float, float]]:
    """Points of a bend that leaves and arrives heading down."""
    shares = [step / CURVE_STEPS for step in range(CURVE_STEPS + 1)] if abs(x1 - x0) > 0.5 else []
    return [(x0 + (x1 - x0) * t * t * (3 - 2 * t), y0 + (y1 - y0) * t) for t in shares]
