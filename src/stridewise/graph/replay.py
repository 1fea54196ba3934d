"""Running a program on the CPU with its buffers in an arena, and its native kernels back to back."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from stridewise.backends.cpu.buffers import NativeKernel, allocator, contiguous, copy_into, empty
from stridewise.backends.cpu.native import native
from stridewise.backends.cpu.products import PackedKernel
from stridewise.core.backend import Array, Backend, Kernel
from stridewise.core.dims import known
from stridewise.core.op import as_tuple
from stridewise.core.spec import Spec
from stridewise.graph.arena import Arenas, Placement
from stridewise.graph.execution import Executable
from stridewise.graph.ownership import owned
from stridewise.graph.program import Program, Step, dead_after
from stridewise.graph.weights import Weights
from stridewise.ops.fused import Fused
from stridewise.ops.general import ViewOp
from stridewise.ops.reshape import Reshape

# The arrays that lie outside the arena, by slot, and the arena itself.
Values: TypeAlias = dict[int, Array]
Stage: TypeAlias = Callable[[Values], None]

_ARENA = -1


class Replay(Executable):
    """What native kernels write lies in the arena, unless it is an output. Other kernels make their own arrays.

    A reshape is no step: its result is another name for the `root` that holds the elements.
    """

    def __init__(self, program: Program, backend: Backend, weights: Weights, arenas: Arenas) -> None:
        super().__init__(program, backend, weights)
        self._arenas, self._specs = arenas, program.specs.copy()
        self._roots = list(range(len(self._specs)))
        self._packings: list[tuple[int, int, Hashable, Callable[[Array], Array]]] = []
        self._work: list[tuple[Step, Kernel, bool]] = []
        self.numbers: list[int] = []  # Of the steps that do any work.
        positions = {slot: position for position, slot in enumerate(weights.slots)}
        made_natively: set[int] = set()
        for number, (step, kernel) in enumerate(zip(program.steps, self.kernels, strict=True)):
            if isinstance(step.op, Reshape):
                self._roots[step.outputs[0]] = self._roots[step.inputs[0]]
                continue
            if isinstance(kernel, PackedKernel):
                step = self._with_packing(step, kernel, positions[step.inputs[1]])
            elif isinstance(step.op, ViewOp) and self._roots[step.inputs[0]] in made_natively:
                # A view of the arena must be copied anyway.
                kernel = self.kernels[number] = step.op.copying_kernel(backend, self._specs[step.inputs[0]]) or kernel
            self._work.append((step, kernel, is_native := self._is_native(step, kernel)))
            made_natively.update(step.outputs if is_native else ())
            self.numbers.append(number)
        self._place()
        self._stages: list[Stage] = []
        for is_native, run in itertools.groupby(range(len(self._work)), lambda number: self._work[number][2]):
            numbers = list(run)
            self._stages += [self._native_stage(numbers)] if is_native else map(self._python_stage, numbers)

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        return self._run(feeds, self._stages)

    def seconds(self, feeds: Sequence[Array]) -> list[float]:
        """Run once, and give the time of each of the steps in `numbers`."""
        moments: list[float] = []

        def note(_: Values) -> None:
            moments.append(time.perf_counter())

        self._run(feeds, [note, *(entry for stage in self._single_stages for entry in (stage, note))])
        return [end - start for start, end in itertools.pairwise(moments)]

    @functools.cached_property
    def _single_stages(self) -> list[Stage]:
        return [self._native_stage([n]) if work[2] else self._python_stage(n) for n, work in enumerate(self._work)]

    def _run(self, feeds: Sequence[Array], stages: Sequence[Stage]) -> list[Array]:
        values, weights = self.constants.copy(), self.weights.current()
        values.update(zip(self.program.feeds, feeds, strict=True))
        values.update(zip(self.weights.slots, [weight.array for weight in weights], strict=True))
        for slot, position, key, pack in self._packings:
            values[slot] = weights[position].packed(key, pack)
        values[_ARENA] = arena = self._arenas.take(self.arena_bytes)
        try:
            for stage in stages:
                stage(values)
        finally:
            self._arenas.give_back(arena)
        # Weights and constants are read-only, which is enough for `owned` to copy them.
        return owned([self._array(values, slot) for slot in self.program.outputs], borrowed=feeds)

    def _with_packing(self, step: Step, kernel: PackedKernel, position: int) -> Step:
        slot = len(self._specs)
        self._specs.append(kernel.packed)
        self._roots.append(slot)
        self._packings.append((slot, position, kernel.packing, kernel.pack))
        return Step(step.op, (*step.inputs[: kernel.position], slot, *step.inputs[kernel.position :]), step.outputs)

    def _is_native(self, step: Step, kernel: Kernel) -> bool:
        """Whether the kernel's plan reads and writes the step's values as they are."""
        if not isinstance(kernel, NativeKernel):
            return False
        dtypes = tuple([self._specs[slot].dtype for slot in (*step.inputs, *step.outputs)])
        return dtypes == kernel.input_dtypes + kernel.computed

    def _place(self) -> None:
        roots, placement = self._roots, Placement()
        steps = [Step(op, tuple([roots[slot] for slot in read]), made) for (op, read, made), _, _ in self._work]
        leaving = {roots[slot] for slot in self.program.outputs}
        self._offsets: dict[int, int] = {}
        self._dropped: list[list[int]] = []  # For each step, the arrays outside the arena that it reads last.
        for (step, _, is_native), dead in zip(self._work, dead_after(steps, leaving), strict=True):
            born = [slot for slot in step.outputs if is_native and slot not in leaving]
            overwritten = self._overwritten(step, dead) if born else None
            for slot in born:
                size = _bytes(self._specs[slot])
                self._offsets[slot] = placement.take(size) if overwritten is None else self._offsets[overwritten]
            for slot in dead:
                if slot in self._offsets and slot != overwritten:
                    placement.release(self._offsets[slot])
            self._dropped.append([slot for slot in dead if slot not in self._offsets])
        self.arena_bytes = placement.size

    def _overwritten(self, step: Step, dead: list[int]) -> int | None:
        """An operand in the arena that a formula reads last, and whose place its result can take."""
        if not isinstance(step.op, Fused) or len(step.outputs) > 1:
            return None
        result = self._specs[step.outputs[0]]
        dying = ((slot, self._specs[slot]) for slot in dead if slot in self._offsets)
        return next((slot for slot, x in dying if (x.dtype, _bytes(x)) == (result.dtype, _bytes(result))), None)

    def _array(self, values: Values, slot: int) -> Array:
        root, (shape, dtype) = self._roots[slot], self._specs[slot]
        if root in self._offsets:
            return np.ndarray(known(shape), dtype, values[_ARENA], self._offsets[root])
        return values[slot] if root == slot else values[root].reshape(shape)

    def _native_stage(self, numbers: list[int]) -> Stage:
        positions, locations, plans, made = {_ARENA: 0}, [], [], []
        for number in numbers:
            step, kernel, _ = self._work[number]
            assert isinstance(kernel, NativeKernel)
            plans.append(kernel.plan)
            for slot in (*step.inputs, *step.outputs):
                if (offset := self._offsets.get(root := self._roots[slot])) is not None:
                    locations.append((0, offset))
                else:
                    locations.append((positions.setdefault(root, len(positions)), 0))
            made += [slot for slot in step.outputs if slot not in self._offsets]
        specs, slots = self._specs, list(positions)
        allocators = [(slot, allocator(known(specs[slot].shape), specs[slot].dtype)) for slot in made]
        dropped = [slot for number in numbers for slot in self._dropped[number]]
        run = native.Replay(plans, locations, len(slots)).run

        def stage(values: Values) -> None:
            for slot, allocate in allocators:
                values[slot] = allocate()
            if not run([values[slot] for slot in slots]):
                values.update({slot: contiguous(values[slot], specs[slot].dtype) for slot in slots[1:]})
                run([values[slot] for slot in slots])
            for slot in dropped:
                del values[slot]

        return stage

    def _python_stage(self, number: int) -> Stage:
        (_, inputs, outputs), kernel, _ = self._work[number]
        array, dropped, dtypes = self._array, self._dropped[number], [self._specs[slot].dtype for slot in outputs]

        def stage(values: Values) -> None:
            results = as_tuple(kernel(*[array(values, slot) for slot in inputs]))
            for slot, dtype, result in zip(outputs, dtypes, results, strict=True):
                values[slot] = _outside(values[_ARENA], np.asarray(result, dtype))
            for slot in dropped:
                del values[slot]

        return stage


def _outside(arena: Array, array: Any) -> Array:
    """`array`, or a copy if it is a view of the arena, where later steps will write."""
    return copy_into(empty(array.shape, array.dtype), array) if np.may_share_memory(array, arena) else array


def _bytes(spec: Spec) -> int:
    return math.prod(known(spec.shape)) * spec.dtype.itemsize
