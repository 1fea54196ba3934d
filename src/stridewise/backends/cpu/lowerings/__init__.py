"""From an op to its kernel on the CPU, for eager calls and plans alike.

A function under `@lowers(SomeOp)` takes the op and its inputs' specs, which `infer` has accepted and whose sizes are
known. It gives a `Kernel`, or None to leave the op to its `compute`. A plan calls it again for each new size.

The commonest ops spare a plan that work. A function under `@lowers_any_size(SomeOp)` takes the op, its inputs' specs
and its results' specs, whose sizes may be unknown but are then never 0. It gives a `DeferredKernel`, or None to leave
the op to `lowers`.

`backends/cpu/__init__.py` imports each module of lowerings.
"""

from stridewise.core.backend import Lowerings

lowers = Lowerings()
lowers_any_size = Lowerings()
