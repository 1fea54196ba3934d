"""A recorder that writes ONNX nodes.

An op's rule emits ONNX nodes, or calls simpler ops, which come back to the writer and are written by their own rules.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import add, mul
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx

from stridewise.core.backend import Array, Lowerings
from stridewise.core.dims import Dim, Factor, Size, as_size, never_negative
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT64, DType, is_complex, part_dtype
from stridewise.core.node import Node, Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.recorder import Call, Recorder
from stridewise.core.spec import Spec
from stridewise.ir.function import needed_steps
from stridewise.ops.array.reshape import Reshape, Transpose

# The first with dilated average pooling, wrapped padding and every convention of Resize.
OPSET = 19

_SIDES = ("real", "imag")

Rule = TypeVar("Rule", bound=Callable[..., Any])

# (writer, op, the first result's spec, *inputs) -> its results, whose shapes the writer fills in.
RULES: dict[type[Op], Callable[..., Any]] = {}


def writes(*ops: type[Op]) -> Callable[[Rule], Rule]:
    def declare(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return declare


# The same, where an input or the sole result is complex. A rule gives such a result as a tuple of its parts.
writes_complex = Lowerings()


class Inexpressible(Exception):
    """ONNX has no way to say this. The message gives the reason."""


class Tensor(Node):
    """A value of the file being written."""

    __slots__ = ("label",)

    def __init__(self, writer: Writer, label: str, spec: Spec) -> None:
        super().__init__(writer, Call(None), 0, spec)
        self.label = label


class Parts(Tensor):
    """A complex value, of which the file holds the real and the imaginary part."""

    __slots__ = ("parts",)

    def __init__(self, writer: Writer, spec: Spec, parts: Iterable[Tensor]) -> None:
        super().__init__(writer, "", spec)
        self.parts = [writer.tensor(part.label, Spec(spec.shape, part.dtype)) for part in parts]


class Emitted(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    captured: int = 0  # How many of the last inputs only its subgraphs read.


class Subgraph(NamedTuple):
    nodes: list[Emitted]
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def captured(self) -> set[str]:
        defined = {x.label for x in self.inputs}.union(*(node.outputs for node in self.nodes))
        return {label for node in self.nodes for label in node.inputs} - defined - {""}


class Writer(Recorder):
    level = 0

    def __init__(self, taken: Container[str], opset: int, takes_other_domains: bool) -> None:
        self.target, self._takes_other_domains = opset, takes_other_domains
        self.opset = max(opset, OPSET)  # That of the nodes. For an older target they are converted afterwards.
        self.nodes: list[Emitted] = []
        self.arrays: dict[str, Array] = {}
        self.domains: set[str] = set()  # Besides the standard one.
        self.specs: dict[str, Spec] = {}  # Of arrays and of ops' results. Between those, a rule may leave shapes open.
        self._taken, self._numbers = taken, itertools.count()
        self._axes: dict[Size, tuple[Tensor, int]] = {}  # Where each unknown size can be read.
        self._derived: dict[str, tuple[Op, Sequence[Tensor]]] = {}  # How each view of a stored array is made.
        self._sizes: dict[Size, Tensor] = {}

    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        tensors = [self.lift(value) for value in inputs]
        inferred = op.infer(*(tensor.spec for tensor in tensors))
        specs = as_tuple(inferred)
        if any(is_complex(value.dtype) for value in (*tensors, *specs)):
            y = writes_complex.find(op)(self, op, specs[0], *tensors)
            if not is_complex(specs[0].dtype):
                return self.tensor(y.label, specs[0])
            return Parts(self, specs[0], (self.cast(part, part_dtype(specs[0].dtype)) for part in y))
        if type(op) not in RULES:
            raise Inexpressible(f"ONNX has no counterpart of {op.label}")
        earlier = [x.label for first in tensors[:1] for x in (first, self.before_reshapes(first))]
        written = as_tuple(RULES[type(op)](self, op, specs[0], *tensors))
        results = tuple(
            self.tensor(self.cast(result, spec.dtype).label, spec) for result, spec in zip(written, specs, strict=True)
        )
        if isinstance(op, Reshape | Transpose) and results[0].label not in earlier:
            self._derived[results[0].label] = op, tensors
        return results if type(inferred) is tuple else results[0]

    def constant_value(self, node: Any) -> Array | None:
        """The array that the file stores for a tensor, or for one that it is a reshape or a transpose of."""
        if node.label not in self._derived:
            return self.arrays.get(node.label)
        op, (source,) = self._derived[node.label]
        return None if (array := self.constant_value(source)) is None else op(array)

    def before_reshapes(self, x: Tensor) -> Tensor:
        """The earliest tensor that has the same elements in the same order."""
        while x.label in self._derived and type(self._derived[x.label][0]) is Reshape:
            (x,) = self._derived[x.label][1]
        return x

    def lift(self, array: Value, like: Node | None = None) -> Value:
        return array if isinstance(array, Node) else self.stored(self._new_label("constant"), np.asarray(array))

    def stored(self, label: str, array: Array) -> Tensor:
        if is_complex(array.dtype):
            parts = (self.stored(self._new_label(f"{label}.{name}"), getattr(array, name).copy()) for name in _SIDES)
            return Parts(self, Spec(array.shape, array.dtype), parts)
        self.arrays[label] = array
        return self.tensor(label, Spec(array.shape, array.dtype))

    def stand_in(self, label: str, spec: Spec) -> Tensor:
        """For a value that could not be written, so that its readers can be tried."""
        tensor = Tensor(self, label, Spec(spec.shape, part_dtype(spec.dtype)))
        return Parts(self, spec, [tensor] * 2) if is_complex(spec.dtype) else tensor

    def tensor(self, label: str, spec: Spec) -> Tensor:
        tensor, self.specs[label] = Tensor(self, label, spec), spec
        for axis, size in enumerate(spec.shape):
            if isinstance(size, Dim):
                self._axes.setdefault(size, (tensor, axis))
        return tensor

    def has(self, operator: str) -> bool:
        """Whether the file may hold the operator. Otherwise a rule spells it out."""
        return self._takes_other_domains if "." in operator else bool(onnx.defs.has(operator, self.target))

    def emit(self, operator: str, *inputs: Value, gives: Spec | list[Spec] | None = None, **attributes: Any) -> Any:
        """Add a node. Without `gives` its result is like its first input. An input of None is left out."""
        tensors = [None if value is None else self.lift(value) for value in inputs]
        for position, tensor in enumerate(tensors):
            if tensor is not None and not _accepts(operator, self.opset, position, tensor.dtype):
                raise Inexpressible(f"ONNX's {operator} does not take {tensor.dtype}")
        specs = gives if isinstance(gives, list) else [gives or self.lift(tensors[0]).spec]
        results = tuple(Tensor(self, self._new_label(operator), spec) for spec in specs)
        labels = ["" if tensor is None else tensor.label for tensor in tensors]
        captured = sorted(set().union(*(x.captured for x in attributes.values() if type(x) is Subgraph)))
        self.nodes.append(Emitted(operator, labels + captured, [y.label for y in results], attributes, len(captured)))
        return results if isinstance(gives, list) else results[0]

    def subgraph(self, f: Callable[..., Iterable[Value]], specs: Sequence[Spec]) -> Subgraph:
        """What `f` writes for tensors of these specs, as the value of an attribute."""
        outer, self.nodes = self.nodes, []
        try:
            with self.scope():
                inputs = [self.tensor(self._new_label("input"), spec) for spec in specs]
                outputs = [self.emit("Identity", y) for y in f(*inputs)]  # Each must be a node's, and its own.
            return Subgraph(needed_steps(self.nodes, [y.label for y in outputs]), inputs, outputs)
        finally:
            self.nodes = outer

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A block whose sizes mean nothing after it."""
        axes, sizes = self._axes.copy(), self._sizes.copy()
        try:
            yield
        finally:
            self._axes, self._sizes = axes, sizes

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        if x.dtype == dtype:
            return x
        return self.emit("Cast", x, gives=Spec(x.shape, dtype), to=onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def sizes(self, sizes: Iterable[Size]) -> Tensor:
        """A vector of int64, in which the unknown sizes are computed from the shapes of earlier values."""
        entries = list(sizes)
        if not any(isinstance(size, Dim) for size in entries):
            return self.lift(np.array(entries, INT64))
        parts = [self.size(size, INT64) for size in entries]
        return parts[0] if len(parts) == 1 else self.emit("Concat", *parts, gives=Spec((len(parts),), INT64), axis=0)

    def size(self, size: Size, dtype: DType) -> Tensor:
        """A vector of one entry."""
        return self.cast(self._size(size), dtype)

    def define(self, size: Size, value: Tensor) -> None:
        """Take a vector of one int64 for the value of an unknown size."""
        self._sizes.setdefault(size, value)

    def _size(self, size: Size) -> Tensor:
        """In int64, or in float64 where floats have decided the size."""
        pending = [size]  # A stack, since sizes can be nested deeper than Python's.
        while pending:
            if (last := pending.pop()) in self._sizes:
                continue
            if missing := [part for part in self._parts(last) if part not in self._sizes]:
                pending += [last, *missing]
            else:
                self._sizes[last] = self._computed(last) if isinstance(last, Dim) else self._number(last, 2**63)
        return self._sizes[size]

    def _number(self, number: int, limit: int) -> Tensor:
        return self.lift(np.array([number], INT64 if -limit <= number < limit else FLOAT64))

    def _parts(self, size: Size) -> Sequence[Size]:
        """The sizes that `_computed` makes this one from."""
        if not isinstance(size, Dim) or size in self._axes:
            return ()
        match size.terms:
            case (((factor,), 1),):
                return factor.operands
        return [as_size(factor) for factors, _ in size.terms for factor in factors]

    def _computed(self, size: Dim) -> Tensor:
        if size in self._axes:
            source, axis = self._axes[size]
            return self.emit("Shape", source, gives=Spec((1,), INT64), start=axis, end=axis + 1)
        match size.terms:
            case (((factor,), 1),):
                return self._factor(factor)
        return functools.reduce(add, itertools.starmap(self._term, size.terms))

    def _term(self, factors: Sequence[Factor], count: int) -> Tensor:
        if not factors:
            return self._size(count)
        scale = [] if count == 1 else [self._number(count, 2**32)]  # A larger one could overflow.
        return functools.reduce(mul, [*scale, *(self._size(as_size(factor)) for factor in factors)])

    def _factor(self, factor: Factor) -> Value:
        if factor.kind == "symbol":
            raise Inexpressible(f"no placeholder has an axis of the size {factor.text!r}")
        operands = [self._size(operand) for operand in factor.operands]
        if factor.kind == "float" or any(operand.dtype == FLOAT64 for operand in operands):
            operands = [self.cast(operand, FLOAT64) for operand in operands]
        if factor.kind == "max":
            return self.emit("Max", *operands)
        if factor.kind == "float":
            return np.floor(self._rounded(operands[0] / operands[1], int(factor.operands[2])))
        if operands[0].dtype == FLOAT64:
            return np.floor(operands[0] / operands[1])
        # ONNX's division rounds towards zero, and ONNX Runtime rewrites 1 / a * b as b / a even for integers.
        is_plain = factor.operands[0] != 1 and all(map(never_negative, factor.operands))
        return self.emit("Div", *operands) if is_plain else operands[0] // operands[1]

    def _rounded(self, x: Tensor, digits: int) -> Tensor:
        """A float64 with only so many binary digits left."""
        if digits == 24:
            return self.cast(self.cast(x, FLOAT32), FLOAT64)
        spread = x * (2.0 ** (53 - digits) + 1)  # Veltkamp's splitting, since a half-width float would overflow.
        return x if digits == 53 else spread - (spread - x)

    def _new_label(self, stem: str) -> str:
        return next(label for number in self._numbers if (label := f"{stem}_{number}") not in self._taken)


@functools.cache
def _accepts(operator: str, opset: int, position: int, dtype: DType) -> bool:
    if "." in operator:
        return True
    formal = onnx.defs.get_schema(operator, opset).inputs
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()
    return f"tensor({name})" in formal[min(position, len(formal) - 1)].types
