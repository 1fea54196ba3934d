"""The CUDA back end: CuPy arrays, on the current device and stream."""

import functools
import importlib
from types import ModuleType

from stridewise.backends.cuda.guard import GuardedKernel
from stridewise.backends.cuda.lowerings import lowers
from stridewise.core.backend import Backend, Kernel
from stridewise.core.op import Op
from stridewise.core.spec import Spec

__all__ = ["cuda_backend"]

# Earlier releases promote Python numbers as NumPy 1 did, and have no bfloat16.
_OLDEST_CUPY = 14


class CudaBackend(Backend):
    """What graphs keep on a GPU is filed under its back end, so each has its own. Kernels serve them all."""

    def __init__(self, cupy: ModuleType, number: int) -> None:
        if int(cupy.__version__.partition(".")[0]) < _OLDEST_CUPY:
            raise ImportError(f"stridewise needs CuPy {_OLDEST_CUPY} or later, but found {cupy.__version__}")
        self.xp, self.device = cupy, f"cuda:{number}"

    def kernel(self, op: Op, *inputs: Spec) -> Kernel:
        xp, lower = self.xp, lowers.find(op)
        return GuardedKernel(op.label, lambda: lower(xp, op, *inputs) or op.plain_kernel(xp, *inputs), xp)


def cuda_backend() -> Backend:
    """The back end of the current GPU. CuPy is loaded already, since one of its arrays has appeared."""
    cupy = importlib.import_module("cupy")
    return _backend_of(cupy, cupy.cuda.runtime.getDevice())


_backend_of = functools.cache(CudaBackend)
