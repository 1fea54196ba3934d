"""Reductions over axes, and the running sum and product."""

from collections.abc import Callable

import numpy as np

from stridewise.core.node import Value
from stridewise.onnx.operators.registry import Ints, Site, as_read, operator, single
from stridewise.ops.array.casts import cast
from stridewise.ops.array.pad import pad
from stridewise.ops.array.slicing import flip
from stridewise.ops.general import parse_axes, parse_axis
from stridewise.ops.math.reduce import ArgReduce, Cumprod, Cumsum, extreme, mean, prod, sum_
from stridewise.ops.math.statistics import logsumexp, vector_norm

Reduction = Callable[[Value, tuple[int, ...], bool], Value]


_REDUCTIONS: dict[str, Reduction] = {
    "ReduceSum": lambda x, axes, keep: sum_(x, axes, keepdims=keep),
    "ReduceMean": lambda x, axes, keep: mean(x, axes, keepdims=keep),
    "ReduceProd": lambda x, axes, keep: prod(x, axes, keepdims=keep),
    "ReduceMax": lambda x, axes, keep: extreme("max", x, axes, keep),
    "ReduceMin": lambda x, axes, keep: extreme("min", x, axes, keep),
    "ReduceL1": lambda x, axes, keep: sum_(abs(x), axes, keepdims=keep),
    "ReduceL2": lambda x, axes, keep: vector_norm(x, axis=axes, keepdims=keep),
    "ReduceSumSquare": lambda x, axes, keep: sum_(np.square(x), axes, keepdims=keep),
    "ReduceLogSum": lambda x, axes, keep: np.log(sum_(x, axes, keepdims=keep)),
    "ReduceLogSumExp": lambda x, axes, keep: logsumexp(x, axes, keepdims=keep),
}


@operator(*_REDUCTIONS, axes="fixed")
def _reduce(
    site: Site, x: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Value:
    if axes in (None, []):
        axes = () if noop_with_empty_axes else None
    chosen = list(parse_axes(site.operator, axes, x.ndim))
    is_several_ops = chosen and site.operator.startswith(("ReduceL", "ReduceSumSquare"))
    return (as_read(_over) if is_several_ops else _over)(site, x, chosen, keepdims=keepdims)


def _over(site: Site, x: Value, axes: list[int], *, keepdims: int) -> Value:
    return cast(_REDUCTIONS[site.operator](x, tuple(axes), bool(keepdims)), x.dtype)


@operator("ArgMax", "ArgMin", x="flat")
def _search(site: Site, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    search = ArgReduce(site.operator.lower(), parse_axis(site.operator, axis, x.ndim), bool(keepdims))
    return -search(flip(x, axis)) + (x.shape[axis] - 1) if select_last_index else search(x)


@operator("CumSum", "CumProd", axis="fixed")
def _running(site: Site, x: Value, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Value:
    axis, multiplies = parse_axis(site.operator, single(axis), x.ndim), site.operator == "CumProd"
    terms = flip(x, axis) if reverse else x
    if exclusive:
        shifted = pad(terms, [(int(other == axis), 0) for other in range(x.ndim)], constant_values=int(multiplies))
        terms = shifted[(slice(None),) * axis + (slice(-1),)]
    totals = cast((Cumprod if multiplies else Cumsum)(axis)(terms), x.dtype)
    return flip(totals, axis) if reverse else totals
