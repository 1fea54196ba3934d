"""Running a core op on matrices."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import Shape, Size, product
from stridewise.core.node import Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.values import spec_of
from stridewise.dialects import windows
from stridewise.dialects._shared import Arguments, check_shape, gradients, of_rank, published

parse_window = arguments.parsed_once(windows.systemds)


class Layer(NamedTuple):
    """An op with its inputs in the core's shapes. The first axis of each counts the rows of its matrix."""

    op: Op
    inputs: tuple[Value, ...]
    weight_rows: Size | None = None  # Where that does not hold for W.

    def forward(self) -> tuple[Value, int, int]:
        y = self.op(*self.inputs)
        return flatten(y), y.shape[2], y.shape[3]

    def backward(self, name: str, dout: Any, Hout: Any, Wout: Any) -> Value:
        batch, channels, *size = as_tuple(self.op.infer(*map(spec_of, self.inputs)))[0].shape
        if (stated := list(counts(name, Hout=Hout, Wout=Wout))) != size:
            raise ValueError(f"{name}: Hout, Wout are {stated}, but the other arguments call for {size}")
        dy = unflatten(name, "dout", dout, batch, (channels, *size))
        dX, *others = map(flatten, gradients(name, self.op, dy, *self.inputs))
        if self.weight_rows:
            others[0] = others[0].reshape(self.weight_rows, -1)
        return (dX, *others) if others else dX


def forward_and_backward(
    layer: Callable[Concatenate[str, Arguments], Layer],
) -> tuple[Callable[Arguments, tuple[Value, int, int]], Callable[..., Value]]:
    """A module's two functions, from one that takes a name for errors and then the arguments of `forward`."""
    stem, (_, *own) = layer.__module__.rpartition(".")[2], inspect.signature(layer).parameters.values()

    def forward(*args: Arguments.args, **kwargs: Arguments.kwargs) -> tuple[Value, int, int]:
        return layer(f"{stem}.forward", *args, **kwargs).forward()

    def backward(dout: ArrayLike, Hout: int, Wout: int, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        """dX, or for a layer with weights dX, dW, db. The arguments after `Wout` are those of `forward`."""
        return layer(f"{stem}.backward", *args, **kwargs).backward(f"{stem}.backward", dout, Hout, Wout)

    upstream = list(inspect.signature(backward).parameters.values())[:3]
    return published(forward, "forward", layer, own), published(backward, "backward", layer, upstream + own)


def counts(op: str, **values: Any) -> tuple[int, ...]:
    return _counts(op, tuple(values), *values.values())


@arguments.parsed_once
def _counts(op: str, names: tuple[str, ...], *values: Any) -> tuple[int, ...]:
    return tuple(arguments.integer(op, name, value) for name, value in zip(names, values, strict=True))


def unflatten(op: str, name: str, value: Any, rows: Size | None, row: Shape) -> Value:
    """A matrix with each row in shape `row`. None allows any number of rows."""
    matrix = of_rank(op, name, value, 2)
    return matrix.reshape(_unflattened(op, name, matrix.shape, rows, row))


@functools.lru_cache(maxsize=arguments.MAX_REMEMBERED)
def _unflattened(op: str, name: str, matrix: Shape, rows: Size | None, row: Shape) -> Shape:
    check_shape(op, name, matrix, (matrix[0] if rows is None else rows, product(row)))
    return matrix[0], *row


def flatten(array: Value) -> Value:
    return array.reshape(array.shape[0], product(array.shape[1:]))


def images(op: str, X: Any, C: Any, Hin: Any, Win: Any) -> Value:
    return unflatten(op, "X", X, None, counts(op, C=C, Hin=Hin, Win=Win))
