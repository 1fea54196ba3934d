"""Which traced values would share memory in NumPy, so that a change in place never goes unseen.

`a += b` and `a[i] = b` compute a new node, for which `a` stands from then on. An array and its sure views are a family:
a change to one goes to the array, its head, from which the others are read anew. Whether NumPy's reshape copies depends
on the layout, so its result heads a family of its own. Reading what another family may have changed is an error.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stridewise.core.dims import Dim, Shape, known

# Where these give a view, they do so in any layout, and NumPy writes through it.
SURELY_VIEWING = {
    *(operator.getitem, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d, np.flip),
    *(np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.linalg.matrix_transpose),
    *(np.split, np.array_split, getattr(np, "unstack", None)),
}

# These may give views of their first argument. `gives_view` says when.
VIEWING = {
    *SURELY_VIEWING,
    *(np.reshape, np.ravel, np.real, np.diagonal, np.linalg.diagonal, np.diag),
    *(np.broadcast_to, np.astype, np.diff, np.imag),
    np.lib.stride_tricks.sliding_window_view,
}

# Where these give a view of the same shape, it is the very same array.
PASSING_THROUGH = (np.astype, np.diff, np.real, np.atleast_1d, np.atleast_2d)

# After these, where an element lies along one axis depends on the sizes of others.
_MIXING_AXES = (np.reshape, np.ravel, np.diagonal, np.linalg.diagonal, np.diag)


class StaleView(TypeError):
    """A value was read after a change in place to memory that it may share."""


def gives_view(function: Callable[..., Any], source: Any, rest: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if function is operator.getitem:
        entries = rest[0] if isinstance(rest[0], tuple) else rest
        integers = sum(isinstance(entry, Dim) or stands_for_scalar(entry) for entry in entries)
        others = sum(entry is None or entry is Ellipsis or isinstance(entry, slice) for entry in entries)
        return integers + others == len(entries) and (others > 0 or integers < source.ndim)
    if function is np.astype:
        return not kwargs.get("copy", True) and source.dtype == (rest[0] if rest else kwargs["dtype"])
    if function is np.imag:
        return bool(source.dtype.kind == "c")
    if function is np.diff:
        return bool((rest[0] if rest else kwargs.get("n")) == 0)
    if function in (np.diag, getattr(np, "unstack", None)):
        return bool(source.ndim > 1)
    return True


def is_basic_index(index: Any) -> bool:
    """Whether `index` holds only integers, slices of them, None and an ellipsis."""
    entries = index if isinstance(index, tuple) else (index,)
    parts = [(entry.start, entry.stop, entry.step) if isinstance(entry, slice) else (entry,) for entry in entries]
    return all(p is None or p is Ellipsis or isinstance(p, int | np.integer | Dim) for p in itertools.chain(*parts))


def is_in_c_order(value: Any) -> bool:
    """Whether `value` is a number or a C-contiguous array, or a node that would surely be one in NumPy."""
    if isinstance(value, np.ndarray):
        return value.flags.c_contiguous
    return isinstance(value, (float, int, complex, np.generic)) or getattr(value, "in_c_order", False) is True


def stands_for_scalar(value: Any) -> bool:
    """Whether `value` is a number, or a node for one. Unlike an array with no axes, a number never changes."""
    return isinstance(value, float | int | complex | np.generic) or getattr(value, "is_scalar", False) is True


@dataclass(eq=False, slots=True)
class Region:
    """The view `function(parent, *rest, **kwargs)`, or this `part` of several. Without a parent, a whole array."""

    parent: Region | None = None
    function: Callable[..., Any] = np.asarray
    rest: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    part: int | None = None

    def since(self, ancestor: Region | None = None) -> list[Region]:
        """The views that lead here from `ancestor`, or from the whole array."""
        steps, region = [], self
        while region is not ancestor and region.parent is not None:
            steps.append(region)
            region = region.parent
        return steps[::-1]

    def within(self, array: Any, is_collapsed: bool = False) -> tuple[Any, bool]:
        """This region of `array`, and whether that is exact. A step that cannot be followed leaves it too wide.

        In a collapsed array, one element stands for all along each axis of unknown size.
        """
        for step in self.since():
            try:
                view = step.function(array, *step.rest, **(step.kwargs or {}))
            except (TypeError, IndexError, ValueError):  # An argument is a node, or does not fit an unknown size.
                return array, False
            view = view if step.part is None else view[step.part]
            if is_collapsed and (step.function in _MIXING_AXES or not view.size):
                return array, False
            array = view
        return array, True


class Memory:
    """The changes made to one array, through itself or through its views."""

    __slots__ = ("_positions", "_stamped", "_stamps", "in_c_order", "shape", "values", "writes")

    def __init__(self, shape: Shape, in_c_order: bool) -> None:
        self.shape, self.in_c_order = shape, in_c_order
        self.writes: list[Region] = []
        self.values: dict[Region, Any] | None = None  # If wanted, what each region last took, the newest last.
        self._stamped = 0

    def has_changed(self, region: Region, since: int) -> bool:
        """Whether any write but the first `since` may have touched `region`."""
        shape = tuple(1 if isinstance(size, Dim) else size for size in self.shape)
        is_collapsed = shape != self.shape
        if not self._stamped:
            self._positions = np.arange(math.prod(shape)).reshape(shape)
            self._stamps = np.zeros(math.prod(shape), np.int32)  # For each element, the number of the last write to it.
        for written in self.writes[self._stamped :]:
            self._stamped += 1
            self._stamps[written.within(self._positions, is_collapsed)[0]] = self._stamped
        return bool(self._stamps[region.within(self._positions, is_collapsed)[0]].max(initial=0) > since)


class Alias:
    """A node's place in a memory. It accounts for the first `seen` writes; `latest` is its value after those.

    A sure view has the node that is its family's `head`. A head may have `pieces` that `latest` does not hold yet.
    """

    __slots__ = ("head", "latest", "memory", "pieces", "region", "seen")

    def __init__(self, memory: Memory, region: Region, seen: int = 0) -> None:
        self.memory, self.region, self.seen = memory, region, seen
        self.head: Any = None
        self.latest: Any = None
        self.pieces: Any = None

    def view(self, *step: Any) -> Alias:
        """The alias of a view, which `step` describes as for a `Region`."""
        return Alias(self.memory, Region(self.region, *step), self.seen)

    def is_copied_by(self, function: Callable[..., Any], shape: Shape) -> bool:
        """Whether NumPy surely copies this region when `function`, reshape or ravel, gives it `shape`."""
        sizes = (*self.memory.shape, *shape)
        if not self.memory.in_c_order or self.region.parent is None or any(isinstance(size, Dim) for size in sizes):
            return False
        view, is_exact = self.region.within(np.empty(known(self.memory.shape), bool))
        if not is_exact or view.flags.c_contiguous:
            return False
        # Ravel wants adjacent elements. Reshape merges two axes only if one's stride spans the other.
        view, cuts = view.squeeze(), set(itertools.accumulate(known(shape), operator.mul))
        return function is np.ravel or any(
            view.strides[axis - 1] != view.strides[axis] * view.shape[axis] and math.prod(view.shape[:axis]) not in cuts
            for axis in range(1, view.ndim)
        )

    def write(self, value: Any) -> None:
        self.note(self.region, value)
        self.settle(value)

    def note(self, region: Region, value: Any) -> None:
        """Log a write to this region or to a part of it, for which this alias accounts."""
        memory = self.memory
        memory.writes.append(region)
        self.seen = len(memory.writes)
        if memory.values is not None:
            memory.values.pop(region, None)
            memory.values[region] = value

    def settle(self, value: Any) -> None:
        """Take `value`, which accounts for every write."""
        self.latest, self.pieces, self.seen = value, None, len(self.memory.writes)
        if self.region.parent is None and self.memory.values is not None:
            self.memory.values = {self.region: value}

    def is_current(self) -> bool:
        """Whether it accounts for every write that may have touched it."""
        if self.seen < len(self.memory.writes) and self.memory.has_changed(self.region, self.seen):
            return False
        self.seen = len(self.memory.writes)
        return True

    def check(self) -> None:
        if not self.is_current():
            raise StaleView(
                "a value is read after an array that may share its memory (a reshape, broadcast or diagonal of it, or "
                "the array that it is one of) was changed in place, which grad and jit cannot follow; to change only "
                "that array, write a = a * b instead of a *= b, or take a .copy() first; to change both, assign to "
                "the original array and reshape it afterwards"
            )
