"""What a run computes, with every size known and no names: the form that is optimised and executed."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stridewise.core.backend import Array
from stridewise.core.op import Op
from stridewise.core.spec import Spec
from stridewise.graph.cell import Cell


class Step(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass
class Program:
    """Steps over numbered slots. Each slot is written once: by a feed, a variable, a constant or a step."""

    specs: list[Spec] = field(default_factory=list)  # By slot.
    feeds: list[int] = field(default_factory=list)  # In the order in which a run passes their arrays.
    variables: dict[int, Cell] = field(default_factory=dict)  # These may change between runs.
    constants: dict[int, Array] = field(default_factory=dict)  # These hold for the program's life.
    steps: list[Step] = field(default_factory=list)  # Writers come before readers.
    outputs: list[int] = field(default_factory=list)  # Any slot, even a leaf's, and perhaps twice.

    def new_slot(self, spec: Spec) -> int:
        self.specs.append(spec)
        return len(self.specs) - 1
