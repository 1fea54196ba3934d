"""A check that waits for the values."""

from types import ModuleType

from stridewise.core.backend import Array
from stridewise.core.dtypes import INT64
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.ops.array.gather import Gather
from stridewise.ops.array.reshape import expand_dims
from stridewise.ops.general import MovementOp, OutOfRangeError


@register("require")
class Require(MovementOp):
    """flags -> integers of 0, or an error unless all the flags hold"""

    message: str

    takes_complex = False

    def infer(self, flags: Spec) -> Spec:
        return Spec(flags.shape, INT64)

    def compute(self, xp: ModuleType, flags: Array) -> Array:
        if not flags.all():
            raise OutOfRangeError(self.message)
        return xp.zeros(flags.shape, INT64)


def required(flag: Value, message: str, x: Value) -> Value:
    """`x`, which cannot be had unless `flag` holds."""
    return Gather(0)(expand_dims(x, 0), Require(message)(flag))
