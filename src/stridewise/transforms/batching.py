"""Calling an op on a batch of examples at once. What it declares about its axes says how."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from stridewise.core.dims import Size, shapes_differ
from stridewise.core.facts import AxisMap, AxisOrder
from stridewise.core.node import Node, Value
from stridewise.core.op import Op, as_tuple, inferred_specs
from stridewise.core.recorder import Call, NotConcrete, ScopedRecorder
from stridewise.core.spec import Spec
from stridewise.core.values import on_device_of, spec_of
from stridewise.ir.tracing import trace
from stridewise.ops.array.reshape import broadcast_to, expand_dims, moveaxis, reshape
from stridewise.ops.control.bodies import Control
from stridewise.ops.control.loops import row_spec, scanned
from stridewise.ops.general import lifted, replaced

_NO_CALL = Call(None)


class Batched(Node):
    """It behaves as one example does, and holds them all, along the first axis of `rows`."""

    __slots__ = ("rows",)

    def __init__(self, batching: "Batching", rows: Value) -> None:
        super().__init__(batching, _NO_CALL, 0, row_spec(rows))
        self.rows = rows

    def __bool__(self) -> NoReturn:
        self._refuse("a truth value")

    def _refuse(self, kind: str) -> NoReturn:
        raise NotConcrete(
            f"{self!r} cannot become {kind}, since under vmap it has one for each example; use stridewise's ops and "
            "NumPy's functions on it directly, and np.where or sw.cond in place of `if`"
        )

    def __deepcopy__(self, memo: Any) -> Value:
        return self.copy()

    def __repr__(self) -> str:
        return f"<batch of {self.rows.shape[0]}: {self.dtype} {self.shape}>"


class Ragged(TypeError):
    def __init__(self, op: Op) -> None:
        super().__init__(
            f"vmap: the values of each example decide a size of {op.label}'s result, so those cannot be stacked; keep "
            "the shape with np.where, or wrap the function in sw.checkpoint, which takes such examples one by one"
        )


class Operand(NamedTuple):
    """A value that has the batch as its first axis, or one that all examples share."""

    value: Value
    is_batched: bool = True

    @property
    def spec(self) -> Spec:
        """That of one example."""
        return row_spec(self.value) if self.is_batched else spec_of(self.value)

    def rows(self, like: Value) -> Value:
        """The value with the batch axis, which `like` has."""
        if self.is_batched:
            return self.value
        return broadcast_to(lifted(self.value, like), (like.shape[0], *self.value.shape))

    def aligned(self, ndim: int) -> Value:
        """The value such that it broadcasts against a batch of examples with `ndim` axes."""
        shape = self.value.shape
        return (
            reshape(self.value, (shape[0], *[1] * (ndim + 1 - len(shape)), *shape[1:]))
            if self.is_batched
            else self.value
        )


class Batching(ScopedRecorder):
    def wrap(self, operand: Operand) -> Value:
        return Batched(self, operand.value) if operand.is_batched else operand.value

    def adopt(self, value: Value, like: Node) -> Value:
        return Batched(self, Operand(value, False).rows(self.split(like).value))

    def split(self, value: Value) -> Operand:
        return Operand(value.rows) if type(value) is Batched and value.recorder is self else Operand(value, False)

    def lift(self, array: Value, like: Node) -> Value:
        rows = self.split(like).value
        return rows.recorder.lift(array, rows) if isinstance(rows, Node) else array

    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        self.check_running(op, "vmap")
        inferred = inferred_specs(op, *map(spec_of, inputs))  # So that errors speak of one example's shapes.
        operands = [*map(self.split, inputs)]
        if type(like := first_batch(operands)) is not np.ndarray:
            operands = [x._replace(value=on_device_of(x.value, like)) for x in operands]
        if op.new_sizes and not isinstance(op, Control):
            raise Ragged(op)
        try:
            results = batched(op, operands)
        except Ragged:
            if op.new_sizes:
                raise
            results = looped(op, operands)  # The size stays inside its body.
        return tuple(map(self.wrap, results)) if type(inferred) is tuple else self.wrap(results[0])


def first_batch(operands: Iterable[Operand]) -> Value:
    return next(x.value for x in operands if x.is_batched)


def as_batches(results: Any) -> list[Operand]:
    return [*map(Operand, as_tuple(results))]


@functools.singledispatch
def batched(op: Op, inputs: list[Operand]) -> list[Operand]:
    """The op's results for every example. At least one input is batched."""
    return by_declarations(op, inputs) or looped(op, inputs)


