"""The CUDA back end: CuPy arrays, on the current device and stream."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

from stridewise.backends.cuda import columns, dense, depthwise, matmul, pooling
from stridewise.backends.cuda.guard import GuardedKernel
from stridewise.core.backend import Array, Backend, ConvProblem, Divisor, FunctionKernel, Kernel, PoolProblem
from stridewise.core.dtypes import DType

__all__ = ["cuda_backend"]

# Earlier releases promote Python numbers as NumPy 1 did, and have no bfloat16.
_OLDEST_CUPY = 14


class CudaBackend(Backend):
    """What graphs keep on a GPU is filed under its back end, so each has its own. Kernels serve them all."""

    name = "cuda"

    def __init__(self, cupy: ModuleType, number: int) -> None:
        if int(cupy.__version__.partition(".")[0]) < _OLDEST_CUPY:
            raise ImportError(f"stridewise needs CuPy {_OLDEST_CUPY} or later, but found {cupy.__version__}")
        self.xp, self.device = cupy, f"cuda:{number}"
        self._processors: int = cupy.cuda.Device(number).attributes["MultiProcessorCount"]

    def guarded(self, op: str, prepare: Callable[[], Kernel]) -> Kernel:
        return GuardedKernel(op, prepare, self.xp)

    def conv(self, problem: ConvProblem, biased: bool) -> Kernel:
        if _is_empty(problem):
            return self._only_bias(problem, problem.y_shape)
        if problem.x_channels == 1:
            return depthwise.conv(self.xp, problem, False)
        return dense.conv(self.xp, problem, self._processors)

    def conv_input_grad(self, problem: ConvProblem, biased: bool) -> Kernel:
        if _is_empty(problem):
            return self._only_bias(problem, problem.x_shape)
        if problem.x_channels == 1:
            return depthwise.conv(self.xp, problem, True)
        return dense.conv_input_grad(self.xp, problem, self._processors)

    def conv_weight_grad(self, problem: ConvProblem) -> Kernel:
        if _is_empty(problem):
            return self._only_bias(problem, problem.w_shape)
        if problem.x_channels == 1:
            return depthwise.conv_weight_grad(self.xp, problem)
        return dense.conv_weight_grad(self.xp, problem, self._processors)

    def matmul(self, batch: int, rows: int, depth: int, columns: int, dtype: DType) -> Kernel:
        return matmul.matmul(self.xp, batch, rows, depth, columns, dtype)

    def max_pool(self, problem: PoolProblem, index_dtype: DType | None) -> Kernel:
        return pooling.max_pool(self.xp, problem, index_dtype)

    def unpool(self, problem: PoolProblem, accumulate: bool, from_window: bool) -> Kernel:
        return (pooling.unpool_windows if from_window else pooling.unpool_anywhere)(self.xp, problem, accumulate)

    def avg_pool(self, problem: PoolProblem, divisor: Divisor) -> Kernel:
        return pooling.avg_pool(self.xp, problem, divisor, backward=False)

    def avg_pool_grad(self, problem: PoolProblem, divisor: Divisor) -> Kernel:
        return pooling.avg_pool(self.xp, problem, divisor, backward=True)

    def lp_pool(self, problem: PoolProblem, p: float) -> Kernel:
        return pooling.lp_pool(self.xp, problem, p, backward=False)

    def lp_pool_grad(self, problem: PoolProblem, p: float) -> Kernel:
        return pooling.lp_pool(self.xp, problem, p, backward=True)

    def im2col(self, problem: PoolProblem, fill: float) -> Kernel:
        return columns.im2col(self.xp, problem, fill)

    def col2im(self, problem: PoolProblem) -> Kernel:
        return columns.col2im(self.xp, problem)

    def scatter_add(self, outer: int, count: int, size: int, inner: int, dtype: DType) -> Kernel:
        return pooling.scatter_add(self.xp, outer, count, size, inner, dtype)

    def _only_bias(self, problem: ConvProblem, shape: tuple[int, ...]) -> Kernel:
        """A convolution or one of its gradients, where there is nothing to sum."""

        def run(_given: Array, _w: Array, bias: Array | None = None) -> Array:
            result = self.xp.zeros(shape, problem.dtype)
            if bias is not None and result.size:
                result[...] = bias if problem.channels_last else bias.reshape(-1, *(1,) * len(problem.axes))
            return result

        return FunctionKernel(run)


def cuda_backend() -> Backend:
    """The back end of the current GPU. CuPy is loaded already, since one of its arrays has appeared."""
    cupy = importlib.import_module("cupy")
    return _backend_of(cupy, cupy.cuda.runtime.getDevice())


_backend_of = functools.cache(CudaBackend)


def _is_empty(problem: ConvProblem) -> bool:
    return 0 in problem.x_shape or 0 in problem.y_shape
