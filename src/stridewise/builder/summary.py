"""A graph as a table, for a terminal or a notebook."""

import html
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Self

from stridewise.builder.mode import ancestors
from stridewise.builder.nodes import GraphNode, Update
from stridewise.builder.tables import fixed_tables
from stridewise.core.dims import Shape, known
from stridewise.core.messages import listing
from stridewise.core.recorder import Call
from stridewise.ir.sizes import Substitution, bind_sizes, symbol_name

HEADINGS = ("name", "op", "shape", "dtype", "parameters", "flops", "inputs")
NUMERIC = ("parameters", "flops")
MAX_HTML_ROWS = 1000
MAX_SIZE_TEXT = 16
MAX_PADDED_WIDTH = 48  # One very long cell must not widen every row.


class Summary(str):
    """The table as text, which also shows itself as a table at a prompt and in a notebook."""

    rows: Sequence[Sequence[str]]
    totals: Sequence[str]

    @classmethod
    def of(cls, rows: Sequence[Sequence[str]], totals: Sequence[str]) -> Self:
        widths = [min(max(map(len, column)), MAX_PADDED_WIDTH) for column in zip(HEADINGS, *rows, strict=True)]
        aligners = [str.rjust if heading in NUMERIC else str.ljust for heading in HEADINGS]
        lines = [
            "  ".join(align(cell, width) for align, cell, width in zip(aligners, row, widths, strict=True)).rstrip()
            for row in (HEADINGS, ["-" * width for width in widths], *rows)
        ]
        summary = cls("\n".join([*lines, "", *totals]))
        summary.rows, summary.totals = rows, totals
        return summary

    __repr__ = str.__str__

    def _repr_html_(self) -> str:
        def line(tag: str, row: Sequence[str]) -> str:
            sides = ("right" if heading in NUMERIC else "left" for heading in HEADINGS)
            cells = zip(sides, map(html.escape, row), strict=True)
            return (
                "<tr>"
                + "".join(
                    f'<{tag} style="text-align:{side};white-space:pre-wrap">{text}</{tag}>' for side, text in cells
                )
                + "</tr>"
            )

        hidden = len(self.rows) - MAX_HTML_ROWS
        notes = [*([f"{hidden:,} more rows; print(graph.summary()) shows all"] if hidden > 0 else []), *self.totals]
        body = "\n".join(line("td", row) for row in self.rows[:MAX_HTML_ROWS])
        footer = "<br>".join(map(html.escape, notes))
        table = f"<table><thead>{line('th', HEADINGS)}</thead><tbody>\n{body}\n</tbody></table>"
        # Without these classes, a notebook typesets whatever stands between two dollar signs in a name.
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}\n<p>{footer}</p></div>'


class Entry(NamedTuple):
    node: GraphNode
    shape: Shape
    flops: int | None  # None while it depends on an unknown size.

    @property
    def op(self) -> str:
        return self.node.call.op.label if self.node.call.op else self.node.kind

    @property
    def parameters(self) -> int:
        return math.prod(known(self.shape)) if self.node.kind == "variable" else 0


class Survey(NamedTuple):
    """What a summary says, as data."""

    entries: Sequence[Entry]
    ops: int
    unlisted_ops: int
    trainable: int
    untrainable: int
    training: bool
    flops: int | None
    assumes_batch: bool
    tables: Sequence[GraphNode]  # Variables that do not look learnt.


