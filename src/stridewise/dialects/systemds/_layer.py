"""Running a core op on matrices."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, Concatenate, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.dims import Shape, Size, product
from stridewise.core.node import Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.values import spec_of
from stridewise.core.window import Window
from stridewise.dialects import windows
from stridewise.dialects._shared import Arguments, check_shape, gradients, of_rank, published, transposed_size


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
    return tuple(arguments.integer(op, name, _whole(value)) for name, value in zip(names, values, strict=True))


@arguments.parsed_once
def parse_window(op: str, *sizes: Any) -> Window:
    return windows.systemds(op, *map(_whole, sizes))


@arguments.parsed_once
def padded_size(name: str, window: Window, space: Shape, *out_pad: Any) -> Shape:
    extra = arguments.per_axis(name, "out_pad", tuple(map(_whole, out_pad)), 2, least=0)
    if any(cells >= step for cells, step in zip(extra, window.stride, strict=True)):
        raise ValueError(f"{name}: out_padh, out_padw are {extra}, but must be below the stride {window.stride}")
    return transposed_size(name, window, space, extra)


def _whole(value: Any) -> Any:
    """In a script, a size that came from a division or from `floor` is a double."""
    return int(value) if isinstance(value, float | np.floating) and value.is_integer() else value


def he_normal(op: str, shape: tuple[int, int], fan_in: int, biases: int, seed: Any = -1) -> tuple[Value, Value]:
    """Normal weights of variance 2 / `fan_in`, and a column of zeros."""
    number = arguments.integer(op, "seed", _whole(seed), -(2**63), 2**63 - 1)
    generator = np.random.default_rng(None if number == -1 else number % 2**64)
    return generator.normal(0, math.sqrt(2 / fan_in), shape), np.zeros((biases, 1))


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
