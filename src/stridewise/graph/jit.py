"""Tracing a function into a graph, and replaying that."""

import functools
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec

from stridewise.core.dtypes import native_order
from stridewise.core.node import Node
from stridewise.core.spec import Spec
from stridewise.graph.arena import Arenas
from stridewise.graph.base import BaseGraph
from stridewise.graph.conversion import as_array, cast
from stridewise.graph.nodes import GraphNode
from stridewise.graph.runner import Runner
from stridewise.graph.trees import Structure, flatten

MAX_TRACES = 32

Parameters = ParamSpec("Parameters")

_tracing = ContextVar("stridewise_tracing", default=False)


class Static(NamedTuple):
    """An argument that is no array. It is part of the signature, and the function sees it as it is."""

    value: Hashable
    kind: type  # 1, 1.0 and True are equal,
    spelling: str  # and so are 0.0 and -0.0.


class Trace(NamedTuple):
    graph: BaseGraph
    placeholders: list[GraphNode]
    outputs: list[GraphNode]
    returned: list[Any]  # The leaves of the result, of which `outputs` are the nodes.
    structure: Structure


class ClosesOverTracedValue(Exception):
    """The function reads a value that an enclosing `vjp` follows, so a replay would lose its gradient."""


def jit(f: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """A function that computes what `f` does, by tracing `f` once per signature and replaying the graph.

    The signature is the nesting of the arguments, each array's shape and dtype, and the value of all
    else, Python numbers included. Arrays that `f` closes over are copied when it is traced.
    """
    if not callable(f):
        raise TypeError(f"jit: f must be a function, but is a {type(f).__name__}")
    trace_for = functools.lru_cache(MAX_TRACES)(functools.partial(_trace, f, Arenas()))

    @functools.wraps(f, updated=())
    def replay(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Any:
        leaves, structure = flatten((args, kwargs))
        if _tracing.get() or any(isinstance(leaf, Node) for leaf in leaves):
            return f(*args, **kwargs)  # Whatever is recording already must see the ops.
        arrays, signature = [], list[Spec | Static]()
        for leaf in leaves:
            if _is_array(leaf):
                arrays.append(array := as_array("jit", "an argument", leaf))
                signature.append(Spec(array.shape, native_order(array.dtype)))
            else:
                signature.append(_static(leaf))
        try:
            trace = trace_for(structure, tuple(signature))
        except ClosesOverTracedValue:
            return f(*args, **kwargs)
        feeds = {node: cast("jit", array, node.dtype) for node, array in zip(trace.placeholders, arrays, strict=True)}
        values = iter(trace.graph.runner(trace.outputs, feeds, False))
        return trace.structure.build([next(values) if isinstance(leaf, Node) else leaf for leaf in trace.returned])

    return replay


def _trace(f: Callable[..., Any], arenas: Arenas, structure: Structure, signature: tuple[Spec | Static, ...]) -> Trace:
    graph = BaseGraph()
    paths = [*structure.children[0].paths("args"), *structure.children[1].paths("kwargs")]
    leaves = [
        graph.add_leaf("placeholder", path, entry) if isinstance(entry, Spec) else entry.value
        for path, entry in zip(paths, signature, strict=True)
    ]
    args, kwargs = structure.build(leaves)
    token = _tracing.set(True)
    try:
        returned, result_structure = flatten(f(*args, **kwargs))
    finally:
        _tracing.reset(token)
    if any(isinstance(leaf, Node) and not isinstance(leaf, GraphNode) for leaf in returned):
        raise ClosesOverTracedValue
    returned = [graph.lift(leaf) if _is_array(leaf) else _plain_result(leaf) for leaf in returned]
    outputs = graph.find([leaf for leaf in returned if isinstance(leaf, GraphNode)], "jit")
    graph.runner = Runner(graph.updates, arenas)  # One working memory serves every signature.
    return Trace(graph, [leaf for leaf in leaves if isinstance(leaf, GraphNode)], outputs, returned, result_structure)


def _is_array(leaf: Any) -> bool:
    is_array_like = hasattr(leaf, "__array__") or hasattr(leaf, "__dlpack__")
    return is_array_like and not isinstance(leaf, type | str)  # np.float32 and np.str_ are no arrays.


def _static(value: Any) -> Static:
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"jit: an argument of type {type(value).__name__} is neither an array nor hashable; "
            "pass its arrays in a dict, list or tuple, or close over it"
        ) from None
    return Static(value, type(value), repr(value) if isinstance(value, float) else "")


def _plain_result(leaf: Any) -> Any:
    if any(isinstance(field, Node) for field in flatten(getattr(leaf, "__dict__", None))[0]):
        raise TypeError(
            f"jit: the function returned its arrays inside a {type(leaf).__name__}; "
            "return them in a dict, list, tuple or named tuple"
        )
    return leaf
