"""What an op declares about itself, for passes and transforms to read. By default nothing is known.

An op makes most declarations by annotating its fields, with the types here or with `AxisRole` and `Valid`.
"""

import functools
import sys
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeAlias

from stridewise.core.dims import Shape, Size
from stridewise.core.spec import Spec, channels_last_order, spatial_axes

Labels: TypeAlias = tuple[int | None, ...]
Groups: TypeAlias = tuple[Container[int], ...]

ALL_INPUTS = range(sys.maxsize)


class Reach(NamedTuple):
    """Along one axis, result cell o reads only cells i with -before <= i * factor - o * stride <= after.

    Away from the ends, shifting the input by `stride` cells shifts the result by `factor`.
    """

    before: Size = 0
    after: Size = 0
    stride: int = 1
    factor: int = 1

    def adjoint(self) -> "Reach":
        return Reach(self.after, self.before, self.factor, self.stride)


class AxisMap(NamedTuple):
    """A label for each axis of each input and result, as in einsum. An axis without one, None, is read whole.

    Along axes of one label, each result cell is made in the same way from the input cells at its own place, or
    from those in the label's `reach`. An input axis of size 1 may be broadcast.
    """

    inputs: tuple[Labels, ...]
    results: tuple[Labels, ...]
    reach: Mapping[int, Reach] = {}


class AxisOrder(NamedTuple):
    """For each new axis, the old one that it was, or None for an added axis, which has the size `added`."""

    sources: Labels
    added: Size = 1

    @property
    def old_ndim(self) -> int:
        return len(self.sources) - self.sources.count(None)

    def place(self, axis: int) -> int:
        return self.sources.index(axis % self.old_ndim)

    def arranged(self, entries: Sequence[Any], fill: Any) -> tuple[Any, ...] | None:
        """Entries that belong to the old axes, in the new order. None if they are for another rank."""
        fits = len(entries) == self.old_ndim
        return tuple(fill if axis is None else entries[axis] for axis in self.sources) if fits else None

    def of_operand(self, labels: Labels, first: Labels) -> Labels:
        """The `sources` of an input or result, from its labels and the first input's. It may lack some axes."""
        if len(labels) == len(first):
            return self.sources
        shared = [axis for axis in self.sources if axis is None or first[axis] in labels]
        return tuple(None if axis is None else labels.index(first[axis]) for axis in shared)


class AxisRole(NamedTuple):
    """Annotates a field that refers to axes. An op that has one must have one on every such field."""

    follow: Callable[[Any, AxisOrder], Any]  # The field's value for axes in a new order, or None if it has none.
    whole: Callable[[Any, int], Iterable[int]] | None = None  # From the value and the rank: the axes read whole.


class Valid(NamedTuple):
    """Annotates a field with a condition that a file must meet. The public functions check their own arguments."""

    must: str
    holds: Callable[[Any, Any], bool]  # Of the value, and the op or window that has it.


def between(least: float, most: float) -> Valid:
    return Valid(f"be from {least} to {most}", lambda value, _: least <= value <= most)


def per_axis(fill: Any) -> AxisRole:
    """For a field with an entry for each axis, which is `fill` for an added one."""
    return AxisRole(lambda entries, order: order.arranged(entries, fill))


def _follow_channels(is_last: bool, order: AxisOrder) -> bool | None:
    plain, to_last = tuple(range(order.old_ndim)), channels_last_order(order.old_ndim)
    to_first = tuple(map(to_last.index, plain))
    return {to_first if is_last else to_last: not is_last, plain: is_last}.get(order.sources)  # type: ignore[arg-type]


WholeAxis: TypeAlias = Annotated[int, AxisRole(lambda axis, order: order.place(axis), lambda axis, n: [axis % n])]
WholeAxes: TypeAlias = Annotated[
    tuple[int, ...], AxisRole(lambda axes, order: tuple(sorted(map(order.place, axes))), lambda axes, _: axes)
]
ChannelsLast: TypeAlias = Annotated[bool, AxisRole(_follow_channels, lambda is_last, n: spatial_axes(n, is_last))]
_RESULT_SHAPE = AxisRole(lambda shape, order: order.arranged(shape, order.added))
FullShape: TypeAlias = Annotated[Shape, _RESULT_SHAPE]


