"""Values that a loss gathers from the whole batch, such as the sum of weights that divides a weighted mean.

A rank sees only its part of a batch, so it is given these. They depend on the data alone, and are cheap.
"""

from collections.abc import Iterable, Sequence

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.mode import ancestors, live_inputs
from stridewise.builder.nodes import GraphNode
from stridewise.core.dims import Size
from stridewise.core.dtypes import is_float
from stridewise.core.messages import quoted
from stridewise.core.recorder import Call
from stridewise.ir.sizes import symbols_in
from stridewise.ops.array.casts import Cast
from stridewise.ops.math.elementwise import Elementwise
from stridewise.ops.math.reduce import Reduce

# With a constant, these keep a divisor away from zero, and it is still a sum.
GUARDS = (Elementwise("add"), Elementwise("maximum"))


def batch_totals(graph: GraphBuilder, figures: Sequence[GraphNode], training: bool) -> dict[GraphNode, bool]:
    """The floats that `figures` reduce over the batch from data alone, each with whether it is a sum.

    The first figure is the loss. It is refused if it divides by any other total of the batch.
    """
    batch = _symbols(node.shape[0] for node in graph.placeholders.values() if node.ndim)
    calls = ancestors(figures, training)
    per_example = {node for call in calls for node in call.results if not batch.isdisjoint(_symbols(node.shape))}
    learned: set[GraphNode] = set()
    totals: dict[GraphNode, bool] = {}
    local: set[GraphNode] = set()  # What a rank would gather from its own part, and no total stands in for.
    for call in calls:
        node, inputs = call.results[0], live_inputs(call, training)
        if node.kind in ("variable", "state") or not learned.isdisjoint(inputs):
            learned.update(call.results)
        if node in per_example:
            continue
        if node not in learned and not _symbols(node.shape):
            if isinstance(call.op, Reduce) and inputs[0] in per_example:
                totals[node] = call.op.function == "sum"
            elif _keeps_a_sum(call, totals):
                totals[node] = True
        if node not in totals and any(value in per_example or value in local for value in inputs):
            local.update(call.results)
    for call in ancestors(figures[:1], training):
        if call.op == Elementwise("divide") and call.inputs[1] in local and call.inputs[0] not in per_example:
            raise ValueError(
                f"fit: the loss {quoted(figures[0].name)} divides by {quoted(call.inputs[1].name)}, which each rank "
                "would gather from its own part of a batch; between ranks, such a divisor must be a sum, a mean or "
                "a count that depends on no variable"
            )
    return {node: is_sum for node, is_sum in totals.items() if is_float(node.dtype)}


def _keeps_a_sum(call: Call, totals: dict[GraphNode, bool]) -> bool:
    varying = [node for node in call.inputs if node.kind != "constant"]
    is_guard = isinstance(call.op, Cast) or call.op in GUARDS
    return is_guard and len(varying) == 1 and totals.get(varying[0], False)


def _symbols(sizes: Iterable[Size]) -> set[str]:
    return {name for size in sizes for name in symbols_in(size)}
