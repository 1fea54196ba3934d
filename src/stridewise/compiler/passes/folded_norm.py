"""Batch norm as a gain and a shift. A pass makes this, so it has no gradient and no file can hold it."""

from dataclasses import dataclass
from types import ModuleType

from stridewise.core.backend import Array
from stridewise.core.spec import Spec
from stridewise.ops.general import GeneralOp


@dataclass(frozen=True)
class FoldedNorm(GeneralOp):
    """(scale, shift, mean, variance, [bias]) -> the factor of a convolution's weights, and its new bias

    The factor has `axes` axes, all but the first of size 1.
    """

    name = "folded_norm"

    eps: float
    axes: int

    def infer(self, scale: Spec, *others: Spec) -> tuple[Spec, ...]:
        return Spec(scale.shape + (1,) * (self.axes - 1), scale.dtype), scale

    def compute(self, xp: ModuleType, *vectors: Array) -> tuple[Array, Array]:
        scale, shift, center, variance, *bias = vectors
        gain = scale / xp.sqrt(variance + self.eps)
        return gain.reshape(gain.shape + (1,) * (self.axes - 1)), (bias[0] - center if bias else -center) * gain + shift
