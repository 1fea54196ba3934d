"""What the compiler is given, and the mutable form of it that passes rewrite."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from stridewise.compiler.cell import Cell
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, Size, shapes_differ
from stridewise.core.dtypes import DType
from stridewise.core.messages import listing, quoted
from stridewise.core.op import Op, as_tuple, inferred_specs
from stridewise.core.spec import Spec
from stridewise.ir.function import Function, Step
from stridewise.ir.sizes import Substitution, bind_sizes, holds_unknown_size, symbols_in


@dataclass(frozen=True, eq=False)
class Computation:
    """A function, and what is known of its inputs. The last ones are `stored`, and each run feeds the others."""

    function: Function
    stored: Sequence[Array | Cell] = ()  # A constant is an array that never changes, and a variable is a cell.
    trains: bool = False  # Whether the variables change after every run, so that nothing is worth deriving from them.


class UnboundSize(ValueError):
    def __init__(self, name: str, symbols: set[str]) -> None:
        super().__init__(f"node {quoted(name)} depends on the size {listing(sorted(symbols))}, which no feed gives")
        self.symbols = symbols


class _Feed(NamedTuple):
    slot: int
    name: str
    shape: Shape


@dataclass
class Program:
    """Steps over numbered slots. Each slot is written once: by a feed, a variable, a constant or a step.

    Its sizes may be unknown, until `specialise` puts in those of one run.
    """

    specs: list[Spec] = field(default_factory=list)  # By slot.
    feeds: list[int] = field(default_factory=list)  # In the order in which a run passes their arrays.
    variables: dict[int, Cell] = field(default_factory=dict)  # These may change between runs.
    constants: dict[int, Array] = field(default_factory=dict)  # These hold for the program's life.
    steps: list[Step] = field(default_factory=list)  # Writers come before readers.
    outputs: list[int] = field(default_factory=list)  # Any slot, even a leaf's, and perhaps twice.
    names: dict[int, str] = field(default_factory=dict)  # What a slot stands for, in errors and profiles.
    invariant: set[int] = field(default_factory=set)  # Leaves that change too seldom to derive from on every run.
    assumed: tuple[tuple[Shape, Shape], ...] = ()  # It only holds for sizes that make each of these pairs equal.
    # Pairs that a pass guessed to be equal. If they differ, the passes run again with None, which forbids guessing.
    guessed: tuple[tuple[Shape, Shape], ...] | None = ()
    is_body: bool = False  # Whether a branch or a loop calls it, so that even tiny steps should be native.
    bodies: tuple[object, ...] = ()  # Keeps alive the compiled bodies, to which its steps hold weak references.

    @classmethod
    def of(cls, computation: Computation) -> Program:
        function = computation.function
        fed = len(function.inputs) - len(computation.stored)
        stored = list(zip(function.inputs[fed:], computation.stored, strict=True))
        return cls(
            list(function.specs),
            list(function.inputs[:fed]),
            {slot: value for slot, value in stored if isinstance(value, Cell)},
            {slot: value for slot, value in stored if not isinstance(value, Cell)},
            list(function.steps),
            list(function.outputs),
            dict(enumerate(function.names or map(str, range(len(function.specs))))),
        )

    def function(self, inputs: Iterable[int]) -> Function:
        """The steps as a function of these slots."""
        return Function(tuple(self.specs), tuple(inputs), tuple(self.steps), tuple(self.outputs))

    def sizes(self, shapes: Sequence[Shape], given: Mapping[str, Size]) -> dict[str, Size]:
        """The value of each unknown size, for feeds of these shapes and with some `given`."""
        feeds = [_Feed(slot, self.names[slot], self.specs[slot].shape) for slot in self.feeds]
        return bind_sizes(dict(zip(feeds, shapes, strict=True)), given)

    def new_slot(self, spec: Spec, like: int | None = None) -> int:
        """A slot that has the name of `like`."""
        self.specs.append(spec)
        if like in self.names:
            self.names[len(self.specs) - 1] = self.names[like]
        return len(self.specs) - 1

    def add(self, op: Op, *inputs: int) -> int:
        """Append a step of one result, and give its slot."""
        spec = inferred_specs(op, *[self.specs[slot] for slot in inputs])
        assert isinstance(spec, Spec)
        self.steps.append(Step(op, inputs, (slot := self.new_slot(spec, inputs[0]),)))
        return slot

    def constant(self, value: Array, dtype: DType | None = None) -> int:
        array = np.array(value, dtype)
        array.flags.writeable = False
        self.constants[slot := self.new_slot(Spec(array.shape, array.dtype))] = array
        self.invariant.add(slot)
        return slot

    def with_steps(self, steps: Iterable[Step] = ()) -> Program:
        """A copy that has the same slots and other steps. Passes build on it, and leave the original alone."""
        return replace(
            self,
            specs=self.specs.copy(),
            constants=self.constants.copy(),
            steps=list(steps),
            names=self.names.copy(),
            invariant=self.invariant.copy(),
        )

    def reads(self) -> Counter[int]:
        """How often each slot is read. Being an output counts as a read."""
        return Counter([slot for step in self.steps for slot in step.inputs] + self.outputs)


def specialise(program: Program, shapes: Sequence[Shape], given: Mapping[str, Size] = {}) -> Program:
    """`program` with every size known but those that values decide. This makes the checks that had to wait."""
    substitution = Substitution(program.sizes(shapes, given))
    decided = {name for step in program.steps for name in step.op.new_sizes}
    result = program.with_steps()
    declared, specs = program.specs, result.specs
    for slot, shape in zip(program.feeds, shapes, strict=True):
        specs[slot] = Spec(shape, specs[slot].dtype)
    for step in program.steps:
        inputs = [specs[slot] for slot in step.inputs]
        if holds_unknown_size(step.op):
            substitution.unbound.clear()
            step = step._replace(op=substitution(step.op))
            if missing := symbols_in(*substitution.unbound) - decided:
                raise UnboundSize(program.names[step.outputs[0]], missing)
        elif inputs == [declared[slot] for slot in step.inputs]:
            result.steps.append(step)
            continue
        result.steps.append(step)
        try:
            inferred = as_tuple(step.op.infer(*inputs))
        except ValueError as error:
            name = program.names[step.outputs[0]]
            raise ValueError(f"node {quoted(name)} cannot be computed from feeds of these shapes: {error}") from None
        for slot, spec in zip(step.outputs, inferred, strict=True):
            specs[slot] = spec
            # Later nodes have the declared sizes in their attributes, and would silently go wrong.
            if (expected := substitution(declared[slot].shape)) != spec.shape and shapes_differ(expected, spec.shape):
                raise ValueError(
                    f"node {quoted(program.names[slot])} was built with shape {declared[slot].shape}, which is "
                    f"{expected} for these feeds, but comes out as {spec.shape}; where unknown sizes meet, feed "
                    "equal ones or declare one as 1"
                )
    return result
