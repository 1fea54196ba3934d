"""Mapping a function over an axis."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import stridewise.transforms.batching_rules  # noqa: F401
from stridewise.compiler.ownership import owned
from stridewise.core import arguments
from stridewise.core.dims import Dim, differ
from stridewise.core.messages import quoted, shortened
from stridewise.core.node import Node, Value, current, detached
from stridewise.core.overrides import NUMPY_FUNCTIONS
from stridewise.core.values import as_numeric
from stridewise.ops.array.gather import take
from stridewise.ops.array.reshape import moveaxis, reshape
from stridewise.transforms.batching import Batching, Operand
from stridewise.transforms.transformed import Transformed
from stridewise.transforms.trees import flatten


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that calls `f` on each slice of its arguments along `in_axes`, and stacks the results on `out_axes`.

    Each is an axis, None for what all calls share, or a nest of these that matches the top of the arguments or of the
    result. Keyword arguments are mapped along their first axis. `f` runs once, with each op on the whole batch.
    """
    if not callable(f):
        raise TypeError(f"vmap: f must be a function, but is a {type(f).__name__}")
    for name, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
        for axis in flatten(axes)[0]:
            arguments.integer("vmap", name, axis, least=-arguments.MAX_ARGUMENT)
    return Mapped(f, in_axes, out_axes)


class Mapped(Transformed):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        in_axes, out_axes = self._options
        leaves, structure = flatten((args, kwargs))
        positional, named = structure.children
        axes = positional.leaves_of(in_axes, "vmap", "in_axes", is_prefix=True)
        paths = [*positional.paths("args"), *named.paths("kwargs")]
        mapped = {
            at: _rows(paths[at], leaves[at], axis)
            for at, axis in enumerate(axes + [0] * (len(leaves) - len(axes)))
            if axis is not None
        }
        if not mapped:
            raise ValueError(f"vmap: in_axes is {quoted(in_axes)}, which maps no array of this call")
        like = min(mapped.values(), key=lambda rows: isinstance(rows.shape[0], Dim))
        if any(differ(rows.shape[0], like.shape[0]) for rows in mapped.values()):
            sizes = {paths[at]: rows.shape[0] for at, rows in mapped.items()}
            raise ValueError(f"vmap: the mapped axes must have one size, but have {quoted(sizes)}")
        leaves = [leaf.view(_Shared) if type(leaf) is np.ndarray else leaf for leaf in leaves]
        with Batching() as batching:
            for at, rows in mapped.items():
                # Unless unknown sizes agree, this fails when the graph runs.
                leaves[at] = batching.wrap(Operand(reshape(rows, (like.shape[0], *rows.shape[1:]))))
                leaves[at].is_scalar = rows.ndim == 1
            args, kwargs = structure.build(leaves)
            results, nesting = flatten(self.f(*args, **kwargs))
        stacked = []
        axes = nesting.leaves_of(out_axes, "vmap", "out_axes", is_prefix=True)
        for path, result, axis in zip(nesting.paths("result"), results, axes, strict=True):
            y = batching.split(current(as_numeric("vmap", path, result)))
            if axis is None and y.is_batched:
                raise ValueError(f"vmap: out_axes is None for {shortened(path)}, but that differs between the examples")
            stacked.append(y.value if axis is None else moveaxis(y.rows(like), 0, _axis(path, axis, y.spec.ndim + 1)))
        return nesting.build(owned(stacked, borrowed=[*mapped.values(), *leaves]))


class _Shared(np.ndarray):
    """An argument that is not mapped. A plain array would refuse an index that is."""

    def __getitem__(self, index: Any) -> Any:
        if any(isinstance(part, Node) for part in flatten(index)[0]):
            return NUMPY_FUNCTIONS[operator.getitem](np.asarray(self), index)
        return super().__getitem__(index)

    def take(self, indices: Any, axis: Any = None, out: Any = None, mode: Any = "raise") -> Any:
        if isinstance(indices, Node) and out is None:
            return take(self, indices, axis, mode=mode)
        return super().take(indices, axis, out, mode)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else array.view(_Shared)


def _rows(path: str, leaf: Any, axis: int) -> Value:
    value = detached(current(as_numeric("vmap", path, leaf)))
    return moveaxis(value, _axis(path, axis, value.ndim), 0)


def _axis(path: str, axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(
            f"vmap: {shortened(path)} cannot be mapped along axis {axis}, for it has {ndim} axes; a list is a nest, "
            "so pass an array, or give None as the axis of what all examples share"
        )
    return axis
