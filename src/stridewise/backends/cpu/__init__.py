"""The CPU back end: NumPy arrays, on the native core."""

import functools
from collections.abc import Sequence

import numpy as np

from stridewise.backends.cpu.lowerings import convolution as products
from stridewise.backends.cpu.lowerings import fused, movement, pooling
from stridewise.backends.cpu.lowerings import reductions as groups
from stridewise.backends.cpu.native import show_config
from stridewise.core.backend import Array, Backend, ConvProblem, Divisor, Kernel, Normalization, PoolProblem
from stridewise.core.dtypes import DType
from stridewise.core.formula import Formula
from stridewise.core.spec import Spec
from stridewise.core.view import View

__all__ = ["cpu_backend", "show_config"]


class CpuBackend(Backend):
    name = "cpu"
    xp = np

    def conv(self, problem: ConvProblem, biased: bool) -> Kernel:
        return products.conv(problem, biased, transposed=False)

    def conv_input_grad(self, problem: ConvProblem, biased: bool) -> Kernel:
        return products.conv(problem, biased, transposed=True)

    def conv_weight_grad(self, problem: ConvProblem) -> Kernel:
        return products.conv_weight_grad(problem)

    def matmul(self, batch: int, rows: int, depth: int, columns: int, dtype: DType) -> Kernel:
        return products.matmul(batch, rows, depth, columns, dtype)

    def max_pool(self, problem: PoolProblem, index_dtype: DType | None) -> Kernel:
        return pooling.max_pool(problem, index_dtype)

    def unpool(self, problem: PoolProblem, accumulate: bool, from_window: bool) -> Kernel:
        return pooling.unpool(problem, accumulate, from_window)

    def avg_pool(self, problem: PoolProblem, divisor: Divisor) -> Kernel:
        return pooling.avg_pool(problem, divisor, backward=False)

    def avg_pool_grad(self, problem: PoolProblem, divisor: Divisor) -> Kernel:
        return pooling.avg_pool(problem, divisor, backward=True)

    def lp_pool(self, problem: PoolProblem, p: float) -> Kernel:
        return pooling.lp_pool(problem, p, backward=False)

    def lp_pool_grad(self, problem: PoolProblem, p: float) -> Kernel:
        return pooling.lp_pool(problem, p, backward=True)

    def fused(self, formula: Formula, dtype: DType, operands: Sequence[Spec], results: Sequence[Spec]) -> Kernel | None:
        return fused.fused(formula, dtype, operands, results)

    def total(self, x: Spec, axes: Sequence[int], mean: bool, result: Spec) -> Kernel | None:
        return groups.total(x, axes, mean, result)

    def softmax(self, result: Spec, axis: int, log: bool) -> Kernel | None:
        return groups.softmax(result, axis, log)

    def normalize(self, kind: Normalization, axes: Sequence[int], eps: float, results: Sequence[Spec]) -> Kernel | None:
        return groups.normalize(kind, axes, eps, results)

    def resample(self, x: Spec, blends: Sequence[tuple[int, Array, Array]], result: Spec) -> Kernel | None:
        return movement.resample(x, blends, result)

    def concatenate(self, parts: Sequence[Spec], axis: int, result: Spec) -> Kernel | None:
        return movement.concatenate(parts, axis, result)

    def copy(self, x: Spec, source: View, result: Spec, target: View) -> Kernel | None:
        return movement.copy(x, source, result, target)


@functools.cache
def cpu_backend() -> Backend:
    return CpuBackend()
