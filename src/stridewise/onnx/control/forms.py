"""Giving one layout to the values that meet after a branch, or at the start of a loop's turn.

A form is a nest of `Spec`s, in which a size of None differs between those values.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from stridewise.core.dims import Shape, maximum
from stridewise.core.dtypes import INT64
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.ir.sizes import symbols_in
from stridewise.onnx.containers import Maybe, Rows, filled, is_container, is_sequence, mapped
from stridewise.ops.array.creation import full
from stridewise.ops.array.pad import pad
from stridewise.ops.array.reshape import expand_dims
from stridewise.ops.array.slicing import concatenate
from stridewise.ops.control.branches import FLAG
from stridewise.ops.general import lifted


class Diverging(Exception):
    """Values that meet differ in rank."""


def form_of(nest: Any, specs: Sequence[Spec], hidden: Collection[str] = ()) -> Any:
    """For tensors of these specs. The `hidden` symbols mean nothing where the values meet."""
    shapes: Any = [tuple([size if symbols_in(size).isdisjoint(hidden) else None for size in x.shape]) for x in specs]
    return filled(nest, map(Spec, shapes, [spec.dtype for spec in specs]))


def joined(a: Any, b: Any) -> Any:
    """The least form that holds both."""
    if a is None and b is None:
        return None
    if a is None or b is None or Maybe in (type(a), type(b)):
        contents = [x.content if type(x) is Maybe else x for x in (a, b) if x is not None]
        return Maybe(FLAG, functools.reduce(joined, contents))
    if type(a) is type(b) is list and len(a) == len(b):
        return [*map(joined, a, b)]
    if is_sequence(a) and is_sequence(b):
        counts = {len(x) if type(x) is list else x.rows.shape[0] for x in (a, b)}
        parts = [_form_of_rows(x) for x in (a, b) if x != []]
        return _form_of_all(parts, counts.pop() if len(counts) == 1 else None, is_chain=False)
    if is_container(a) or is_container(b) or a.dtype != b.dtype:
        raise ValueError(f"{_described(a)} and {_described(b)} cannot stand for one value")
    if a.ndim != b.ndim:
        raise Diverging(f"the ranks {a.ndim} and {b.ndim}")
    shape: Any = tuple([m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)])
    return Spec(shape, a.dtype)


def _form_of_rows(form: Any) -> Rows:
    if type(form) is Rows:
        return form
    parts = [Rows(Spec((1, *x.shape), x.dtype), [None] * x.ndim) for x in form]
    return _form_of_all(parts, len(form), is_chain=len(form) > 1)


def _form_of_all(parts: Sequence[Rows], count: Any, is_chain: bool) -> Rows:
    """That which holds any one of `parts` or, with `is_chain`, all of them in a row."""
    rank, vector = max(len(x.sizes) for x in parts), Spec((count,), INT64)
    added = [rank - len(x.sizes) for x in parts]
    shapes = [(1,) * more + x.rows.shape[1:] for x, more in zip(parts, added, strict=True)]
    row = functools.reduce(joined, map(Spec, shapes, [x.rows.dtype for x in parts]))
    padded = zip(*([None] * more + x.sizes for x, more in zip(parts, added, strict=True)), strict=True)
    sizes = [vector if any(own) or (is_chain and n is None) else None for own, n in zip(padded, row.shape, strict=True)]
    return Rows(
        Spec((count, *row.shape), row.dtype), sizes, vector if any(added) or any(x.ranks for x in parts) else None
    )


def _described(form: Any) -> str:
    return "a sequence" if is_sequence(form) else f"a tensor of {form.dtype}"


def conformed(value: Any, form: Any, like: Value) -> Any:
    """`value`, nested as `form` is. `like` is a node, for the arrays that this adds."""

    def zeros(spec: Spec) -> Value:
        return full([0 if size is None else size for size in spec.shape], 0, spec.dtype, like=like)

    if type(form) is Maybe:
        if type(value) is Maybe:
            return Maybe(value.is_there, conformed(value.content, form.content, like))
        content = mapped(zeros, form.content) if value is None else conformed(value, form.content, like)
        return Maybe(lifted(np.array(value is not None), like), content)
    if type(form) is not Rows:
        return value
    if type(value) is list and not value:
        return mapped(zeros, form)
    rows = _raised(as_rows(value), len(form.sizes))
    sizes = [None if x is None else _sizes_along(rows, axis) for axis, x in enumerate(form.sizes)]
    return Rows(rows.rows, sizes, form.ranks and _ranks(rows))


def as_rows(sequence: Any) -> Rows:
    if type(sequence) is Rows:
        return sequence
    if not sequence:
        raise ValueError("its sequence is empty")
    return chained([Rows(expand_dims(item, 0), [None] * item.ndim) for item in sequence])


def chained(parts: Sequence[Rows]) -> Rows:
    """One sequence after another."""
    if len({part.rows.dtype for part in parts}) > 1:
        raise ValueError("a sequence must hold tensors of one type")
    parts = [_raised(part, max(len(x.sizes) for x in parts)) for part in parts]
    columns = [*zip(*(part.rows.shape[1:] for part in parts), strict=True)]
    shape = tuple([maximum(*column) for column in columns])
    sizes = [
        concatenate([_sizes_along(part, axis) for part in parts])
        if len(set(column)) > 1 or any(part.sizes[axis] is not None for part in parts)
        else None
        for axis, column in enumerate(columns)
    ]
    ranks = concatenate([*map(_ranks, parts)]) if any(part.ranks is not None for part in parts) else None
    return Rows(concatenate([_padded(part.rows, shape) for part in parts]), sizes, ranks)


def _raised(sequence: Rows, rank: int) -> Rows:
    if not (added := rank - len(sequence.sizes)):
        return sequence
    rows = expand_dims(sequence.rows, tuple(range(1, 1 + added)))
    return Rows(rows, [*[None] * added, *sequence.sizes], _ranks(sequence))


def _ranks(sequence: Rows) -> Value:
    rows, sizes, ranks = sequence
    return full(rows.shape[:1], len(sizes), INT64, like=rows) if ranks is None else ranks


def _sizes_along(sequence: Rows, axis: int) -> Value:
    rows, sizes = sequence.rows, sequence.sizes[axis]
    return full(rows.shape[:1], rows.shape[axis + 1], INT64, like=rows) if sizes is None else sizes


def _padded(rows: Value, shape: Shape) -> Value:
    widths = [(0, new - old) for new, old in zip(shape, rows.shape[1:], strict=True)]
    return rows if rows.shape[1:] == shape else pad(rows, [(0, 0), *widths])
