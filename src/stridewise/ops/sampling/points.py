"""An image's values at real coordinates, and the adjoint. Each differentiates into the two, to any order."""

import math
from collections.abc import Sequence
from dataclasses import fields, replace
from types import ModuleType
from typing import Annotated, Any, Literal, TypeVar

from stridewise.core.backend import Array
from stridewise.core.dims import Shape, known, product, shapes_differ, within
from stridewise.core.dtypes import FLOAT64, DType, accumulator, float_result
from stridewise.core.facts import AxisMap, Groups, Valid
from stridewise.core.node import Value
from stridewise.core.op import register
from stridewise.core.spec import Spec
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import converted
from stridewise.ops.array.gather import Gather, ScatterAdd
from stridewise.ops.array.reshape import reshape, transpose
from stridewise.ops.array.slicing import stack
from stridewise.ops.general import GeneralOp, lifted, replaced
from stridewise.ops.math.elementwise import where
from stridewise.ops.math.reduce import sum_
from stridewise.ops.sampling.filters import Filter, tap_count
from stridewise.ops.sampling.stencils import Beyond, Stencil, affine_cells, homogeneous_indices, stencil

MAX_TERMS = 2**20

Side = TypeVar("Side", bound="SampleOp")

_ORDERS = Valid("have an entry, from 0 up, for each sampled axis", lambda orders, _: bool(orders) and within(orders))


class SampleOp(GeneralOp):
    """An op between x, (N, *lead, *space, *trail), and y, (N, *lead, *out, *trail), whose space starts at `axis`.

    `derivative` has an entry for each axis of the space: how often y is differentiated by that coordinate, in cells.
    `beyond` says what lies past the ends, where the constant is `fill`. The second input holds the `points`:

    - "cells": (N, rank, *out), where cell i lies at i.
    - "edges" and "centres": (N, *out, rank), the last axis first. -1 and 1 are the edges or centres of the end cells.
    - "affine": (N, rank, len(out) + 1), matrices that take y's indices, followed by a 1, to cells.
    """

    axis: int
    derivative: tuple[int, ...]
    filter: Filter
    beyond: Beyond
    points: str
    out: Shape | None
    fill: float = 0.0

    @property
    def rank(self) -> int:
        return len(self.derivative)

    def space(self, x: Shape) -> Shape:
        return x[self.axis : self.axis + self.rank]

    def point_shape(self, at: Shape) -> Shape:
        return self.out or () if self.points == "affine" else at[2:] if self.points == "cells" else at[1:-1]

    def parts(self, x: Shape) -> tuple[Any, Any, Shape, Any]:
        """The batch, the leading channels, the space and the trailing channels."""
        return x[0], product(x[1 : self.axis]), self.space(x), product(x[self.axis + self.rank :])

    def sampled_shape(self, x: Shape, at: Shape) -> Shape:
        if not 1 <= self.axis <= len(x) - self.rank or (self.points == "affine") != bool(self.out):
            raise ValueError(f"{self.name}: cannot sample {self.rank} axes of shape {x} from axis {self.axis}")
        out = self.point_shape(at)
        expected = {"cells": (self.rank, *out), "affine": (self.rank, len(out) + 1)}.get(self.points, (*out, self.rank))
        if shapes_differ(at, (x[0], *expected)):
            raise ValueError(f"{self.name}: for x of shape {x} the points must be {(x[0], *expected)}, but are {at}")
        if tap_count(self.filter) ** self.rank > MAX_TERMS:
            raise ValueError(f"{self.name}: on {self.rank} axes, each point would blend over {MAX_TERMS} cells")
        y = (*x[: self.axis], *out, *x[self.axis + self.rank :])
        if 0 in self.space(x) and 0 not in y:
            raise ValueError(f"{self.name}: x has shape {x}, so there are no cells to sample")
        return y

    def coordinate_dtype(self, result: DType, at: DType) -> DType:
        return FLOAT64 if FLOAT64 in (result, float_result(at)) else accumulator(result)

    def grid_scales(self, space: Shape, dtype: DType, like: Value) -> list[Value]:
        """For each axis, the cells in one unit of a grid."""
        return [converted(self.name, size - (self.points == "centres"), dtype, like) / 2 for size in space]

    def stencil(self, x: Shape, at: Value, result: DType) -> Stencil:
        at, out = cast(at, self.coordinate_dtype(result, at.dtype)), self.point_shape(at.shape)
        if self.points in ("cells", "affine"):
            at = reshape(affine_cells(at, out) if self.points == "affine" else at, (x[0], self.rank, product(out)))
            cells = [at[:, axis] for axis in range(self.rank)]
        else:
            at, scales = reshape(at, (x[0], product(out), self.rank)), self.grid_scales(self.space(x), at.dtype, at)
            shift = 0.5 * (self.points == "edges")
            cells = [(at[:, :, -1 - axis] + 1) * scale - shift for axis, scale in enumerate(scales)]
        return stencil(cells, self.space(x), self.filter, self.derivative, self.beyond, accumulator(result))

    def as_side(self, side: type[Side], **changes: Any) -> Side:
        shared = {field.name for field in fields(Sample)} - {"fill"}
        return side(**{name: getattr(self, name) for name in shared}, **changes)

    def labels(self, x: Spec, at: Spec) -> tuple[Any, Any, Any]:
        """Those of x, the points and y."""
        lead, trail = range(self.axis), range(self.axis + self.rank, x.ndim)
        out = [None] * len(self.point_shape(at.shape))
        return (*lead, *[None] * self.rank, *trail), (0, *[None] * (at.ndim - 1)), (*lead, *out, *trail)


