"""Tracing a function into a graph, and replaying that."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from stridewise.builder.conversion import cast
from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.nodes import GraphNode
from stridewise.compiler.ownership import overlaps_another
from stridewise.compiler.pipeline import Workspaces
from stridewise.compiler.runner import Runner
from stridewise.core.aliasing import Region, stands_for_scalar
from stridewise.core.dtypes import native_order
from stridewise.core.node import Node, alias_of, current
from stridewise.core.spec import Spec
from stridewise.core.values import as_array
from stridewise.transforms.contents import Contents, is_hashable, is_opaque, spelling
from stridewise.transforms.snapshots import Snapshots
from stridewise.transforms.tape import Traced
from stridewise.transforms.transformed import Transformed
from stridewise.transforms.trees import Structure, flatten

MAX_TRACES = 32
MAX_STATES = 4  # For one signature, how many states of its objects keep their traces.

_ARRAY_PROTOCOLS = ("__array__", "__dlpack__", "__array_interface__", "__array_struct__")

Parameters = ParamSpec("Parameters")

_tracing = ContextVar("stridewise_tracing", default=False)


class Write(NamedTuple):
    """A change in place to `region` of the array argument with this number."""

    argument: int
    region: Region


class Trace(NamedTuple):
    graph: GraphBuilder
    placeholders: list[GraphNode]
    outputs: list[GraphNode]  # The nodes among `returned`, and then a value for each of `writes`.
    returned: list[Any]  # The leaves of the result.
    structure: Structure
    writes: list[Write]
    contents: Contents | None  # What the objects among the arguments held.


class TracingGraph(GraphBuilder):
    rebinds = False


class ClosesOverTracedValue(Exception):
    """The function reads a value that an enclosing `vjp` follows, so a replay would lose its gradient."""


def jit(f: Callable[Parameters, Any]) -> Callable[Parameters, Any]:
    """A function that computes what `f` does, by tracing `f` once per signature and replaying the graph.

    The signature is the nesting of the arguments, each array's shape and dtype, and the value of all
    else: Python numbers, and what objects hold. Arrays that `f` closes over are copied when it is traced.
    """
    if not callable(f):
        raise TypeError(f"jit: f must be a function, but is a {type(f).__name__}")
    return Jitted(f)


class Jitted(Transformed):
    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f)
        self._workspaces: Workspaces = {}
        self._snapshots = Snapshots()
        self._traces: Callable[..., dict[Hashable, Trace]] = functools.lru_cache(MAX_TRACES)(lambda *signature: {})
        while isinstance(f, Transformed):
            f = f.f
        self._holders = () if is_opaque(f) else (f,)  # A model, or its method, is an argument too.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        if _tracing.get() or any(isinstance(leaf, Node) for leaf in leaves):
            return self.f(*args, **kwargs)  # Whatever is recording already must see the ops.
        arrays, holders, signature = [], [*self._holders], list[Any]()
        for leaf in leaves:
            if type(leaf) is np.ndarray or _is_array(leaf):
                arrays.append(array := as_array("jit", "an argument", leaf))
                spec = Spec(array.shape, native_order(array.dtype))
                signature.append(spec if array.shape else (spec, stands_for_scalar(leaf)))
            elif is_opaque(leaf):
                signature.append((type(leaf), spelling(leaf)))  # 1, 1.0 and True are equal.
            else:
                holders.append(leaf)
                signature.append(_identity(leaf))
        contents = Contents(holders, self._snapshots) if holders else None
        if contents and contents.arrays:
            signature += map(id, holders)  # Two unhashable models of one type must not displace each other.
        traces = self._traces(structure, *signature)
        trace = traces.get(contents and contents.key)
        if trace is None or not _same_arrays(trace.contents, contents):
            # Replaced weights do not come back, and their traces are large.
            if len(traces) >= MAX_STATES or not all(_same_arrays(old.contents, contents) for old in [*traces.values()]):
                traces.clear()
            try:
                trace = traces[contents and contents.key] = self._trace(structure, leaves, arrays, contents)
            except ClosesOverTracedValue:
                return self.f(*args, **kwargs)
        if trace.writes and any(overlaps_another(arrays[write.argument], arrays) for write in trace.writes):
            return self.f(*args, **kwargs)  # The trace takes the arguments to be separate arrays.
        return _replay(trace, arrays)

    def _trace(self, structure: Structure, given: list[Any], arrays: list[Any], contents: Contents | None) -> Trace:
        graph, leaves, placeholders = TracingGraph(), given.copy(), list[GraphNode]()
        paths = [*structure.children[0].paths("args"), *structure.children[1].paths("kwargs")]
        for position, array in zip([n for n, leaf in enumerate(given) if _is_array(leaf)], arrays, strict=True):
            node = graph.add_leaf("placeholder", paths[position], Spec(array.shape, native_order(array.dtype)))
            node.is_scalar, alias_of(node).memory.values = stands_for_scalar(given[position]), {}
            leaves[position] = node
            placeholders.append(node)
        args, kwargs = structure.build(leaves)
        token = _tracing.set(True)
        try:
            returned, result_structure = flatten(self.f(*args, **kwargs))
        finally:
            _tracing.reset(token)
        returned = list(map(current, returned))
        writes, written = _writes(placeholders)
        if any(isinstance(leaf, Node) and not isinstance(leaf, GraphNode) for leaf in (*returned, *written)):
            raise ClosesOverTracedValue
        returned = [graph.lift(leaf) if _is_array(leaf) else _plain_result(leaf) for leaf in returned]
        outputs = graph.find([leaf for leaf in (*returned, *written) if isinstance(leaf, GraphNode)], "jit")
        graph.runner = Runner(graph.updates, self._workspaces)  # One working memory serves every signature.
        return Trace(graph, placeholders, outputs, returned, result_structure, writes, contents)


def _replay(trace: Trace, arrays: Sequence[Any]) -> Any:
    feeds = {node: cast("jit", array, node.dtype) for node, array in zip(trace.placeholders, arrays, strict=True)}
    values = iter(trace.graph.runner(trace.outputs, feeds, False))
    result = trace.structure.build([next(values) if isinstance(leaf, Node) else leaf for leaf in trace.returned])
    for argument, region in trace.writes:
        target, is_exact = region.within(arrays[argument])
        if not is_exact:
            raise TypeError(
                "jit: the function changes in place a part of an argument that another array selects; "
                "write a = a + b instead of a += b, and return the new value"
            )
        value = next(values)
        if getattr(target.flags, "writeable", True):
            target[...] = value
    return result


def _writes(placeholders: Sequence[GraphNode]) -> tuple[list[Write], list[Node]]:
    """The changes that the function made to its arguments, and their values."""
    writes, values = [], []
    for number, node in enumerate(placeholders):
        for region, value in (alias_of(node).memory.values or {}).items():
            while isinstance(value, Traced) and value.recorder.finished:
                value = value.primal
            writes.append(Write(number, region))
            values.append(value)
    return writes, values


def _same_arrays(a: Contents | None, b: Contents | None) -> bool:
    return a is None or b is None or a.has_arrays_of(b)


def _is_array(leaf: Any) -> bool:
    """Whether ops take `leaf` as an array. A range, or another hashable sequence, may be meant as sizes or axes."""
    if isinstance(leaf, np.generic):
        return not isinstance(leaf, str)
    if is_opaque(leaf) or isinstance(leaf, type):
        return False
    for protocol in _ARRAY_PROTOCOLS:
        if hasattr(leaf, protocol):
            return True
    try:
        memoryview(leaf)
    except TypeError:
        is_sequence = hasattr(leaf, "__len__") and hasattr(leaf, "__getitem__") and not hasattr(leaf, "keys")
        return is_sequence and not is_hashable(leaf) and _holds_numbers(leaf)
    return True


def _holds_numbers(sequence: Any) -> bool:
    try:
        return np.asarray(sequence).dtype.kind in "biuf"
    except ValueError:  # It is ragged.
        return False


def _identity(value: Any) -> tuple[type, Any]:
    """What stands for an object in the signature, beside its contents."""
    if is_hashable(value):
        return type(value), value
    if hasattr(value, "__dict__") or dataclasses.is_dataclass(value):
        return type(value), None
    raise TypeError(
        f"jit: an argument of type {type(value).__name__} is neither an array nor hashable; "
        "pass its arrays in a dict, list or tuple, or close over it"
    )


def _plain_result(leaf: Any) -> Any:
    if any(isinstance(field, Node) for field in flatten(getattr(leaf, "__dict__", None))[0]):
        raise TypeError(
            f"jit: the function returned its arrays inside a {type(leaf).__name__}; "
            "return them in a dict, list, tuple or named tuple"
        )
    return leaf
