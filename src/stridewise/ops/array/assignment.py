"""Assignment to nodes, as new values.

An index or a view is first followed on a probe, which gives the path of ops that would read it. Writing goes back along
that path. Writes to slices wait as `Pieces`, so that filling an array row by row makes one step in all.
"""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stridewise.core.aliasing import Region, is_basic_index
from stridewise.core.dims import Shape, shapes_differ
from stridewise.core.node import Node, Value, alias_of, current, followed, head_of
from stridewise.core.op import Op, inferred_specs
from stridewise.core.overrides import NUMPY_FUNCTIONS, implements
from stridewise.core.recorder import Call, ScopedRecorder
from stridewise.core.spec import Spec
from stridewise.core.values import as_numeric, on_device_of, spec_of
from stridewise.ops.array.creation import as_operand, converted, positions, positions_along
from stridewise.ops.array.gather import Gather, as_indices, take
from stridewise.ops.array.indexing import getitem
from stridewise.ops.array.reshape import Reshape, Transpose, broadcast_to, ravel, reshape
from stridewise.ops.array.scatter import ScatterReduce
from stridewise.ops.array.slicing import Slice
from stridewise.ops.array.updates import Hull, UpdateSlices, grown, is_apart
from stridewise.ops.general import BOOL, can_broadcast, common_dtype, lifted, parse_axis
from stridewise.ops.math.elementwise import elementwise, where

# What `ufunc.at` may combine with.
_COMBINING = ("add", "subtract", "multiply", "maximum", "minimum")


class _Link(NamedTuple):
    op: Op
    indices: Sequence[Value]
    shape: Shape  # Of what it reads.


_Path: TypeAlias = Sequence[_Link]


class _Probe(ScopedRecorder):
    rebinds = True

    def record(self, op: Op, inputs: Sequence[Value]) -> Any:
        spec: Any = inferred_specs(op, *map(spec_of, inputs))
        return Node(self, Call(op, inputs), 0, spec)

    def lift(self, array: Value, like: Node) -> Value:
        return array


def _path(spec: Spec, regions: Iterable[Region]) -> tuple[_Path, Shape]:
    """The ops that lead from an array through these views, and the shape that they give."""
    node = followed(Node(_Probe(), Call(None), 0, spec), regions)
    shape, path = node.shape, []
    while node.call.op is not None:
        source, *indices = node.call.inputs
        path.append(_Link(node.call.op, indices, source.shape))
        node = source
    return path[::-1], shape


def _read(x: Value, path: _Path) -> Value:
    for op, indices, _ in path:
        x = op(x, *(on_device_of(index, x) for index in indices))
    return x


def _selects(path: _Path) -> bool:
    return any(isinstance(link.op, Slice | Gather) for link in path)


def _written(x: Value, path: _Path, value: Value, function: str = "replace") -> Value:
    """`x` with `value` at the end of `path`. If that selects nothing, `x` is not read. Only a gather can combine."""
    if not path:
        return value
    (op, indices, shape), rest = path[0], path[1:]
    inner = _written(_read(x, path[:1]) if _selects(rest) else None, rest, value, function)
    if isinstance(op, Slice):
        return UpdateSlices((op.starts,), (op.steps,))(x, inner)
    if isinstance(op, Gather):
        ndim = op.axis + max(index.ndim for index in indices)
        leading = [positions_along(shape[axis], axis, ndim, x) for axis in range(op.axis)]
        return ScatterReduce(function)(x, inner, *leading, *(on_device_of(index, x) for index in indices))  # type: ignore[arg-type]
    if isinstance(op, Transpose):
        return Transpose(tuple(map(op.axes.index, range(len(shape)))))(inner)
    return reshape(inner, shape)


def _snapshot(value: Value) -> Value:
    """`value` as it is now, whatever is later done to it in place. For a node this copies nothing."""
    return Reshape(value.shape)(value) if isinstance(value, Node) else value.copy()


class Pieces:
    """Writes to slices of an array that do not overlap, which its latest value does not hold yet."""

    def __init__(self) -> None:
        self._values: dict[Slice, Value] = {}
        self._hull: Hull = None

    def add(self, cut: Slice, value: Value) -> None:
        self._values[cut], self._hull = value, grown(self._hull, cut)

    def leaves_whole(self, cut: Slice) -> bool:
        """Whether each piece is either `cut` or outside it."""
        return cut in self._values or is_apart(cut, self._hull)

    def applied(self, base: Value) -> Value:
        starts, steps = zip(*((cut.starts, cut.steps) for cut in self._values), strict=True)
        return UpdateSlices(starts, steps)(base, *self._values.values())

    def read(self, head: Node, regions: Sequence[Region]) -> Value:
        """A new node for a view of `head`, without applying the pieces if that can be helped."""
        path, _ = _path(head.spec, regions)
        if path and isinstance(cut := path[0].op, Slice) and self.leaves_whole(cut):
            piece = self._values[cut] if cut in self._values else cut(alias_of(head).latest)
            if isinstance(piece, Node) and not piece.recorder.rebinds:
                return _snapshot(_read(piece, path[1:]))
        return _snapshot(_read(current(head), path))


@implements(operator.setitem)
def assign(x: Node, index: Any, value: Any, function: str = "replace", in_place: bool = True) -> Value:
    """Change `x[index]` to `value`, or combine the two as `ufunc.at` does. Without `in_place`, give the new value."""
    if not in_place:
        return _assigned(x, index, value, function)
    if function != "replace" or not is_basic_index(index):
        index, value = ..., _assigned(x, index, value, function)
        if alias_of(x).head is None:
            return alias_of(x).write(_snapshot(value))
    entries = index if isinstance(index, tuple) else (index,)
    # With an ellipsis even a single element is a view.
    viewing = entries if any(entry is Ellipsis for entry in entries) else (*entries, ...)
    _write(head_of(x), Region(alias_of(x).region, operator.getitem, (viewing,)), value)
    return None