@register("sample")
class Sample(SampleOp):
    """(x, points) -> y"""

    axis: int
    derivative: Annotated[tuple[int, ...], _ORDERS]
    filter: Filter = "linear"
    beyond: Beyond = "constant"
    points: Literal["cells", "edges", "centres", "affine"] = "cells"
    out: Shape | None = None
    fill: float = 0.0

    def infer(self, x: Spec, at: Spec) -> Spec:
        return Spec(self.sampled_shape(x.shape, at.shape), float_result(x.dtype))

    @property
    def linear_in(self) -> Groups:
        return ((0,),) if self.fill == 0 else ()

    def axis_map(self, x: Spec, at: Spec) -> AxisMap:
        image, points, result = self.labels(x, at)
        return AxisMap((image, points), (result,))

    def compute(self, xp: ModuleType, x: Array, at: Array) -> Array:
        return xp.ascontiguousarray(self.expanded(x, at))

    def expanded(self, x: Value, at: Value) -> Value:
        """The same in simpler ops."""
        (batch, lead, space, trail), dtype = self.parts(x.shape), float_result(x.dtype)
        cells, weights, is_read, is_void = self.stencil(x.shape, lifted(at, x), dtype)
        planes = transpose(reshape(cast(x, weights.dtype), (batch, lead, product(space), trail)), (0, 2, 1, 3))
        values = Gather(0)(reshape(planes, (batch * product(space), lead, trail)), cells)
        terms = where(is_read[..., None, None], values, self.fill) * weights[..., None, None]
        y = where(is_void[..., None, None], 0.0 if any(self.derivative) else self.fill, sum_(terms, 2))
        return reshape(transpose(y, (0, 2, 1, 3)), self.sampled_shape(x.shape, at.shape))

    def grad(self, wanted: Sequence[bool], dy: Value, y: Value, x: Value, at: Value) -> list[Value | None]:
        return [
            self.as_side(SampleGrad, size=self.space(x.shape))(dy, at) if wanted[0] else None,
            self.by_points(dy, x, at) if wanted[1] else None,
        ]

    def by_points(self, dy: Value, x: Value, at: Value) -> Value | None:
        if tap_count(self.filter) == 1:
            return None
        out, dtype = self.point_shape(at.shape), self.coordinate_dtype(dy.dtype, at.dtype)
        channels = (*range(1, self.axis), *range(self.axis + len(out), dy.ndim))
        x, slopes = cast(x, accumulator(float_result(x.dtype))), []
        for axis, order in enumerate(self.derivative):
            terms = dy * replace(self, derivative=replaced(self.derivative, axis, order + 1))(x, at)
            slopes.append(sum_(terms, channels) if channels else terms)
        if self.points == "cells":
            return stack(slopes, 1)
        if self.points == "affine":
            rows = reshape(cast(stack(slopes, 1), dtype), (x.shape[0], self.rank, product(out)))
            return rows @ transpose(homogeneous_indices(out, dtype, at))
        scales = self.grid_scales(self.space(x.shape), dtype, x)
        return stack([slope * scale for slope, scale in zip(slopes, scales, strict=True)][::-1], -1)

    def flops(self, x: Spec, at: Spec) -> int:
        return 2 * math.prod(known(self.infer(x, at).shape)) * int(tap_count(self.filter) ** self.rank)


@register("sample_grad")
class SampleGrad(SampleOp):
    """(dy, points) -> dx of spatial `size`: the adjoint of the `Sample` with the other attributes."""

    size: Shape
    axis: int
    derivative: Annotated[tuple[int, ...], _ORDERS]
    filter: Filter = "linear"
    beyond: Beyond = "constant"
    points: Literal["cells", "edges", "centres", "affine"] = "cells"
    out: Shape | None = None

    linear_in = ((0,),)

    def infer(self, dy: Spec, at: Spec) -> Spec:
        x = (*dy.shape[: self.axis], *self.size, *dy.shape[self.axis + len(self.point_shape(at.shape)) :])
        if len(self.size) != self.rank or shapes_differ(self.sampled_shape(x, at.shape), dy.shape):
            raise ValueError(f"{self.name}: sampling shape {x} at points of shape {at.shape} does not give {dy.shape}")
        return Spec(x, float_result(dy.dtype))

    def axis_map(self, dy: Spec, at: Spec) -> AxisMap:
        image, points, result = self.labels(self.infer(dy, at), at)
        return AxisMap((result, points), (image,))

    def compute(self, xp: ModuleType, dy: Array, at: Array) -> Array:
        return xp.ascontiguousarray(self.expanded(dy, at))

    def expanded(self, dy: Value, at: Value) -> Value:
        x, dtype = self.infer(Spec(dy.shape, dy.dtype), Spec(at.shape, at.dtype))
        batch, lead, space, trail = self.parts(x)
        cells, weights, is_read, is_void = self.stencil(x, lifted(at, dy), dtype)
        rows = transpose(reshape(cast(dy, weights.dtype), (batch, lead, cells.shape[1], trail)), (0, 2, 1, 3))
        is_read = is_read & ~is_void[..., None]
        terms = where(is_read[..., None, None], rows[:, :, None] * weights[..., None, None], 0.0)
        planes = ScatterAdd(0, (batch * product(space), lead, trail))(terms, cells)
        return reshape(transpose(reshape(planes, (batch, product(space), lead, trail)), (0, 2, 1, 3)), x)

    def grad(self, wanted: Sequence[bool], ddx: Value, dx: Value, dy: Value, at: Value) -> list[Value | None]:
        forward = self.as_side(Sample)
        return [forward(ddx, at) if wanted[0] else None, forward.by_points(dy, ddx, at) if wanted[1] else None]

    def flops(self, dy: Spec, at: Spec) -> int:
        return self.as_side(Sample).flops(self.infer(dy, at), at)