class Facts:
    """The part of `Op` that describes it. `tests/test_facts.py` checks every op's claims against its results."""

    infer: Callable[..., Any]

    # Whether each result cell is one function of the input cells that are broadcast to it.
    is_elementwise: ClassVar[bool] = False

    # Whether it works on matrices, and broadcasts the axes before the last two, as `np.matmul` does.
    takes_stacks: ClassVar[bool] = False

    # Whether inputs may be complex. Its gradient rule then gives that of the real parts plus i times that of the
    # imaginary ones: for a holomorphic function, dy times the conjugate of the derivative.
    takes_complex: ClassVar[bool] = False

    # Whether the first input gives only its shape, so that its values may lie in any order.
    reads_shape_only: ClassVar[bool] = False

    # Whether its result is its first input with some cells changed, as `overwrite` does in place.
    overwrites: ClassVar[bool] = False
    overwrite: Callable[..., None]

    # The symbols in its results' shapes that the inputs' values decide. It is a field of any op that has some, and a
    # recorder gives each call its own.
    new_sizes: tuple[str, ...] = ()

    @property
    def linear_in(self) -> Groups:
        """Groups of input positions. With the other inputs held fixed, the op is linear in a group taken as one."""
        return ()

    def unchanged_input(self, *numbers: float | None) -> int | None:
        """Which input is the result, provided that they have one spec. `numbers` are the inputs known to be one."""
        return None

    def axis_map(self, *inputs: Any) -> AxisMap:
        if self.is_elementwise:
            return self.broadcasting(*inputs)
        roles = [(getattr(self, name), role.whole) for name, role in self._axis_roles() if role.whole]
        if roles:
            return self.aligned(inputs, {axis: None for value, whole in roles for axis in whole(value, inputs[0].ndim)})
        return self._labelled(inputs, lambda ndim: (None,) * ndim)

    def for_axes(self, order: AxisOrder) -> Self | None:
        """The op that does the same once the first input's axes are in `order`, if there is one.

        The other inputs and the results are as `order.of_operand` says. An elementwise op's must have one rank.
        """
        changes = {name: role.follow(getattr(self, name), order) for name, role in self._axis_roles()}
        if not changes:
            return self if self.is_elementwise else None
        return None if None in changes.values() else replace(self, **changes)  # type: ignore[type-var]

    def resized(self, shape: Shape) -> Self:
        """The op that gives a first result of `shape`, from inputs that are cut to match along labelled axes."""
        changes = {name: shape for name, role in self._axis_roles() if role is _RESULT_SHAPE}
        return replace(self, **changes) if changes else self  # type: ignore[type-var]

    def unwrapped(self) -> Self:
        """The op with other borders in place of those that wrap round its first input, and so hide its reach."""
        return self

    def broadcasting(self, *inputs: Spec) -> AxisMap:
        """The map in which axes line up from the last."""
        return self._labelled(inputs, lambda ndim: tuple(range(-ndim, 0)))

    def aligned(self, inputs: Sequence[Spec], reach: Mapping[int, Reach | None], *weights: Labels) -> AxisMap:
        """The map in which each axis is labelled by its number in the first input, unless its `reach` is None.

        An operand of lower rank lacks those axes. `weights` are the labels of any last inputs that differ from this.
        """
        full = tuple(axis if reach.get(axis, True) else None for axis in range(inputs[0].ndim))
        by_ndim = {len(labels): labels for labels in (tuple(axis for axis in full if axis is not None), full)}
        labels, results, _ = self._labelled(inputs, lambda ndim: by_ndim.get(ndim, (None,) * ndim))
        windows = {axis: cells for axis, cells in reach.items() if cells and cells != Reach()}
        return AxisMap((*labels[: len(inputs) - len(weights)], *weights), results, windows)

    @classmethod
    @functools.cache
    def _axis_roles(cls) -> list[tuple[str, AxisRole]]:
        fields = getattr(cls, "__dataclass_fields__", {}).values()
        notes = [(field.name, note) for field in fields for note in getattr(field.type, "__metadata__", ())]
        return [(name, note) for name, note in notes if isinstance(note, AxisRole)]

    def _labelled(self, inputs: Sequence[Spec], labels: Callable[[int], Labels]) -> AxisMap:
        results = self.infer(*inputs)
        sides = inputs, [results] if isinstance(results, Spec) else results
        given, made = (tuple(labels(spec.ndim) for spec in specs) for specs in sides)
        return AxisMap(given, made)


def sole_input(op: Facts, *numbers: float | None) -> int | None:
    """The `unchanged_input` of an op that does nothing but change the spec of its one input."""
    return 0 if len(numbers) == 1 else None
