"""From some nodes of a graph to a `Function`, and running that."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from stridewise.builder.mode import chosen_for_gradient, chosen_input, triggered
from stridewise.builder.nodes import GraphNode, Update
from stridewise.compiler.cell import Cell
from stridewise.compiler.executables import MAX_PLANS, Executable
from stridewise.compiler.program import Computation, Program, UnboundSize, specialise
from stridewise.compiler.runner import Runner
from stridewise.core.backend import Array
from stridewise.core.messages import listing, quoted, shortened
from stridewise.ir.function import Function
from stridewise.ir.sizes import symbol_name
from stridewise.ir.tracing import Extracted, extract

Key: TypeAlias = tuple[GraphNode, ...]


def lower(
    outputs: Sequence[GraphNode], fed: Iterable[GraphNode], training: bool, for_gradient: bool = False
) -> Extracted:
    """The function for `outputs` in one mode. It takes each of `fed`, needed or not, and then the stored arrays."""
    lowered = extract(
        list(fed), outputs, chosen_for_gradient if for_gradient else functools.partial(chosen_input, training)
    )
    if missing := [leaf for leaf in lowered.leaves if leaf.kind == "placeholder"]:
        wanted = ", ".join(f"{quoted(node.name)} ({node.dtype} {node.shape})" for node in missing)
        raise ValueError(
            f"no feed for placeholder {shortened(wanted)}, which {listing([node.name for node in outputs])} cannot "
            f"do without; add it to the feeds, as in {{{quoted(missing[0].name)}: array}}"
        )
    return lowered


def stored_in(leaves: Iterable[GraphNode]) -> list[Array | Cell]:
    """What a `Computation` takes for these."""
    return [leaf.cell.array if leaf.kind == "constant" else leaf.cell for leaf in leaves if leaf.cell]


def lower_for_feeds(
    outputs: Sequence[GraphNode], feeds: Mapping[GraphNode, Array], training: bool
) -> tuple[Function, list[GraphNode]]:
    """The function and the leaves of `lower`, with every size known. Feeds that do not fit are refused."""
    function, leaves, _ = lower(outputs, feeds, training)
    try:
        program = specialise(Program.of(Computation(function, stored_in(leaves))), [x.shape for x in feeds.values()])
    except UnboundSize as error:
        placeholders = outputs[0].graph.placeholders.items()
        setters = [name for name, node in placeholders if error.symbols & set(map(symbol_name, node.shape))]
        raise ValueError(f"{error}; add a feed for one of these placeholders: {listing(setters)}") from None
    return dataclasses.replace(function, specs=tuple(program.specs), steps=tuple(program.steps)), leaves


class Run(NamedTuple):
    computation: Computation  # It gives the outputs, and then a value for each update.
    updates: Sequence[Update]


class GraphRunner:
    """What one graph has compiled. The graph takes a new runner when a constant, a kind or its updates change."""

    def __init__(self, updates: Sequence[Update], weight_gradients: set[GraphNode]) -> None:
        self.compiled = Runner()
        self._run_for = functools.lru_cache(MAX_PLANS)(functools.partial(_run_for, updates, weight_gradients))

    def __call__(self, outputs: Sequence[GraphNode], feeds: Mapping[GraphNode, Array], training: bool) -> list[Array]:
        """The values of `outputs`. Each feed already has its placeholder's dtype."""
        computation, updates = self._run_for(tuple(outputs), tuple(feeds), training)
        try:
            results = self.compiled(computation, list(feeds.values()))
        except ValueError:
            # If the feeds are at fault, say so with what the graph knows, and with its names as they are now.
            try:
                lower_for_feeds([*outputs, *(update.value for update in updates)], feeds, training)
            except ValueError as error:
                raise error from None
            raise
        for update, value in zip(updates, results[len(outputs) :], strict=True):
            update.state.take_over(value)
        return results[: len(outputs)]

    def executable(self, outputs: Sequence[GraphNode], feeds: Mapping[GraphNode, Array], training: bool) -> Executable:
        computation, _ = self._run_for(tuple(outputs), tuple(feeds), training)
        return self.compiled.executable(computation, list(feeds.values()))


def _run_for(
    updates: Sequence[Update], weight_gradients: set[GraphNode], outputs: Key, fed: Key, training: bool
) -> Run:
    updates = triggered(updates, outputs) if training else []
    function, leaves, slots = lower([*outputs, *(update.value for update in updates)], fed, training)
    trains = training or not weight_gradients.isdisjoint(slots)
    return Run(Computation(function, stored_in(leaves), trains), updates)
