"""Matrix products on cuBLAS."""

from types import ModuleType

from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dtypes import DType, accumulator

_MAX_BLAS_SIZE = 2**31 - 1  # CuPy hands sizes to cuBLAS as C ints, unchecked.


def matmul(xp: ModuleType, batch: int, rows: int, depth: int, columns: int, dtype: DType) -> Kernel:
    if (longest := max(batch, rows, depth, columns)) > _MAX_BLAS_SIZE:
        raise NotImplementedError(f"cuBLAS takes sizes up to {_MAX_BLAS_SIZE}, not {longest}")
    wide = accumulator(dtype)

    def multiply(a: Array, b: Array) -> Array:
        return _product(xp, a.astype(wide, copy=False), b.astype(wide, copy=False)).astype(dtype, copy=False)

    return FunctionKernel(multiply, "cublas")


def _product(xp: ModuleType, a: Array, b: Array) -> Array:
    """A contiguous a @ b, for stacks of matrices."""
    # CuPy copies a stack of transposed matrices, but lets cuBLAS read a single one as it lies.
    return xp.matmul(a[0], b[0])[None] if len(a) == 1 else xp.matmul(a, b)
