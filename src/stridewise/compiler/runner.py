"""The caches of compiled functions, through which `Graph.run`, `fit` and `jit` all compute."""

import functools
from collections.abc import Sequence

from stridewise.compiler.compilation import Workspaces, compiled
from stridewise.compiler.executables import MAX_PLANS, Executable, ExecutableCache, OptimizedProgram
from stridewise.compiler.program import Computation, Program
from stridewise.compiler.weights import Store
from stridewise.core.backend import HOST, Array, backend_on, common_device, device_of
from stridewise.core.settings import Settings, current_settings


class Runner:
    """It optimises a computation once, and makes an executable for each size. Computations share derived weights."""

    def __init__(self, workspaces: Workspaces | None = None) -> None:
        compiler = functools.partial(_compile, Store(), {} if workspaces is None else workspaces)
        self._compiled = functools.lru_cache(MAX_PLANS)(compiler)
        self._cache = ExecutableCache()

    def __call__(self, computation: Computation, feeds: Sequence[Array]) -> list[Array]:
        """The outputs, which belong to the caller. Each feed already has its input's dtype."""
        return self.executable(computation, feeds)(feeds)

    def executable(self, computation: Computation, feeds: Sequence[Array]) -> Executable:
        signature, settings = tuple([(array.shape, device_of(array)) for array in feeds]), current_settings()

        def make() -> Executable:
            # A number goes to any device.
            devices = frozenset(device for shape, device in signature if shape or device != HOST)
            return self._compiled(computation, devices, settings).executable([shape for shape, _ in signature])

        return self._cache.get((computation, signature, settings), make)


def _compile(
    store: Store,
    workspaces: Workspaces,
    computation: Computation,
    devices: frozenset[str],
    settings: Settings,  # Kernels read the same settings while they are prepared.
) -> OptimizedProgram:
    program = Program.of(computation)
    stored = (*program.constants.values(), *(cell.array for cell in program.variables.values()))
    # What is stored on the host follows the feeds to a GPU, but nothing leaves one unasked.
    backend = backend_on("run", common_device("run", devices | ({*map(device_of, stored)} - {HOST})))
    return compiled(program, backend, computation.trains, store, workspaces)


# The host's passes load with this module, for which a fork waits, and not in the middle of a first run.
backend_on("run", HOST).compilation()
