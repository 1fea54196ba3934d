"""Running a core op on matrices."""

import functools
from typing import Any, NamedTuple

from stridewise.core import arguments
from stridewise.core.dims import Shape, Size, product
from stridewise.core.node import Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.values import spec_of
from stridewise.dialects import windows
from stridewise.dialects._shared import check_shape, gradients, of_rank

parse_window = arguments.parsed_once(windows.systemds)


class Layer(NamedTuple):
    """An op with its inputs in the core's shapes."""

    name: str
    op: Op
    inputs: tuple[Value, ...]

    def forward(self) -> tuple[Value, int, int]:
        y = self.op(*self.inputs)
        return flatten(y), y.shape[2], y.shape[3]

    def backward(self, dout: Any, Hout: Any, Wout: Any) -> tuple[Value, ...]:
        """The gradient of each input, as a matrix."""
        batch, channels, *size = as_tuple(self.op.infer(*map(spec_of, self.inputs)))[0].shape
        if (stated := list(counts(self.name, Hout=Hout, Wout=Wout))) != size:
            raise ValueError(f"{self.name}: Hout, Wout are {stated}, but the other arguments call for {size}")
        dy = unflatten(self.name, "dout", dout, batch, (channels, *size))
        return tuple(map(flatten, gradients(self.name, self.op, dy, *self.inputs)))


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
