"""The nodes of a graph, and the conversion of what is fed or assigned to them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

import numpy as np

from stridewise.compiler.cell import Cell
from stridewise.core.backend import Array, device_of
from stridewise.core.dtypes import DType, is_complex, is_differentiable, is_inexact
from stridewise.core.messages import quoted, shortened
from stridewise.core.node import Node
from stridewise.core.recorder import Call
from stridewise.core.spec import Spec
from stridewise.core.values import FOR_COMPLEX, as_array

# Optimisers train variables. State changes by the graph's updates, as running statistics do.
Kind: TypeAlias = Literal["placeholder", "variable", "constant", "state", "result"]


class GraphNode(Node):
    """A named value of a graph. It behaves as an array does, but records what is done to it."""

    __slots__ = ("_kind", "_name", "_twin", "cell", "is_named")

    _name: str  # The graph's `Names` sets this, and `is_named`.
    is_named: bool  # False while the name is an automatic one.

    def __init__(self, graph: Any, call: Call, index: int, spec: Spec, kind: Kind, cell: Cell | None) -> None:
        super().__init__(graph, call, index, spec)
        self._name, self._kind, self.cell = "", kind, cell

    @property
    def recorder(self) -> Any:
        """The graph, or once nobody else holds that, its twin."""
        graph = self._twin._original()
        return self._twin if graph is None else graph

    @recorder.setter
    def recorder(self, graph: Any) -> None:
        self._twin: Any = graph._twin

    @property
    def graph(self) -> Any:
        """The `Graph` that holds this node."""
        return self.recorder

    @property
    def name(self) -> str:
        """The node's name, which is unique in its graph."""
        return self._name

    @property
    def kind(self) -> Kind:
        """One of "placeholder", "variable", "constant", "state" and "result"."""
        return self._kind

    def named(self, name: str) -> GraphNode:
        """Rename this node, within the current scope, and return it."""
        self.graph.names.give(self, name)
        return self

    def eval(self, feeds: Mapping[Any, Any] | None = None, *, training: bool | None = None) -> Array:
        """This node's value, as `Graph.run` computes it."""
        return self.graph.run(feeds, [self], training=training)[self._name]

    @property
    def value(self) -> Array:
        """The stored array, read-only. Assigning copies an array of the same shape, in the node's dtype."""
        array = self._stored().array
        # Unlike its owner, a view of a read-only array cannot be made writable again.
        return array.view()

    @value.setter
    def value(self, value: Any) -> None:
        self._stored()
        array = as_array(f"{self._kind} {quoted(self._name)}", "the value", value)
        if array.shape != self.shape:
            raise ValueError(
                f"{self._kind} {quoted(self._name)} has shape {self.shape}, but the value has shape {array.shape}; "
                "reshape the value, or make a new node"
            )
        self.take_over(private_copy(f"the value of {quoted(self._name)}", array, self.dtype))

    def take_over(self, array: Array) -> None:
        """Store, without a copy, an array of the right shape and dtype that nobody else holds."""
        cell = self._stored()
        moved = device_of(array) != device_of(cell.array)
        cell.replace(array)
        if moved or self._kind == "constant":
            self.graph.forget_plans()

    def freeze(self) -> GraphNode:
        """Turn a variable into a constant, which training leaves alone, and return it."""
        return self._become("constant", "freeze")

    def unfreeze(self) -> GraphNode:
        """Turn a float constant into a variable, and return it."""
        if not is_differentiable(self.dtype):
            raise TypeError(f"unfreeze: {quoted(self._name)} has dtype {self.dtype}, but only floats can be trained")
        return self._become("variable", "unfreeze")

    def _become(self, kind: Kind, action: str) -> GraphNode:
        if self._kind not in ("variable", "constant"):
            raise TypeError(f"{action}: {self!r} is neither a variable nor a constant; pick one from graph.variables")
        self._kind = kind
        self.graph.presumed_weights.discard(self)
        self.graph.forget_plans()
        return self

    def _stored(self) -> Cell:
        if self.cell is None:
            fix = "pass its array in the feeds" if self._kind == "placeholder" else "compute it with .eval(feeds)"
            raise AttributeError(f"{self!r} stores no value; {fix}")
        return self.cell

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"node {quoted(self._name)} has no value while a graph is being built, so `if`, `while`, `and` and `or` "
            "cannot test it; choose with np.where(condition, a, b), test node.eval(feeds), or write `node is not None`"
        )

    def __repr__(self) -> str:
        label = self.call.op.label if self.call.op else self._kind
        return f"<{label} {quoted(self._name)}: {self.dtype} {shortened(str(self.shape))}>"


class Update(NamedTuple):
    """After a run in training mode that computes `trigger`, `state` takes the value of `value`."""

    state: GraphNode
    value: GraphNode
    trigger: GraphNode


def cast_feeds(feeds: Mapping[GraphNode, Array]) -> dict[GraphNode, Array]:
    return {node: cast(f"the feed for {quoted(node.name)}", array, node.dtype) for node, array in feeds.items()}


def cast(what: str, array: Array, dtype: DType) -> Array:
    """`array` in `dtype`. A float may be rounded, but an integer type must hold every value exactly."""
    if array.dtype == dtype:
        return array
    if is_complex(array.dtype) and not is_complex(dtype):
        raise TypeError(f"{what} has dtype {array.dtype}, but the declared dtype is {dtype}; {FOR_COMPLEX}")
    if is_inexact(dtype) or np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    if (lost := converted != array).any():
        raise ValueError(
            f"{what} holds {array[lost][0]}, which the declared dtype {dtype} cannot hold; "
            "convert the array yourself, or declare another dtype"
        )
    return converted


def private_copy(what: str, array: Array, dtype: DType) -> Array:
    converted = cast(what, array, dtype)
    return converted.copy(order="C") if converted is array or not converted.flags.c_contiguous else converted
