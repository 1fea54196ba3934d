"""Blended values as the integers of an image."""

from collections.abc import Sequence
from types import ModuleType

import numpy as np

from stridewise.core.backend import Array
from stridewise.core.dtypes import DType, is_float
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.ops.general import GeneralOp


@register("saturate")
class Saturate(GeneralOp):
    """x -> the nearest integers of `dtype`, clipped to its range. A tie goes away from zero, and NaN gives 0."""

    dtype: DType

    is_elementwise = True

    def infer(self, x: Spec) -> Spec:
        if not is_float(x.dtype) or self.dtype.kind not in "iu":
            raise TypeError(f"{self.name}: rounds floats to integers, but got {x.dtype} and {self.dtype}")
        return Spec(x.shape, self.dtype)

    def compute(self, xp: ModuleType, x: Array) -> Array:
        limits, x = np.iinfo(self.dtype), x.astype(np.float64)
        whole = xp.trunc(x + xp.copysign(np.nextafter(0.5, 0), x))
        # The largest 64-bit integer is no float, so it is put in afterwards.
        is_over = whole >= float(limits.max)
        inside = xp.where(is_over | xp.isnan(x), 0, xp.maximum(whole, float(limits.min))).astype(self.dtype)
        return xp.where(is_over, self.dtype.type(limits.max), inside)

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value) -> list[Value | None]:
        return [None]
