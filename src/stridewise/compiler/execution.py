"""The executable that calls one kernel after another from Python. GPUs and unoptimised runs use it."""

import functools
from collections.abc import Sequence

from stridewise.compiler.ownership import owned
from stridewise.compiler.program import Program
from stridewise.compiler.weights import Weights
from stridewise.core.backend import Array, Backend, Kernel, backend_on, on_device
from stridewise.core.op import Op
from stridewise.core.spec import Spec
from stridewise.ir.function import evaluate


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
        self._function = program.function([*program.feeds, *self.constants, *weights.slots])
        self.table_bytes = sum(kernel.table_bytes for kernel in set(self.kernels))

    def __call__(self, feeds: Sequence[Array]) -> list[Array]:
        """The program's outputs, which belong to the caller."""
        backend_on("run", self.backend.device)  # The current GPU may have changed since this was planned.
        inputs = [*(on_device(self.backend.xp, feed) for feed in feeds), *self.constants.values()]
        inputs += [weight.array for weight in self.weights.bound(self.weights.numbers, list)]
        kernels = iter(self.kernels)
        return owned(evaluate(self._function, inputs, lambda _, operands: next(kernels)(*operands)), borrowed=inputs)
