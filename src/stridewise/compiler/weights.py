"""What runs read apart from their feeds: variables, what is derived from them, and their packed forms."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from stridewise.compiler.cell import Cell
from stridewise.compiler.program import Program
from stridewise.core.backend import Array, Backend, on_device
from stridewise.ir.function import evaluate, needed_steps

# Constants up to this size are told apart by their contents, and are folded while a program is optimised.
SMALL_CONSTANT = 256

_MAX_BINDINGS = 32

Bound = TypeVar("Bound")


class Weight(NamedTuple):
    array: Array
    stamp: int  # The sum of the versions behind it, which grows with every assignment to one of them.
    packings: dict[Hashable, Array]

    def packed(self, key: Hashable, pack: Callable[[Array], Array]) -> Array:
        if key not in self.packings:
            self.packings[key] = pack(self.array)
        return self.packings[key]


class _Binding(NamedTuple):
    value: object
    versions: list[int]  # Of the variables that it was made from.
    epoch: object  # When they last had those.


class Store:
    """The latest weights of one graph. Programs that derive a weight in the same way share one copy of it."""

    def __init__(self) -> None:
        self.weights: dict[int, Weight] = {}
        self.bindings: dict[Hashable, _Binding] = {}
        self._numbers: dict[Hashable, int] = {}
        self._fresh = itertools.count()
        self._identified: dict[int, Array] = {}

    def identity(self, array: Array) -> int:
        self._identified[id(array)] = array  # While it lives, no other array has its id.
        return id(array)

    def number(self, *derivation: Hashable) -> int:
        return self._numbers.setdefault(derivation, next(self._fresh))


class Weights:
    """The outputs of a program without feeds, each computed again only after a variable behind it is assigned.

    Threads need no lock: each checks the stamps of what it takes from the store, and at worst repeats work.
    """

    def __init__(self, program: Program, backend: Backend, store: Store, exact: bool) -> None:
        self.slots = program.outputs
        self._program, self._xp, self._store, self._bindings = program, backend.xp, store.weights, store.bindings
        numbers = {slot: store.number(cell, backend) for slot, cell in program.variables.items()}
        for slot, array in program.constants.items():
            numbers[slot] = store.number(contents(array) or store.identity(array), backend)
        for op, inputs, outputs in program.steps:
            sources = tuple([numbers[slot] for slot in inputs])
            numbers.update({slot: store.number(op, sources, index, exact) for index, slot in enumerate(outputs)})
        self.numbers = tuple([numbers[slot] for slot in self.slots])  # Their keys in the store.
        self._cells = list(program.variables.values())

    def bound(self, key: Hashable, bind: Callable[[list[Weight]], Bound]) -> Bound:
        """`bind` of the current weights, kept under a `key` that stands for these weights and that function."""
        epoch, found = Cell.epoch, self._bindings.get(key)
        if found is None or found.epoch is not epoch:
            versions = [cell.version for cell in self._cells]
            if found is None and len(self._bindings) >= _MAX_BINDINGS:
                self._bindings.clear()
            value = found.value if found and found.versions == versions else bind(self._current(versions))
            found = self._bindings[key] = _Binding(value, versions, epoch)
        return found.value  # type: ignore[return-value]

    def _current(self, versions: list[int]) -> list[Weight]:
        """One weight for each of `slots`."""
        program = self._program
        stamps = dict.fromkeys(program.constants, 0) | dict(zip(program.variables, versions, strict=True))
        for _, inputs, outputs in program.steps:
            stamps.update(dict.fromkeys(outputs, sum([stamps[slot] for slot in inputs])))
        found = {slot: self._store.get(number) for slot, number in zip(self.slots, self.numbers, strict=True)}
        weights = {slot: weight for slot, weight in found.items() if weight and weight.stamp == stamps[slot]}
        if any(weight and slot not in weights for slot, weight in found.items()):
            self._bindings.clear()  # They would keep the old weights alive.
        for slot, array in self._compute(found.keys() - weights.keys()).items():
            weights[slot] = Weight(array, stamps[slot], {})
        ordered = [weights[slot] for slot in self.slots]
        self._store.update(zip(self.numbers, ordered, strict=True))
        return ordered

    def _compute(self, wanted: set[int]) -> dict[int, Array]:
        program, xp = self._program, self._xp
        needed = replace(program, steps=needed_steps(program.steps, wanted), outputs=list(wanted))
        leaves = program.constants | {slot: cell.array for slot, cell in program.variables.items()}
        inputs = needed.reads().keys() & leaves.keys()
        arrays = evaluate(needed.function(inputs), [on_device(xp, leaves[slot]) for slot in inputs])
        return {slot: _sealed(xp.asarray(array, order="C")) for slot, array in zip(needed.outputs, arrays, strict=True)}


def contents(array: Array) -> Hashable | None:
    """A key that equal small constants share, and None for any other."""
    is_small = isinstance(array, np.ndarray) and array.size <= SMALL_CONSTANT
    return (array.dtype, array.shape, array.tobytes()) if is_small else None


def _sealed(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        array.flags.writeable = False
    return array
