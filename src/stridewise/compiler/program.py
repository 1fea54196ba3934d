"""What a run computes, without names: the form that is optimised and executed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from stridewise.builder.nodes import GraphNode
from stridewise.compiler.cell import Cell
from stridewise.core.backend import Array
from stridewise.core.dims import Shape
from stridewise.core.op import Op, inferred_specs
from stridewise.core.spec import Spec
from stridewise.ir.function import Step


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
    nodes: dict[int, GraphNode] = field(default_factory=dict)  # What a slot stands for, in errors and profiles.
    invariant: set[int] = field(default_factory=set)  # Leaves that change too seldom to derive from on every run.
    assumed: tuple[tuple[Shape, Shape], ...] = ()  # It only holds for sizes that make each of these pairs equal.

    def new_slot(self, spec: Spec, like: int | None = None) -> int:
        """A slot that stands for the same node as `like`."""
        self.specs.append(spec)
        if like in self.nodes:
            self.nodes[len(self.specs) - 1] = self.nodes[like]
        return len(self.specs) - 1

    def add(self, op: Op, *inputs: int) -> int:
        """Append a step of one result, and give its slot."""
        spec = inferred_specs(op, *[self.specs[slot] for slot in inputs])
        assert isinstance(spec, Spec)
        self.steps.append(Step(op, inputs, (slot := self.new_slot(spec, inputs[0]),)))
        return slot

    def with_steps(self, steps: Iterable[Step] = ()) -> Program:
        """A copy that has the same slots and other steps. Passes build on it, and leave the original alone."""
        return replace(
            self,
            specs=self.specs.copy(),
            constants=self.constants.copy(),
            steps=list(steps),
            nodes=self.nodes.copy(),
            invariant=self.invariant.copy(),
        )

    def reads(self) -> Counter[int]:
        """How often each slot is read. Being an output counts as a read."""
        return Counter([slot for step in self.steps for slot in step.inputs] + self.outputs)