def survey(
    calls: Sequence[Call],
    ends: Sequence[GraphNode],
    updates: Sequence[Update],
    training: bool,
    shapes: Mapping[GraphNode, Shape],
    presumed_weights: Collection[GraphNode],
) -> Survey:
    """Flops are those of `ends` in this mode, and of a batch of 1 unless `shapes` says otherwise."""
    nodes = [node for call in calls for node in call.results]
    given = bind_sizes(shapes)
    batches = (symbol_name(node.shape[0]) for node in nodes if node.kind == "placeholder" and node.ndim)
    assumed = {name: 1 for name in batches if name and name not in given}
    with_given, with_all = Substitution(given), Substitution(assumed | given)
    flops = {call: _flops(call, with_all) for call in calls if call.op is not None}

    live = ancestors(ends, training)
    bookkeeping = set(ancestors([update.value for update in updates], training=True))
    bookkeeping -= {*live, *ancestors(ends, not training)} if bookkeeping else set()
    read = {node for call in calls for node in call.inputs}
    hidden = {node for call in bookkeeping if call.op is not None for node in call.results if not node.is_named}
    entries = [
        Entry(node, with_given(node.shape), 0 if node.index else flops.get(node.call, 0))
        for node in nodes
        if node not in hidden and not (_is_literal(node) and node in read)
    ]

    elements: Counter[str] = Counter()
    for node in nodes:
        if node.cell is not None and not _is_literal(node):
            elements[node.kind] += math.prod(known(node.shape))
    counts = [flops[call] for call in live if call in flops]
    total = None if None in counts else sum(count or 0 for count in counts)
    other = elements["constant"] + elements["state"]
    tables = fixed_tables(node for node in nodes if node in presumed_weights)
    return Survey(entries, len(flops), len(hidden), elements["variable"], other, training, total, bool(assumed), tables)


def summarise(facts: Survey, how_to_give_sizes: str = "summary({name: shape})") -> Summary:
    if facts.flops is None:
        cost = f"unknown until sizes are given, as in {how_to_give_sizes}"
    else:
        cost = f"{facts.flops:,}" + (" for a batch of 1" if facts.assumes_batch else "")
    unlisted = f", of which {facts.unlisted_ops:,} update state and are not listed" if facts.unlisted_ops else ""
    totals = [
        f"ops: {facts.ops:,}{unlisted}",
        f"parameters: {facts.trainable:,} trainable, {facts.untrainable:,} other",
        f"flops in {'training' if facts.training else 'inference'} mode: {cost}",
    ]
    if facts.tables:
        totals.append(f"trainable, but probably fixed tables: {listing([node.name for node in facts.tables])}")
    return Summary.of(_rows(facts.entries), totals)


def _rows(entries: Sequence[Entry]) -> list[list[str]]:
    """A stored array is listed under the first node that reads it."""
    read = {source for entry in entries for source in entry.node.call.inputs}
    waiting = {entry.node: entry for entry in entries if entry.node.cell and entry.node in read}
    rows = []
    for entry in [entry for entry in entries if entry.node not in waiting]:
        rows.append(_row(entry))
        if entry.node is entry.node.call.results[-1]:
            rows += [_row(waiting.pop(source), "  ") for source in entry.node.call.inputs if source in waiting]
    return rows + [_row(entry) for entry in waiting.values()]


def _row(entry: Entry, indent: str = "") -> list[str]:
    node, shape, flops = entry
    sources = () if node.index else node.call.inputs
    cells = (
        indent + node.name,
        entry.op,
        shape_text(shape),
        str(node.dtype),
        f"{entry.parameters:,}" if node.kind == "variable" else "",
        "?" if flops is None else f"{flops:,}" if flops else "",
        ", ".join(str(source.value[()]) if _is_literal(source) else source.name for source in sources),
    )
    return [printable(cell) for cell in cells]


def shape_text(shape: Shape) -> str:
    """The shape, with a ? for an unknown size whose formula is too long to take in."""
    sizes = [text if len(text) <= MAX_SIZE_TEXT else "?" for text in map(str, shape)]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def printable(text: str) -> str:
    """`text` with escapes in place of the characters that a terminal would act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _is_literal(node: GraphNode) -> bool:
    """Whether `node` is a number written in an expression, which the table shows in its reader's row."""
    return node.kind == "constant" and not node.is_named and node.ndim == 0


def _flops(call: Call, substitution: Substitution) -> int | None:
    substitution.unbound.clear()
    op, specs = substitution(call.op), [substitution(node.spec) for node in call.inputs]
    try:
        return None if substitution.unbound else op.flops(*specs)
    except ValueError:
        return None  # The op cannot run on the assumed batch of 1.
