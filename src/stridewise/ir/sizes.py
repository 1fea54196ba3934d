"""Finding unknown sizes from the shapes of feeds and of results, and putting them into ops."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from stridewise.core.dims import Dim, Factor, Shape, Size, factors_in, known, substitute, symbol
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.op import Op
from stridewise.core.recorder import Call
from stridewise.core.spec import Spec

# Anything hashable that has a `name` and a declared `shape`, such as a graph's placeholder.
Placeholder: TypeAlias = Any


def symbol_name(size: Size) -> str | None:
    """The name of a size that is one bare symbol."""
    match size:
        case Dim(terms=(((factor,), 1),)) if factor.kind == "symbol":
            return factor.text
    return None


def symbols_in(*sizes: Size) -> set[str]:
    return {factor.text for size in sizes for factor in factors_in(size) if factor.kind == "symbol"}


def bind_sizes(shapes: Mapping[Placeholder, Shape], given: Mapping[str, Size] = {}) -> dict[str, Size]:
    """The value of each symbol, from the shapes fed to placeholders. A shape that does not fit is an error."""
    sizes = dict(given)
    source: dict[str, Placeholder] = {}
    for node, shape in shapes.items():
        if len(shape) != len(node.shape):
            fix = "add the batch axis, as in array[None]" if _fits(node.shape[1:], shape) else "reshape the array"
            raise _misshapen(node, shape, f"that is {len(node.shape)} axes, not {len(shape)}; {fix}")
        for declared, size in zip(node.shape, shape, strict=True):
            if (name := symbol_name(declared)) and name not in sizes:
                sizes[name], source[name] = size, node
    substitution = Substitution(sizes)
    for node, shape in shapes.items():
        for axis, (declared, size) in enumerate(zip(node.shape, shape, strict=True)):
            expected = substitution(declared)
            if isinstance(expected, int) and expected != size:
                setters = sorted({quoted(source[name].name) for name in symbols_in(declared) if name in source})
                fix = (
                    f", to agree with the feed for {' and '.join(setters)}"
                    if setters
                    else "; reshape or transpose the array, or declare that axis as None"
                )
                raise _misshapen(node, shape, f"axis {axis} must be {expected}, not {size}{fix}")
    return sizes


def new_sizes_of(op: Op, declared: Sequence[Spec], results: Sequence[Value]) -> dict[str, Size]:
    """What `op.new_sizes` have come to in these results."""
    pairs = (pair for spec, y in zip(declared, results, strict=False) for pair in zip(spec.shape, y.shape, strict=True))
    return {name: size for symbol, size in pairs if (name := symbol_name(symbol) or "") in op.new_sizes}


class SizeSources:
    """The calls of one recorder that decide sizes from values. Their symbols are `prefix` and a number."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.calls: dict[str, Call] = {}

    def named(self, op: Op, inputs: Sequence[Value]) -> Op:
        """`op` with symbols of its own. A repeated call shares them, so that `x[mask]` and `y[mask]` have one size."""
        if not op.new_sizes:
            return op
        for call in self.calls.values():
            old: Any = call.op
            is_alike = type(old) is type(op) and list(map(id, call.inputs)) == list(map(id, inputs))
            if is_alike and dataclasses.replace(old, new_sizes=op.new_sizes) == op:
                return old
        names = tuple([f"{self._prefix}{len(self.calls) + number}" for number in range(len(op.new_sizes))])
        return dataclasses.replace(op, new_sizes=names)  # type: ignore[type-var]

    def add(self, op: Op, call: Call) -> None:
        if self.calls and holds_unknown_size(op):
            call.sized_by = self.of(unknown_symbols(op))
        for name in op.new_sizes:
            self.calls.setdefault(name, call)

    def of(self, symbols: set[str]) -> list[Node]:
        return [self.calls[name].results[0] for name in symbols & self.calls.keys()]


class Substitution:
    """Replaces the sizes inside ops, shapes and whatever they nest, noting the sizes that stay unknown.

    Those that a function finds for itself, its `own_sizes`, are not noted.
    """

    def __init__(self, sizes: Mapping[str, Size]) -> None:
        self.sizes = sizes
        self.unbound: set[Dim] = set()
        self._factors: dict[Factor, Size] = {}
        self._known: dict[Dim, Size] = {}

    def __call__(self, value: Any) -> Any:
        """`value` itself where it holds no unknown size."""
        if isinstance(value, Dim):
            if (size := self._known.get(value)) is None:
                size = self._known[value] = substitute(value, self.sizes, self._factors)
            if isinstance(size, Dim):
                self.unbound.add(size)
            return size
        if isinstance(value, tuple):
            items = [item if type(item) is int else self(item) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", tuple)(items)
        if hasattr(value, "__dataclass_fields__"):
            fields = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
            changes = {name: new for name, old in fields if (new := self(old)) is not old}
            if own := getattr(value, "own_sizes", None):
                self.unbound = {symbol(name) for name in symbols_in(*self.unbound) - own}
            return dataclasses.replace(value, **changes) if changes else value
        return value


def unknown_symbols(value: Any) -> set[str]:
    """The names of the symbols in an op, or in anything else that `Substitution` looks into."""
    substitution = Substitution({})
    substitution(value)
    return symbols_in(*substitution.unbound)


def typical(shape: Shape) -> tuple[int, ...]:
    """The shape with every symbol at a round size, which all common strides divide. It serves to compare sizes."""
    try:
        return known(Substitution(dict.fromkeys(symbols_in(*shape), 3840))(shape))
    except ZeroDivisionError:  # By a difference of symbols. Then no comparison favours the shape.
        return (0,) * len(shape)


def holds_unknown_size(value: Any) -> bool:
    """Whether an op, or anything else that `Substitution` looks into, does."""
    if isinstance(value, tuple):
        return any(holds_unknown_size(item) for item in value if type(item) is not int)
    return isinstance(value, Dim) or (hasattr(value, "__dataclass_fields__") and _fields_hold_unknown_size(value))


@functools.lru_cache(4096)
def _fields_hold_unknown_size(value: Any) -> bool:
    if getattr(value, "own_sizes", None):
        return bool(unknown_symbols(value))
    return holds_unknown_size(tuple([getattr(value, field.name) for field in dataclasses.fields(value)]))


def _fits(declared: Shape, shape: Shape) -> bool:
    return len(declared) == len(shape) and all(
        isinstance(a, Dim) or a == b for a, b in zip(declared, shape, strict=True)
    )


def _misshapen(node: Placeholder, shape: Shape, reason: str) -> ValueError:
    return ValueError(
        f"the feed for {quoted(node.name)} has shape {shape}, but the placeholder is {node.shape}: {reason}"
    )
