"""Running a program whose sizes are known."""

import functools
from collections.abc import Sequence

from stridewise.compiler.ownership import owned
from stridewise.compiler.program import Program
from stridewise.compiler.weights import Weights
from stridewise.core.backend import Array, Backend, Kernel, backend_on, on_device
from stridewise.core.caching import lazy
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec
from stridewise.ir.function import dead_after


class Interpreter:
    """A program with its kernels prepared, under the settings in force, run one by one. Threads may share it."""

    fallbacks: Sequence[str] = ()

    def __init__(self, program: Program, backend: Backend, weights: Weights) -> None:
        self.program, self.backend, self.weights = program, backend, weights
        own = program.constants.keys() - weights.slots
        self.constants = {slot: on_device(backend.xp, program.constants[slot]) for slot in own}

        @functools.cache
        def prepare(op: Op, *specs: Spec) -> Kernel:
            return op.kernel_for(backend, specs)

        self.kernels = [prepare(op, *[program.specs[slot] for slot in inputs]) for op, inputs, _ in program.steps]
        self.table_bytes = sum(kernel.table_bytes for kernel in set(self.kernels))

    @lazy
    def _dead(self) -> list[list[int]]:
        return dead_after(self.program.steps, self.program.outputs)

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        """The program's outputs, which belong to the caller."""
        backend_on("run", self.backend.device)  # The current GPU may have changed since this was planned.
        program, values = self.program, self.constants.copy()
        values.update(zip(program.feeds, [on_device(self.backend.xp, feed) for feed in feeds], strict=True))
        values.update(zip(self.weights.slots, [weight.array for weight in self.weights.current()], strict=True))
        leaves = list(values.values())
        for kernel, (_, inputs, outputs), dead in zip(self.kernels, program.steps, self._dead, strict=True):
            values.update(zip(outputs, as_tuple(kernel(*[values[slot] for slot in inputs])), strict=True))
            for slot in dead:
                del values[slot]
        return owned([values[slot] for slot in program.outputs], borrowed=leaves)
