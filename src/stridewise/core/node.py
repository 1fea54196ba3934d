"""Values that record what is done to them, for a graph or for a gradient."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from stridewise.core.dims import Shape, Size, product
from stridewise.core.dtypes import DType
from stridewise.core.spec import Spec

if TYPE_CHECKING:
    from stridewise.core.op import Op

# An array or a node. Ops take and return either.
Value: TypeAlias = Any

Function = TypeVar("Function", bound=Callable[..., Any])

# NumPy's ufuncs and functions, and `operator.getitem`, with what each does on nodes. The ops fill it.
NUMPY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}

_next_order = itertools.count().__next__


def implements(*numpy_functions: Callable[..., Any]) -> Callable[[Function], Function]:
    """Make the decorated function what `numpy_functions` do when they are given a node."""

    def enrol(function: Function) -> Function:
        NUMPY_FUNCTIONS.update(dict.fromkeys(numpy_functions, function))
        return function

    return enrol


class Recorder(ABC):
    """A graph or a gradient's tape. Of the recorders among an op's inputs, the highest level records."""

    level: int

    @abstractmethod
    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        """Apply `op`, giving one value or a tuple as the op does."""

    @abstractmethod
    def lift(self, array: Value, like: Node) -> Value:
        """`array` in a form that ops can combine with the unknown sizes of `like`."""


class Call:
    """One application of an op; a leaf has none.

    `inputs` are the edges to follow backwards. `operands` and `results` are what the gradient rule
    sees: in a graph the nodes themselves, and on a tape the values that they stand for.
    """

    __slots__ = ("inputs", "op", "operands", "order", "results")

    def __init__(
        self, op: Op | None, inputs: Sequence[Value] = (), operands: Sequence[Value] = (), results: Sequence[Value] = ()
    ) -> None:
        self.op, self.inputs, self.operands, self.results = op, inputs, operands, results
        self.order = _next_order()  # Inputs are made before their readers, so this sorts topologically.


class Node(NDArrayOperatorsMixin):
    """Result number `index` of a call. It behaves as an array does."""

    __slots__ = ("call", "index", "recorder", "spec")

    def __init__(self, recorder: Recorder, call: Call, index: int, spec: Spec) -> None:
        self.recorder, self.call, self.index, self.spec = recorder, call, index, spec

    __hash__ = object.__hash__

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        return len(self.spec.shape)

    @property
    def size(self) -> Size:
        return product(self.spec.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a node with no axes")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Value]:
        return (self[position] for position in range(len(self)))  # type: ignore[index]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise TypeError(
            f"{self!r} stands for a value that is being recorded, and turning it into a plain array would lose "
            "that; use stridewise's ops and NumPy's functions on it directly"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__":
            raise TypeError(f"numpy.{ufunc.__name__}.{method} is not supported on nodes")
        if "out" in options:
            raise TypeError(
                f"numpy.{ufunc.__name__}: a node cannot be written into an array; write a = a + b, not a += b"
            )
        return _implementation(ufunc)(*inputs, **options)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        return _implementation(function)(*args, **kwargs)


def _implementation(function: Callable[..., Any]) -> Callable[..., Any]:
    if function not in NUMPY_FUNCTIONS:
        raise TypeError(f"{getattr(function, '__module__', 'numpy')}.{function.__name__} is not supported on nodes")
    return NUMPY_FUNCTIONS[function]