def _write(head: Node, region: Region, given: Any) -> None:
    alias = alias_of(head)
    alias.check()
    path, shape = _path(head.spec, region.since(alias.region))
    value = _fitted(given, shape, head)
    if 0 in shape:
        return
    value = _snapshot(value)
    if path and isinstance(path[0].op, Slice):
        cut, rest = path[0].op, path[1:]
    else:
        cut, rest = Slice((0,) * head.ndim, head.shape, (1,) * head.ndim), path
    piece = _written(cut(current(head)) if _selects(rest) else None, rest, value)
    if alias.pieces and not alias.pieces.leaves_whole(cut):
        current(head)
    if not alias.pieces:
        alias.latest, alias.pieces = _snapshot(head), Pieces()
    alias.pieces.add(cut, piece)
    alias.note(region, value)


def _assigned(x: Node, index: Any, given: Any, function: str) -> Value:
    if function != "replace":
        if function not in _COMBINING:
            raise TypeError(f"numpy.{function}.at is not supported on nodes, as are {', '.join(_COMBINING)}")
        given = as_operand(function, "the value", given)
        if not np.can_cast(dtype := common_dtype(x, given), x.dtype, "same_kind"):
            raise TypeError(f"{function}.at: {dtype} cannot be stored in {x.dtype}; cast the array or the values")
        if function == "subtract":
            function, given = "add", -converted(function, given, x.dtype, x)
    if getattr(index, "dtype", None) == BOOL and index.ndim and not shapes_differ(index.shape, x.shape[: index.ndim]):
        # One value for all that a mask selects needs no count of them.
        value = converted("assignment", as_operand("assignment", "the value", given), x.dtype, x)
        trailing = x.shape[index.ndim :]
        if can_broadcast(value.shape, trailing):
            mask = reshape(on_device_of(index, x), (*x.shape[: index.ndim], *(1,) * len(trailing)))
            return where(mask, value if function == "replace" else elementwise(function, x, value), x)
    path, shape = _path(x.spec, [Region(None, operator.getitem, (index,))])
    like = next((index for link in path for index in link.indices if isinstance(index, Node)), x)
    value = _fitted(given, shape, x, like)
    if function != "replace" and not (path and isinstance(path[-1].op, Gather)):
        function, value = "replace", elementwise(function, _read(x, path), value)
    if not _selects(path):
        return UpdateSlices(((0,) * x.ndim,), ((1,) * x.ndim,))(x, _written(None, path, value))
    return _written(x, path, value, function)


def _fitted(given: Any, shape: Shape, x: Node, like: Node | None = None) -> Value:
    """`given` in the type of `x`, cast as NumPy's assignment casts, and stretched to `shape`."""
    if isinstance(given, list | tuple) and _holds_node(given):
        given = np.stack([_fitted(entry, shape[1:], x) for entry in given])
    value = converted("assignment", as_operand("assignment", "the value", given), x.dtype, x)
    surplus = max(value.ndim - len(shape), 0)
    if any(size != 1 for size in value.shape[:surplus]) or not can_broadcast(value.shape[surplus:], shape):
        raise ValueError(f"assignment: a value of shape {value.shape} cannot be broadcast to the selected {shape}")
    value = lifted(on_device_of(value, x), x if like is None else like)
    return broadcast_to(reshape(value, value.shape[surplus:]), shape)


def _holds_node(entries: Any) -> bool:
    return isinstance(entries, Node) or (isinstance(entries, list | tuple) and any(map(_holds_node, entries)))


def _target(name: str, array: Any) -> Node:
    if not isinstance(array, Node):
        raise TypeError(f"numpy.{name}: a node cannot be written into a plain array; make that with like=node")
    return array


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target, source = _target("copyto", dst), as_operand("copyto", "src", src)
    dtype = source.dtype if hasattr(source, "dtype") else common_dtype(target, source)
    if not np.can_cast(dtype, target.dtype, casting):
        raise TypeError(f"copyto: {dtype} cannot be stored in {target.dtype} with casting={casting!r}")
    value = _fitted(source, target.shape, target)
    target[...] = value if where is True else NUMPY_FUNCTIONS[np.where](where, value, target)


@implements(np.put)
def _put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    target, places = _target("put", a), ravel(as_indices("put", "ind", ind))
    if mode != "raise":
        places = take(positions(target.size, target), places, mode=mode)
    values = getitem(ravel(source := as_numeric("put", "v", v)), positions(places.size, target) % source.size)
    target[...] = reshape(_assigned(ravel(target), places, values, "replace"), target.shape)


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    target, index = _target("put_along_axis", arr), as_indices("put_along_axis", "indices", indices)
    if index.ndim != target.ndim:
        raise ValueError(f"put_along_axis: arr has shape {target.shape} and indices {index.shape}, of another rank")
    places = [positions_along(size, other, target.ndim, target) for other, size in enumerate(target.shape)]
    places[parse_axis("put_along_axis", axis, target.ndim)] = index
    target[tuple(places)] = values


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    target, source = _target("fill_diagonal", a), as_numeric("fill_diagonal", "val", val)
    if target.ndim < 2 or (target.ndim > 2 and len(set(target.shape)) > 1):
        raise ValueError(f"fill_diagonal: shape {target.shape} is neither a matrix nor of one size on all axes")
    places = np.arange(min(map(int, target.shape)))
    target[(places,) * target.ndim] = getitem(ravel(source), places % source.size)
