"""Functions and graphs on Dask arrays, block by block and without seams."""

import math
from collections.abc import Callable
from typing import Any

try:
    import dask.array as da
except ImportError as error:
    raise ImportError("stridewise.dask needs Dask: pip install 'stridewise[dask]'", name="dask") from error

from stridewise.builder.lowering import lower_for_feeds
from stridewise.builder.mode import ancestors
from stridewise.builder.nodes import cast
from stridewise.core.dtypes import is_float
from stridewise.core.messages import listing
from stridewise.core.node import Node, Value
from stridewise.core.values import as_numeric, spec_of
from stridewise.dask._stages import Stages
from stridewise.graph import Graph
from stridewise.ir.tracing import trace
from stridewise.transforms.trees import LEAF, flatten

__all__ = ["apply"]


def apply(f: Callable[..., Any] | Graph, x: Any, *others: Any) -> Any:
    """`f(x, *others)` as a lazy Dask array, equal to what `f` gives on the whole arrays whatever their chunks.

    `f` is traced, as by `jit`, and may return a nest of arrays. A graph runs in inference mode, with an array for each
    placeholder that it needs, and gives its output, or a dict of several.
    """
    if not isinstance(f, Graph) and not callable(f):
        raise TypeError(f"apply: f must be a function or a Graph, but is a {type(f).__name__}")
    arrays = [_lazy_input("apply", array) for array in (x, *others)]
    return _apply_graph(f, arrays) if isinstance(f, Graph) else apply_function("apply", f, arrays)


def apply_function(name: str, f: Callable[..., Any], given: list[Any]) -> Any:
    """The same for a function, with `name` in errors and in Dask's keys."""
    arrays, structure = [_lazy_input(name, array) for array in given], LEAF

    def flat_f(*inputs: Value) -> list[Value]:
        nonlocal structure
        results, structure = flatten(f(*inputs))
        return [as_numeric(name, "the function's result", result) for result in results]

    function, captured = trace(flat_f, list(map(spec_of, arrays)), ["x"] * len(arrays))
    if any(isinstance(value, Node) for value in captured):
        raise TypeError(f"{name}: a Dask array cannot be combined with a node of a graph, of grad or of jit")
    stages = Stages(name, function, [*arrays, *captured])
    return structure.build(map(stages.lazy, function.outputs))


def _apply_graph(graph: Graph, arrays: list[da.Array]) -> Any:
    if not (outputs := graph.default_outputs()):
        raise ValueError("apply: the graph computes nothing")
    needed = set(ancestors(outputs, False))
    placeholders = {name: node for name, node in graph.placeholders.items() if node.call in needed}
    if len(placeholders) != len(arrays):
        raise ValueError(f"apply: got {len(arrays)} arrays, but the graph's outputs need {listing(placeholders)}")
    feeds = {node: _fed(array, node) for node, array in zip(placeholders.values(), arrays, strict=True)}
    function, leaves = lower_for_feeds(outputs, feeds, training=False)
    stages = Stages("apply", function, [*feeds.values(), *(leaf.cell.array for leaf in leaves if leaf.cell)])
    results = list(map(stages.lazy, function.outputs))
    return results[0] if len(results) == 1 else {node.name: y for node, y in zip(outputs, results, strict=True)}


def _fed(array: da.Array, node: Any) -> da.Array:
    if array.dtype == node.dtype or is_float(node.dtype):
        return array.astype(node.dtype)
    return array.map_blocks(lambda chunk: cast("apply: the array", chunk, node.dtype), dtype=node.dtype)


def _lazy_input(name: str, value: Any) -> da.Array:
    if isinstance(value, Node):
        raise TypeError(f"{name}: the input must be an array, but is the node {value!r}")
    array = da.asanyarray(value)
    if any(map(math.isnan, array.shape)):
        raise ValueError(f"{name}: the array's chunks have unknown sizes; call its compute_chunk_sizes() first")
    as_numeric(name, "each chunk", array._meta)
    return array
