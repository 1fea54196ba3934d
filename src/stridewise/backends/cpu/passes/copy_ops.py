"""Several moves of elements as one copy. Passes make these, so they have no gradient and no file can hold one."""

import functools
import math
from dataclasses import dataclass
from types import ModuleType

from stridewise.backends.cpu.lowerings import lowers, movement
from stridewise.core.backend import Array, Kernel
from stridewise.core.dims import known, shapes_differ
from stridewise.core.op import as_tuple
from stridewise.core.spec import Spec
from stridewise.core.view import View
from stridewise.ops.array.reshape import Reshape
from stridewise.ops.general import MovementOp, ViewOp


@dataclass(frozen=True, eq=False)
class Pick(MovementOp):
    """(*parts) -> rows of shape `tail`, each made of `pieces` of the same row of the parts

    The first `lead` axes count the rows. A piece is a part's number, a start in its flattened row, and a length.
    """

    name = "pick"

    lead: int
    tail: tuple[int, ...]
    pieces: tuple[tuple[int, int, int], ...]

    # Each is made once for all sizes, so identity is enough, and quicker.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def infer(self, *parts: Spec) -> Spec:
        rows = parts[0].shape[: self.lead]
        if any(shapes_differ(part.shape[: self.lead], rows) for part in parts):
            raise ValueError(f"pick: the parts must all have a shape that starts with {rows}")
        return Spec((*rows, *self.tail), parts[0].dtype)

    def compute(self, xp: ModuleType, *parts: Array) -> Array:
        lead = parts[0].shape[: self.lead]
        rows = [part.reshape(*lead, math.prod(part.shape[self.lead :])) for part in parts]
        pieces = [rows[part][..., start : start + count] for part, start, count in self.pieces]
        return xp.concatenate(pieces, axis=-1).reshape(*lead, *self.tail)


@dataclass(frozen=True, eq=False)
class Views(ViewOp):
    """x -> the result of one of `ops` after another. A reshape among them may split axes, but merges none."""

    name = "views"

    ops: tuple[ViewOp | Reshape, ...]

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def label(self) -> str:
        return "+".join(op.label for op in self.ops if not isinstance(op, Reshape))

    def infer(self, x: Spec) -> Spec:
        return functools.reduce(lambda spec, op: as_tuple(op.infer(spec))[0], self.ops, x)

    def view(self, whole: View) -> View:
        for op in self.ops:
            whole = whole.split(known(op.shape)) if isinstance(op, Reshape) else op.view(whole)
        return whole

    def compute(self, xp: ModuleType, x: Array) -> Array:
        return functools.reduce(lambda array, op: op.compute(xp, array), self.ops, x)


@lowers(Pick)
def _pick(op: Pick, *parts: Spec) -> Kernel | None:
    return movement.pick(parts, op.lead, op.pieces, op.infer(*parts))
