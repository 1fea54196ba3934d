"""Running a program."""

import functools
from collections.abc import Sequence

from stridewise.core.backend import BACKENDS, Array, Backend, Kernel
from stridewise.core.op import Op
from stridewise.core.spec import Spec
from stridewise.graph.ownership import owned
from stridewise.graph.program import Program


class Executable:
    """A program with its kernels prepared, under the settings in force. Threads may share it."""

    def __init__(self, program: Program, backend: Backend) -> None:
        self.program, self.backend = program, backend
        self._on_host = backend is BACKENDS["numpy"]()
        self._start: list[Array] = [None] * len(program.specs)
        for slot, array in program.constants.items():
            self._start[slot] = self._to_device(array)
        self._constants = [self._start[slot] for slot in program.constants]

        @functools.cache
        def prepare(op: Op, *specs: Spec) -> Kernel:
            return op.kernel_for(backend, specs)

        self._steps = [
            (prepare(op, *(program.specs[slot] for slot in inputs)), inputs, outputs, dead)
            for (op, inputs, outputs), dead in zip(program.steps, dead_after(program), strict=True)
        ]

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        """The program's outputs, which belong to the caller."""
        program, values = self.program, self._start.copy()
        leaves = [self._to_device(array) for array in (*feeds, *(cell.array for cell in program.variables.values()))]
        for slot, array in zip((*program.feeds, *program.variables), leaves, strict=True):
            values[slot] = array
        for kernel, inputs, outputs, dead in self._steps:
            results = kernel(*[values[slot] for slot in inputs])
            if type(results) is tuple:
                for position, slot in enumerate(outputs):
                    values[slot] = results[position]
            else:
                values[outputs[0]] = results
            del results
            for slot in dead:
                values[slot] = None
        return owned([values[slot] for slot in program.outputs], borrowed=leaves + self._constants)

    def _to_device(self, array: Array) -> Array:
        return array if self._on_host else self.backend.xp.asarray(array)


def dead_after(program: Program) -> list[list[int]]:
    """For each step, the slots that nothing reads after it."""
    last_use = {slot: number for number, step in enumerate(program.steps) for slot in (*step.inputs, *step.outputs)}
    dead: list[list[int]] = [[] for _ in program.steps]
    for slot in last_use.keys() - program.outputs:
        dead[last_use[slot]].append(slot)
    return dead