def by_declarations(op: Op, inputs: list[Operand]) -> list[Operand] | None:
    like, ndim = first_batch(inputs), inputs[0].spec.ndim
    if op.reads_shape_only and not any(x.is_batched for x in inputs[1:]):
        shape, dtype = inputs[0].spec
        results = op(broadcast_to(lifted(np.zeros((), dtype), like), shape), *(x.value for x in inputs[1:]))
        return [Operand(result, False) for result in as_tuple(results)]
    if op.is_elementwise or op.takes_stacks:
        # One product with more rows is faster than a stack of products.
        if op.takes_stacks and not all(x.is_batched for x in inputs) and (folded := _folded(op, inputs)):
            return folded
        ndim = max(x.spec.ndim for x in inputs)
        return as_batches(op(*[x.aligned(ndim) for x in inputs]))
    if moved := op.for_axes(AxisOrder((None, *range(ndim)), like.shape[0])):
        return as_batches(moved(*[x.rows(like) for x in inputs]))
    return _folded(op, inputs)


def _folded(op: Op, inputs: list[Operand]) -> list[Operand] | None:
    """One call, in which the batch is merged into an axis that the op treats cell by cell."""
    like = first_batch(inputs)
    fold = _fold(op, tuple([x.spec for x in inputs]), tuple([x.is_batched for x in inputs]), like.shape[0])
    if fold is None:
        return None
    values = [
        x.value if axis is None else merged(_stretched(x.rows(like), axis + 1, fold.length), axis)
        for x, axis in zip(inputs, fold.inputs, strict=True)
    ]
    results = zip(as_tuple(op(*values)), fold.results, strict=True)
    return [Operand(unmerged(y, axis, like.shape[0], fold.length)) for y, axis in results]


class _Fold(NamedTuple):
    inputs: list[int | None]  # The axis of each that takes the batch.
    results: list[int]
    length: Size  # Of that axis, in one example.


@functools.lru_cache(1024)
def _fold(op: Op, specs: tuple[Spec, ...], flags: tuple[bool, ...], size: Size) -> _Fold | None:
    axes: AxisMap = op.axis_map(*specs)
    results = as_tuple(inferred_specs(op, *specs))
    needing = [*(labels for labels, flag in zip(axes.inputs, flags, strict=True) if flag), *axes.results]
    usable = [a for a in axes.results[0] if a is not None and a not in axes.reach and all(a in own for own in needing)]
    # A shared input that has the axis must be repeated for each example.
    for label in sorted(usable, key=lambda label: sum(label in own for own in axes.inputs)):
        given, made = ([own.index(label) if label in own else None for own in side] for side in axes[:2])
        length = results[0].shape[made[0]]
        longer, expected = (
            [x if axis is None else x._replace(shape=replaced(x.shape, axis, size * length)) for x, axis in pairs]
            for pairs in (zip(specs, given, strict=True), zip(results, made, strict=True))
        )
        try:
            found = as_tuple(op.infer(*longer))
        except ValueError:
            continue  # An attribute fixes the axis's size.
        if not any(shapes_differ(a.shape, b.shape) for a, b in zip(found, expected, strict=True)):
            return _Fold(given, made, length)  # type: ignore[arg-type]
    return None


def _stretched(x: Value, axis: int, length: Size) -> Value:
    return broadcast_to(x, replaced(x.shape, axis, length))


def merged(rows: Value, axis: int) -> Value:
    """The examples, one after another along their `axis`."""
    size, *shape = rows.shape
    moved = rows if all(n == 1 for n in shape[:axis]) else moveaxis(rows, 0, axis)
    return reshape(moved, replaced(tuple(shape), axis, size * shape[axis]))


def unmerged(x: Value, axis: int, size: Size, length: Size) -> Value:
    """The inverse of `merged`, for `size` examples of this `length`."""
    if all(n == 1 for n in x.shape[:axis]):
        return reshape(x, (size, *replaced(x.shape, axis, length)))
    return moveaxis(reshape(x, replaced(x.shape, axis, size, length)), axis, 0)


def looped(op: Op, inputs: list[Operand]) -> list[Operand]:
    """A scan over the examples, which suits any op."""

    def body(*rows: Value) -> tuple[Value, ...]:
        given = iter(rows)
        return as_tuple(op(*[next(given) if x.is_batched else x.value for x in inputs]))

    xs = [x.value for x in inputs if x.is_batched]
    return [*map(Operand, scanned(trace(body, [*map(row_spec, xs)], stages=True), [], xs, xs[0].shape[0], False))]


def per_example(flags: Value, like: Value) -> Value:
    """A vector with an entry for each example, such that it broadcasts against the batch `like`."""
    return expand_dims(flags, tuple(range(1, like.ndim)))
