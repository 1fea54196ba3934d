"""A mark on a result that several ops have computed, so that an exporter can write the one operator for it."""

from collections.abc import Sequence
from types import ModuleType

from stridewise.core.backend import Array
from stridewise.core.dtypes import is_float
from stridewise.core.node import Node, Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.ops.general import MovementOp


@register("named_result")
class NamedResult(MovementOp):
    """(y, *operands) -> y, which is `function` of the operands and the `options`. The optimiser drops the mark."""

    function: str
    options: tuple[int | float | str, ...]

    @property
    def label(self) -> str:
        return self.function

    def infer(self, y: Spec, *operands: Spec) -> Spec:
        return y

    def unchanged_input(self, *numbers: float | None) -> int:
        return 0

    def compute(self, xp: ModuleType, y: Array, *operands: Array) -> Array:
        return y

    def grad(self, wanted: Sequence[bool], dy: Value, *values: Value) -> list[Value | None]:
        return [dy, *[None] * (len(wanted) - 1)]


def named_result(y: Value, function: str, operands: Sequence[Value], *options: int | float | str) -> Value:
    """`y`, with the mark if it is a graph's float node. Nothing else is ever exported."""
    is_marked = isinstance(y, Node) and y.recorder.rebinds and is_float(y.dtype)
    return NamedResult(function, options)(y, *operands) if is_marked else y
