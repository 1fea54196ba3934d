"""What records the ops that are applied to nodes, and its record of one call."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from stridewise.core.node import Node, Value
    from stridewise.core.op import Op

_next_order = itertools.count().__next__
_next_level = itertools.count(1).__next__  # Graphs are level 0.


class Recorder(ABC):
    """A graph, a trace or a gradient's tape. Of the recorders among an op's inputs, the highest level records."""

    level: int
    rebinds = True  # Whether `a += b` is just `a = a + b`. In a traced function it means what it does in NumPy.

    @abstractmethod
    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        """Apply `op`, giving one value or a tuple as the op does."""

    @abstractmethod
    def lift(self, array: Value, like: Node) -> Value:
        """`array` in a form that ops can combine with the unknown sizes of `like`."""

    def adopt(self, value: Value, like: Node) -> Value:
        """A new array as a node, so that one such as `like` can be assigned into it."""
        return value

    def is_fixed(self, node: Node) -> bool:
        """Whether `node` comes only from adopted arrays, so that as a plain array it loses nothing."""
        return False

    def unwrap(self, value: Any) -> Any:
        """What `value` stands for, if this recorder holds that; otherwise `value` itself."""
        return value

    def constant_value(self, node: Node) -> Any:
        """The array that `node` holds if it is a constant, and otherwise None."""
        return None

    def leaves(self) -> Sequence[Node]:
        """The nodes that it keeps and that no op computes."""
        return ()


class ScopedRecorder(Recorder):
    """It records during one `with` block. One that starts later is nested deeper, and so records first."""

    rebinds = False

    def __init__(self) -> None:
        self.level, self.finished = _next_level(), False

    def check_running(self, op: Op, call: str, hint: str = "") -> None:
        if self.finished and not CATCHING_UP.get():
            raise TypeError(
                f"{op.label}: got a traced value that outlived its call of {call}, as happens when the function "
                f"stores one in a list, a global or an attribute; return it instead{hint}"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: Any) -> None:
        self.finished = True
        # On `array[0] = node`, NumPy buries the node's refusal under an error about sequences.
        if type(error) is ValueError and isinstance(error.__cause__, NotConcrete):
            raise error.__cause__.with_traceback(traceback) from None


# The trace of the innermost branch or loop body. It records even the ops that read only nodes from outside it, which
# would otherwise be computed whether or not the body runs.
STAGING: ContextVar[Recorder | None] = ContextVar("stridewise_staging", default=None)


# A write that a function made may be applied only as its result is read, after its recorder has finished.
CATCHING_UP = ContextVar("stridewiseCATCHING_UP", default=False)


class NotConcrete(TypeError):
    """A node was asked to become a number or a plain array."""


class Call:
    """One application of an op; a leaf has none.

    `inputs` are the edges to follow backwards. `operands` and `results` are what the gradient rule
    sees: in a graph the nodes themselves, and on a tape the values that they stand for.
    """

    __slots__ = ("inputs", "op", "operands", "order", "results", "sized_by")

    def __init__(
        self, op: Op | None, inputs: Sequence[Value] = (), operands: Sequence[Value] = (), results: Sequence[Value] = ()
    ) -> None:
        self.op, self.inputs, self.operands, self.results = op, inputs, operands, results
        self.sized_by: Sequence[Node] = ()  # Results of the calls that decide the sizes in the op's attributes.
        self.order = _next_order()  # Inputs are made before their readers, so this sorts topologically.

    def remade(self, op: Op | None, inputs: Sequence[Value]) -> Call:
        """This call of a graph, now the latest, with another way to results of the same specs."""
        self.op, self.inputs, self.operands, self.order = op, tuple(inputs), tuple(inputs), _next_order()
        return self
