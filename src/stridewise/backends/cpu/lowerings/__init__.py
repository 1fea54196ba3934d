"""From an op to its kernel on the CPU. Each op has at most one lowering, for eager calls and plans alike.

A function under `@lowers(SomeOp)` takes the op and its inputs' specs, which `infer` has accepted and whose sizes are
known. It gives a `Kernel`, or None to leave the op to its `compute`. A plan calls it again for each new size.

The commonest ops spare a plan that work. A function under `@lowers_any_size(SomeOp)` takes the op, its inputs' specs
and its results' specs, whose sizes may be unknown but are then never 0. It gives a `DeferredKernel`, or None; or, for
a case that needs the sizes, a `Deferred` call of a function of the first kind.

`backends/cpu/__init__.py` imports each module of lowerings.
"""

from collections.abc import Callable

from stridewise.backends.cpu.deferred import Deferred
from stridewise.core.backend import Lowering, Lowerings

lowers_any_size = Lowerings()


def lowers(*kinds: type) -> Callable[[Lowering], Lowering]:
    def enter(lowering: Lowering) -> Lowering:
        lowers_any_size(*kinds)(lambda op, inputs, results: Deferred(lowering, op, *inputs))
        return lowering

    return enter
