"""Making a `Function`, from Python code or from recorded nodes."""

import itertools
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from stridewise.core.messages import quoted, shortened
from stridewise.core.node import Node, Value, current, detached
from stridewise.core.op import Op, as_tuple, inferred_specs
from stridewise.core.recorder import STAGING, Call, Recorder, ScopedRecorder
from stridewise.core.spec import Spec
from stridewise.core.values import spec_of
from stridewise.ir.function import Function, Step, with_plain_symbols
from stridewise.ir.sizes import SizeSources


class Closure(NamedTuple):
    function: Function
    captured: list[Value]  # What its last inputs stand for.


def trace(
    f: Callable[..., Iterable[Value]], specs: Sequence[Spec], names: Iterable[str] = (), stages: bool = False
) -> Closure:
    """The function that `f` computes from values of these specs. `f` returns a sequence of values.

    Whatever else its results depend on is captured as it was when read: an array as a copy, and a node of an enclosing
    graph, tape or trace as a node. So `evaluate(function, [*arguments, *captured])` does what `f(*arguments)` did.
    With `stages`, an op that reads only such nodes is a step too, as the body of a branch or a loop needs.
    """
    with Tracing() as tracing, staged_by(tracing if stages else STAGING.get()):
        labels = itertools.chain(names, itertools.repeat("argument"))
        inputs = [tracing.leaf(spec, name) for spec, name in zip(specs, labels, strict=False)]
        outputs = [tracing.capture(current(value)) for value in f(*inputs)]
    function, leaves, _ = extract(inputs, outputs)
    captured = [tracing.captured[leaf] for leaf in leaves]
    tracing.captured.clear()  # Nodes form cycles, which would keep the arrays until the next full collection.
    tracing.examples.clear()
    return Closure(with_plain_symbols(function) if stages else function, captured)


@contextmanager
def staged_by(staging: Recorder | None) -> Iterator[None]:
    token = STAGING.set(staging)
    try:
        yield
    finally:
        STAGING.reset(token)


def unstaged() -> AbstractContextManager[None]:
    """A block that computes as if no body were being traced."""
    return staged_by(None)


class Tracer(Node):
    """A value of a function that is being traced."""

    __slots__ = ("name",)

    def __init__(self, tracing: "Tracing", call: Call, index: int, spec: Spec, name: str) -> None:
        super().__init__(tracing, call, index, spec)
        self.name = name

    def named(self, name: str) -> Self:
        self.name = name
        return self

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value while its function is traced, so `if`, `while`, `and` and `or` cannot test it; "
            "choose with np.where(condition, a, b) or sw.cond, or write `value is not None`"
        )

    def __deepcopy__(self, memo: Any) -> Value:
        return self.copy()

    def __repr__(self) -> str:
        return f"<traced {quoted(self.name)}: {self.dtype} {shortened(str(self.shape))}>"


class Tracing(ScopedRecorder):
    def __init__(self) -> None:
        super().__init__()
        self.captured: dict[Node, Value] = {}
        self.examples: dict[Node, Value] = {}  # Arrays that nodes may stand for, to try foreign code on.
        self._outer: dict[Node, Tracer] = {}
        self._sizes = SizeSources(f"#{self.level}.")
        self._enclosing = STAGING.get()

    def leaf(self, spec: Spec, name: str) -> Tracer:
        call = Call(None)
        call.results = (leaf := Tracer(self, call, 0, spec, name),)
        return leaf

    def capture(self, value: Value) -> Node:
        if isinstance(value, Node):
            if value.recorder is self:
                return value
            if value not in self._outer:
                self._outer[value] = self.leaf(value.spec, "captured")
                with staged_by(self._enclosing):
                    self.captured[self._outer[value]] = detached(value)
            return self._outer[value]
        leaf = self.leaf(spec_of(value), "constant")
        self.captured[leaf] = (np.asarray(value) if isinstance(value, np.generic) else value).astype(leaf.dtype, "C")
        return leaf

    def lift(self, array: Value, like: Node) -> Value:
        return self.capture(current(array))

    def constant_value(self, node: Node) -> Any:
        value = self.captured.get(node)
        return value.recorder.constant_value(value) if isinstance(value, Node) else value

    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        self.check_running(op, "jit, cond or a loop")
        nodes = tuple(map(self.capture, inputs))
        op = self._sizes.named(op, nodes)
        inferred = inferred_specs(op, *[node.spec for node in nodes])
        call = Call(op, nodes, nodes)
        results = enumerate(as_tuple(inferred))
        call.results = tuple([Tracer(self, call, index, spec, op.label) for index, spec in results])
        self._sizes.add(op, call)
        return call.results if type(inferred) is tuple else call.results[0]


class Extracted(NamedTuple):
    function: Function
    leaves: list[Any]  # The nodes that its last inputs stand for.
    slots: dict[Any, int]  # Of every node in it.


def extract(
    inputs: Sequence[Node], outputs: Sequence[Node], chosen: Callable[[Call], Node | None] = lambda call: None
) -> Extracted:
    """The function from `inputs`, and from the other leaves that they need, to `outputs`.

    A call for which `chosen` gives one of its inputs makes no step, and its result is that input.
    """
    calls = needed_calls(outputs, chosen, set(inputs))
    leaves = [call.results[0] for call in calls if call.op is None]
    nodes: list[Any] = [*inputs, *leaves]
    slots, steps = {node: slot for slot, node in enumerate(nodes)}, []
    for call in calls:
        if (node := chosen(call)) is not None:
            slots[call.results[0]] = slots[node]
        elif call.op is not None:
            written = tuple(range(len(nodes), len(nodes) + len(call.results)))
            steps.append(Step(call.op, tuple([slots[node] for node in call.inputs]), written))
            for node in call.results:
                slots.setdefault(node, len(nodes))
                nodes.append(node)
    function = Function(
        tuple([node.spec for node in nodes]),
        tuple(range(len(inputs) + len(leaves))),
        tuple(steps),
        tuple([slots[node] for node in outputs]),
        tuple([node.name for node in nodes]),
    )
    return Extracted(function, leaves, slots)


def needed_calls(
    nodes: Iterable[Node], chosen: Callable[[Call], Node | None], given: Container[Node] = ()
) -> list[Call]:
    """The calls, leaves included, that `nodes` need beside those `given`. Inputs come before their readers."""
    found, stack = set(), list(nodes)
    while stack:
        if (node := stack.pop()).call not in found and node not in given:
            found.add(node.call)
            stack += node.call.inputs if (only := chosen(node.call)) is None else [only]
            stack += node.call.sized_by
    return sorted(found, key=operator.attrgetter("order"))
