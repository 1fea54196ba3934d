"""Running a program on the CPU with its buffers in an arena, and its native kernels back to back."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from stridewise.backends.cpu.buffers import allocator, contiguous, copy_into, empty
from stridewise.backends.cpu.lowerings.convolution import Packer
from stridewise.backends.cpu.native import native
from stridewise.backends.cpu.plans.arena import Arenas
from stridewise.backends.cpu.plans.buffer_assignment import ARENA, BufferAssignment, NativeCall
from stridewise.compiler.ownership import owned
from stridewise.compiler.weights import Weight, Weights
from stridewise.core.backend import Array
from stridewise.core.caching import lazy
from stridewise.core.dims import known
from stridewise.core.op import as_tuple
from stridewise.core.spec import Spec

# The arrays that lie outside the arena, by slot, and the arena itself.
Values: TypeAlias = dict[int, Array]

# It also takes the `native.Pinned` weights.
Stage: TypeAlias = Callable[[Values, Any], None]


class CpuExecutable:
    """A program's kernels and buffers for feeds of certain shapes. Threads may share it."""

    fallbacks: Sequence[str] = ()

    def __init__(
        self,
        buffers: BufferAssignment,
        kernels: Sequence[Any],  # For each of its steps, a native plan, or a `Kernel` to call from Python.
        packers: Sequence[Packer],
        specs: Mapping[int, Spec],  # Of the steps' results, by slot,
        sizes: Mapping[int, int],  # and their bytes.
        constants: Values,
        weights: Weights,
        arenas: Arenas,
    ) -> None:
        self.buffers, self.kernels, self._packers, self._specs = buffers, kernels, packers, specs
        self._constants, self._weights, self._arenas = constants, weights, arenas
        # Sizes that pack the weights in the same way share one binding.
        self._binding = buffers, *[packer.key for packer in packers]
        self._offsets, self._arena_bytes = native.assign_offsets(
            buffers.lifetimes, [sizes[s] for s in buffers.in_arena]
        )
        # No method: stages that held one would tie a dropped plan, and its memory, into a cycle.
        self._array = functools.partial(_array, buffers, specs, self._offsets)
        self.table_bytes = sum([kernel.table_bytes for kernel in kernels] + [c.nbytes for c in constants.values()])
        self._stages = [*map(self._stage, buffers.stages)]

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        """The program's outputs, which belong to the caller."""
        return self._run(feeds, self._stages)

    def seconds(self, feeds: Sequence[Array]) -> list[float]:
        """Run once, and give the time of each kernel."""
        moments: list[float] = []

        def note(*_: object) -> None:
            moments.append(time.perf_counter())

        self._run(feeds, [note, *(entry for stage in self._single_stages for entry in (stage, note))])
        return [end - start for start, end in itertools.pairwise(moments)]

    @lazy
    def _single_stages(self) -> list[Stage]:
        kinds = enumerate(self.buffers.in_python)
        return [self._stage(n if is_python else self.buffers.native_call([n])) for n, is_python in kinds]

    def _run(self, feeds: Sequence[Array], stages: Sequence[Stage]) -> list[Array]:
        program = self.buffers.program
        stored, pinned = self._weights.bound(self._binding, self._bind)
        values = stored | self._constants
        values.update(zip(program.feeds, feeds, strict=True))
        arena = self._arenas.take(self._arena_bytes)
        values[ARENA] = arena.memory
        try:
            for stage in stages:
                stage(values, pinned)
        finally:
            self._arenas.give_back(arena)
        # Weights and constants are read-only, which is enough for `owned` to copy them.
        return owned([self._array(values, slot) for slot in program.outputs], borrowed=feeds)

    @contextmanager
    def opened(self) -> Iterator[tuple[Values, Any]]:
        """What a run starts from, for many runs in a row: the arrays, with an arena, and the pinned weights."""
        stored, pinned = self._weights.bound(self._binding, self._bind)
        arena = self._arenas.take(self._arena_bytes)
        try:
            yield stored | self._constants | {ARENA: arena.memory}, pinned
        finally:
            self._arenas.give_back(arena)

    def results(self, values: Values, pinned: Any, feeds: Sequence[Array]) -> list[Array]:
        """Run once from what `opened` gave. The results may share memory with the feeds and the weights."""
        program = self.buffers.program
        values.update(zip(program.feeds, feeds, strict=True))
        for stage in self._stages:
            stage(values, pinned)
        return [self._array(values, slot) for slot in program.outputs]

    def sequence(self, call: NativeCall) -> Any:
        plans, offsets = [self.kernels[at] for at in call.positions], [self._offsets[n] for n in call.in_arena]
        return native.KernelSequence(plans, call.locations, offsets, len(call.slots), call.pins)

    def _bind(self, current: Sequence[Weight]) -> tuple[Values, Any]:
        """The arrays that every run starts from, and those that native kernels read, ready for them."""
        buffers, weights = self.buffers, dict(zip(self._weights.slots, current, strict=True))
        values = buffers.program.constants | {slot: weight.array for slot, weight in weights.items()}
        for (slot, source), packer in zip(buffers.packed.items(), self._packers, strict=True):
            values[slot] = weights[source].packed(packer.key, packer.pack)
        pinned = native.Pinned([contiguous(values[slot], values[slot].dtype) for slot in buffers.pinned])
        return {slot: values[slot] for slot in values.keys() - buffers.only_pinned}, pinned

    def _stage(self, entry: NativeCall | int) -> Stage:
        return self._native_stage(entry) if isinstance(entry, NativeCall) else self._python_stage(entry)

    def _native_stage(self, call: NativeCall) -> Stage:
        slots, made, dropped, sequence = call.slots, call.made, call.dropped, self.sequence(call)
        specs, declared = self._specs, self.buffers.program.specs
        allocators = [(slot, allocator(known(specs[slot].shape), specs[slot].dtype)) for slot in made]

        def stage(values: Values, pinned: Any) -> None:
            for slot, allocate in allocators:
                values[slot] = allocate()
            if not sequence.try_run([values[slot] for slot in slots], pinned):
                values.update({slot: contiguous(values[slot], declared[slot].dtype) for slot in slots[1:]})
                sequence.run([values[slot] for slot in slots], pinned)
            for slot in dropped:
                del values[slot]

        return stage

    def _python_stage(self, position: int) -> Stage:
        (op, inputs, outputs), kernel = self.buffers.steps[position], self.kernels[position]
        array, dropped = self._array, self.buffers.dropped[position]
        dtypes, roots = [self._specs[slot].dtype for slot in outputs], self.buffers.roots
        changing = [ARENA, *{roots[slot] for slot in inputs} & self.buffers.overwritten - self.buffers.in_arena.keys()]

        def overwrite(values: Values, _: Any) -> None:
            op.overwrite(*[array(values, slot) for slot in inputs])
            for slot in dropped:
                del values[slot]

        def stage(values: Values, _: Any) -> None:
            results = as_tuple(kernel(*[array(values, slot) for slot in inputs]))
            for slot, dtype, result in zip(outputs, dtypes, results, strict=True):
                values[slot] = np.asarray(result, dtype)
                for key in changing:
                    values[slot] = _outside(values[key], values[slot])
            for slot in dropped:
                del values[slot]

        return stage if roots[outputs[0]] == outputs[0] else overwrite


def _array(
    buffers: BufferAssignment, specs: Mapping[int, Spec], offsets: Sequence[int], values: Values, slot: int
) -> Array:
    root = buffers.roots[slot]
    if (number := buffers.in_arena.get(root)) is not None:
        shape, dtype = specs[slot]
        return np.ndarray(known(shape), dtype, values[ARENA], offsets[number])
    return values[slot] if root == slot else values[root].reshape(specs[slot].shape)


def _outside(memory: Array, array: Any) -> Array:
    """`array`, or a copy if it is a view of `memory`, where later steps will write."""
    return copy_into(empty(array.shape, array.dtype), array) if np.may_share_memory(array, memory) else array
