"""Where a run's values lie, how long they live, and which kernels run in one call. No size decides these."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stridewise.compiler.program import Program
from stridewise.ir.function import Step, dead_after
from stridewise.ops.math.fused import Fused

# The key of the arena among a run's arrays, which are otherwise by slot.
ARENA = -1


class Lifetime(NamedTuple):
    """Of a value in the arena, as `native.assign_offsets` takes it. Values are numbered as they are written."""

    first: int  # The position of the step that writes it,
    last: int  # and of the last that reads it.
    in_place: list[int]  # Values that it may overwrite, if they are of its size.


class NativeCall(NamedTuple):
    """Native kernels that run in one call."""

    positions: Sequence[int]
    slots: list[int]  # Of the arrays that each call is given, the arena first.
    pins: list[int]  # The numbers of the pinned arrays that follow those.
    in_arena: list[int]  # The values in the arena that its kernels use.
    locations: list[tuple[int, int]]  # For each buffer of each kernel: its array, and its index in `in_arena` or -1.
    made: list[int]  # The results that leave the run.
    dropped: list[int]


class BufferAssignment:
    """What native kernels write lies in the arena, unless it is an output. Other kernels make their own arrays.

    `steps` are those of the program that do any work, by their numbers. `roots` gives the slot that holds each
    slot's elements, and `packed` the weights that each packed slot is made of.
    """

    def __init__(
        self,
        program: Program,
        steps: Mapping[int, Step],
        roots: Sequence[int],
        packed: Mapping[int, int],
        weights: Sequence[int],
        in_python: Sequence[bool],
    ) -> None:
        self.numbers, self.steps = list(steps), list(steps.values())
        updates = _updates_in_place(_rooted(self.steps, roots), {roots[slot] for slot in program.outputs}, in_python)
        roots = [updates.get(root, root) for root in roots] if updates else roots
        self.program, self.roots, self.packed, self.in_python = program, roots, packed, in_python
        self.overwritten = set(updates.values())
        self._rooted = _rooted(self.steps, roots)
        native_steps = [step for step, is_python in zip(self._rooted, in_python, strict=True) if not is_python]
        stored = {*weights, *packed}.intersection(slot for step in native_steps for slot in step.inputs)
        self.pinned = {slot: number for number, slot in enumerate(sorted(stored))}

        leaving = {roots[slot] for slot in program.outputs}
        python_steps = itertools.compress(self._rooted, in_python)
        self.only_pinned = stored.difference(leaving, *(step.inputs for step in python_steps))
        dead = dead_after(self._rooted, leaving)
        last_reads = {slot: position for position, slots in enumerate(dead) for slot in slots}
        self.in_arena: dict[int, int] = {}
        self.lifetimes: list[Lifetime] = []
        for position, step in enumerate(self.steps):
            for slot in () if in_python[position] else step.outputs:
                if slot not in leaving and roots[slot] == slot:
                    self.lifetimes.append(Lifetime(position, last_reads[slot], self._in_place(step, dead[position])))
                    self.in_arena[slot] = len(self.in_arena)
        # For each step, the arrays outside the arena that it reads last.
        self.dropped = [[slot for slot in slots if slot not in self.in_arena and slot not in stored] for slots in dead]

        self.stages: list[NativeCall | int] = []  # A step that runs in Python is given by its position.
        for is_python, run in itertools.groupby(range(len(steps)), in_python.__getitem__):
            positions = list(run)
            self.stages += positions if is_python else [self.native_call(positions)]

    def native_call(self, positions: Sequence[int]) -> NativeCall:
        steps = [self._rooted[position] for position in positions]
        buffers = [slot for step in steps for slot in (*step.inputs, *step.outputs)]
        slots = [ARENA, *dict.fromkeys(s for s in buffers if s not in self.in_arena and s not in self.pinned)]
        pins = {slot: self.pinned[slot] for slot in buffers if slot in self.pinned}
        arrays = {slot: number for number, slot in enumerate([*slots, *pins])}
        in_arena = {slot: number for number, slot in enumerate(dict.fromkeys(s for s in buffers if s in self.in_arena))}
        locations = [(arrays.get(slot, 0), in_arena.get(slot, -1)) for slot in buffers]
        written = [slot for position in positions for slot in self.steps[position].outputs]
        made = [slot for slot in written if slot not in self.in_arena and self.roots[slot] == slot]
        dropped = [slot for position in positions for slot in self.dropped[position]]
        return NativeCall(
            positions, slots, list(pins.values()), [self.in_arena[slot] for slot in in_arena], locations, made, dropped
        )

    def _in_place(self, step: Step, dead: list[int]) -> list[int]:
        """The operands in the arena that a formula reads last, and that have its result's type."""
        if not isinstance(step.op, Fused) or len(step.outputs) > 1:
            return []
        specs, dtype = self.program.specs, self.program.specs[step.outputs[0]].dtype
        return [self.in_arena[slot] for slot in dead if slot in self.in_arena and specs[slot].dtype == dtype]


def _rooted(steps: Iterable[Step], roots: Sequence[int]) -> list[Step]:
    return [Step(op, tuple([roots[s] for s in read]), tuple([roots[s] for s in made])) for op, read, made in steps]


def _updates_in_place(steps: Sequence[Step], leaving: set[int], in_python: Sequence[bool]) -> dict[int, int]:
    """For each result that can be written over its step's first input, the slot that first held those elements."""
    if not any(step.op.overwrites for step in steps):
        return {}
    updates: dict[int, int] = {}
    own: set[int] = set()  # What another kernel in Python gives may be a view of a feed.
    for (op, read, made), is_python, dead in zip(steps, in_python, dead_after(steps, leaving), strict=True):
        if op.overwrites and read[0] in own and read[0] in dead and read[0] not in read[1:]:
            updates[made[0]] = updates.get(read[0], read[0])
        own.update(made if op.overwrites or not is_python else ())
    return updates
