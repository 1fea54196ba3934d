"""From an op to its kernel on the CPU.

A function under `@lowers(SomeOp)` takes the op and its inputs' specs, which `infer` has accepted and whose sizes are
known. It gives a `Kernel`, or None to leave the op to its `compute`. `backends/cpu/__init__.py` imports each module.
"""

from stridewise.core.backend import Lowerings

lowers = Lowerings()
