"""One call of a named op, and the table of those ops."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stridewise.builder.nodes import GraphNode
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.node import Node, Value
from stridewise.core.window import Window
from stridewise.dialects import windows
from stridewise.dialects._shared import check_shape, of_rank
from stridewise.transforms.gradients import vjp


class Request(NamedTuple):
    """An op's name with what it was given. Arguments are checked as they are read, so surplus ones are ignored."""

    name: str
    inputs: Sequence[Value]
    iargs: tuple[Any, ...]
    targs: tuple[Any, ...]
    bargs: tuple[Any, ...]
    outputs: Sequence[Array]

    @property
    def out(self) -> Array | None:
        """The supplied output of an op that has just one."""
        return self.outputs[0] if len(self.outputs) == 1 else None

    def take(self, *names: str, ndim: int | None = None) -> list[Value]:
        """The first inputs, one for each name, all of `ndim` axes if that is given."""
        if len(self.inputs) < len(names):
            raise ValueError(f"{self.name}: needs the inputs {', '.join(names)}, but got only {len(self.inputs)}")
        if ndim is None:
            return list(self.inputs[: len(names)])
        return [of_rank(self.name, name, value, ndim) for name, value in zip(names, self.inputs, strict=False)]

    def integer(self, position: int, meaning: str, default: int | None = None) -> int:
        return integer_at(self.name, self.iargs, position, meaning, default)

    def integers(self) -> tuple[int, ...]:
        return tuple(self.integer(position, "an entry") for position in range(len(self.iargs)))

    def real(self, position: int, meaning: str, default: float | None = None) -> float:
        if position < len(self.targs):
            value = self.targs[position]
            return arguments.real(self.name, f"targs[{position}]", int(value) if isinstance(value, bool) else value)
        if default is None:
            raise ValueError(f"{self.name}: targs[{position}], {meaning}, is required, but targs is {list(self.targs)}")
        return default

    def switch(self, position: int, meaning: str) -> bool:
        """A flag that is off by default. It is read from bargs if there are any, and otherwise from targs."""
        return self.flag(position) if self.bargs else self.real(position, meaning, 0) != 0

    def flag(self, position: int) -> bool:
        return position < len(self.bargs) and arguments.flag(self.name, f"bargs[{position}]", self.bargs[position])

    def listed(self, position: int, meaning: str) -> tuple[int, ...]:
        """The whole numbers in an input that steers the op. They may be stored as floats, or in a graph's constant."""
        array = self.inputs[position]
        if isinstance(array, Node):
            if not isinstance(array, GraphNode) or array.kind != "constant":
                raise TypeError(f"{self.name}: {meaning} must be known now, so pass an array or a constant")
            array = array.value
        numbers = array.ravel().tolist()
        if not all(float(number).is_integer() for number in numbers):
            raise ValueError(f"{self.name}: {meaning} must hold whole numbers, but holds {numbers}")
        return tuple(map(int, numbers))

    def without_input(self, position: int) -> "Request":
        """The forward op's request: this one without its gradient, and with no outputs."""
        inputs = list(self.inputs)
        del inputs[position]
        return self._replace(inputs=inputs, outputs=())


NamedOp: TypeAlias = Callable[[Request], Any]

NAMED_OPS: dict[str, NamedOp] = {}

# From a request, the function of (*inputs, out=None) that serves all requests with its iargs and its inputs' shapes.
Planner: TypeAlias = Callable[[Request], Callable[..., Value]]

PLANNERS: dict[str, Planner] = {}

# For an op, the position of an input that may be None.
NULLABLE: dict[str, int] = {}


def named(*names: str) -> Callable[[NamedOp], NamedOp]:
    def enrol(op: NamedOp) -> NamedOp:
        NAMED_OPS.update(dict.fromkeys(names, op))
        return op

    return enrol


def planned(*names: str) -> Callable[[Planner], Planner]:
    """Enrol an op with one fresh result and no targs or bargs, whose checks need not be repeated for every call."""

    def enrol(plan: Planner) -> Planner:
        PLANNERS.update(dict.fromkeys(names, plan))
        named(*names)(lambda request: plan(request)(*request.inputs, out=request.out))
        return plan

    return enrol


def with_gradient(
    name: str, *inputs: str, aliases: Sequence[str] = (), gradient_aliases: Sequence[str] = ()
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Enrol `function(request, *inputs)`, and its `_bp`, which takes g after those and gives a gradient for each."""

    def enrol(function: Callable[..., Value]) -> Callable[..., Value]:
        @named(name, *aliases)
        def forward(request: Request) -> Value:
            return function(request, *request.take(*inputs))

        @named(f"{name}_bp", *gradient_aliases)
        def backward(request: Request) -> tuple[Value, ...]:
            return pull_back(request, forward, len(inputs), request.take(*inputs, "g")[-1])

        return function

    return enrol


def pull_back(request: Request, forward: NamedOp, count: int, g: Value) -> tuple[Value, ...]:
    """The gradients of the first `count` inputs of `forward`."""

    def function(*operands: Value) -> Value:
        return forward(request._replace(inputs=[*operands, *request.inputs[count:]], outputs=()))

    y, pullback = vjp(function, *request.inputs[:count])
    # ND4J's callers give a reduction's gradient with or without its axes of size 1.
    check_shape(request.name, "g, without axes of size 1,", _squeezed(g), _squeezed(y))
    return pullback(g if g.shape == y.shape else np.reshape(g, y.shape))


def integer_at(op: str, iargs: Sequence[Any], position: int, meaning: str, default: int | None = None) -> int:
    if position < len(iargs):
        value = iargs[position]
        number = int(value) if isinstance(value, bool | np.bool_) else value
        return arguments.integer(op, f"iargs[{position}]", number, least=-arguments.MAX_ARGUMENT)
    if default is None:
        raise ValueError(f"{op}: iargs[{position}], {meaning}, is required, but iargs is {list(iargs)}")
    return default


def geometry(op: str, rank: int, iargs: Sequence[Any]) -> tuple[list[tuple[int, ...]], int]:
    """The leading iargs: [kernel, stride, padding, dilation], each per axis, and the padding mode."""
    parts = [
        tuple(integer_at(op, iargs, part * rank + axis, f"the {meaning} on axis {axis}") for axis in range(rank))
        for part, meaning in enumerate(("kernel", "stride", "padding", "dilation"))
    ]
    return parts, integer_at(op, iargs, 4 * rank, "the padding mode")


@arguments.parsed_once
def pool_window(op: str, rank: int, iargs: Any) -> Window:
    """The window of an op without weights, for which any mode but 0 is SAME."""
    (kernel, stride, padding, dilation), mode = geometry(op, rank, iargs)
    return windows.nd4j(op, rank, kernel, stride, padding, dilation, windows.ND4J_SAME if mode else windows.ND4J_VALID)


def _squeezed(value: Value) -> tuple[Any, ...]:
    return tuple(size for size in value.shape if size != 1)
