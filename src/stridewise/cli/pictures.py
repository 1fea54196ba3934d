"""Pictures of boxes, lines and text: as SVG by themselves, and as PNG or PDF through Matplotlib."""

import html
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stridewise.builder.summary import printable
from stridewise.cli.options import suffix
from stridewise.storage.files import write_atomically

SUFFIXES = (".svg", ".png", ".pdf")

# Lengths are in points, from the top left. Text is monospaced, so that its width is known without a font.
FONT_SIZE = 11
CHARACTER_WIDTH = 0.61 * FONT_SIZE
LINE_HEIGHT = 14
MARGIN = 16
MOST_PIXELS = 80_000_000

INK, FAINT, RULE = "#1f2933", "#616e7c", "#9aa5b1"
WHITE, GREY, BLUE, ORANGE, GREEN, PURPLE = "#ffffff", "#e4e7eb", "#cfe3fa", "#fde0b8", "#d3f0d8", "#e5d9f7"
DEEP_BLUE, DEEP_ORANGE = "#2a6fbb", "#e8890c"


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    fill: str
    edge: str = RULE


class Text(NamedTuple):
    x: float
    y: float  # Of the baseline.
    text: str
    anchor: Literal["start", "middle", "end"] = "start"
    colour: str = INK
    weight: Literal["normal", "bold"] = "normal"

    @property
    def right(self) -> float:
        return self.x + len(self.text) * CHARACTER_WIDTH * {"start": 1, "middle": 0.5, "end": 0}[self.anchor]


@dataclass
class Picture:
    """Lines lie under boxes, and boxes under text."""

    lines: list[Sequence[tuple[float, float]]] = field(default_factory=list)
    boxes: list[Box] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)

    def save(self, path: str) -> None:
        write_atomically(path, self._svg().encode() if suffix(path) == ".svg" else self._rendered(suffix(path)[1:]))

    def _extent(self) -> tuple[int, int]:
        corners = [
            *(point for line in self.lines for point in line),
            *((box.x + box.width, box.y + box.height) for box in self.boxes),
            *((text.right, text.y) for text in self.texts),
        ]
        right, bottom = (max(values) for values in zip((0, 0), *corners, strict=True))
        return math.ceil(right) + MARGIN, math.ceil(bottom) + MARGIN

    def _svg(self) -> str:
        width, height = self._extent()
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}pt" height="{height}pt" '
            f'viewBox="0 0 {width} {height}" font-family="DejaVu Sans Mono, Menlo, monospace" font-size="{FONT_SIZE}">',
            f'<rect width="{width}" height="{height}" fill="{WHITE}"/>',
        ]
        for line in self.lines:
            points = " ".join(f"{x:.1f},{y:.1f}" for x, y in line)
            parts.append(f'<polyline points="{points}" fill="none" stroke="{FAINT}"/>')
        for x, y, across, down, fill, edge in self.boxes:
            place = f'x="{x:.1f}" y="{y:.1f}" width="{across:.1f}" height="{down:.1f}"'
            parts.append(f'<rect {place} fill="{fill}" stroke="{edge}"/>')
        for x, y, text, anchor, colour, weight in self.texts:
            parts.append(
                f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}" font-weight="{weight}">'
                f"{html.escape(printable(text))}</text>"
            )
        return "\n".join([*parts, "</svg>\n"])

    def _rendered(self, kind: str) -> bytes:
        try:
            import matplotlib
            from matplotlib.collections import LineCollection, PatchCollection
            from matplotlib.figure import Figure
            from matplotlib.patches import Rectangle
        except ImportError:
            raise ImportError(
                f"a .{kind} picture needs Matplotlib: pip install 'stridewise[plot]', or ask for a .svg file"
            ) from None
        width, height = self._extent()
        if kind == "png" and width * height > MOST_PIXELS:
            raise ValueError(f"the picture is {width:,} by {height:,} points, too large for PNG; ask for a .svg file")
        # Whatever a matplotlibrc says, a name is never read as TeX.
        with matplotlib.rc_context({"text.usetex": False, "text.parse_math": False, "savefig.bbox": "standard"}):
            figure = Figure(figsize=(width / 72, height / 72), facecolor=WHITE)
            axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
            axes.set_axis_off()
            axes.add_collection(LineCollection(self.lines, colors=FAINT, linewidths=1, zorder=0))
            patches = [Rectangle(box[:2], *box[2:4], facecolor=box.fill, edgecolor=box.edge) for box in self.boxes]
            axes.add_collection(PatchCollection(patches, match_original=True))
            for x, y, text, anchor, colour, weight in self.texts:
                side = {"start": "left", "middle": "center", "end": "right"}[anchor]
                axes.text(x, y, printable(text), ha=side, c=colour, weight=weight, size=FONT_SIZE, family="monospace")
            buffer = io.BytesIO()
            figure.savefig(buffer, format=kind, dpi=72 * min(1.5, math.sqrt(MOST_PIXELS / (width * height))))
        return buffer.getvalue()
