"""Pooling and its gradients."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from stridewise.core import arguments
from stridewise.core.dims import product
from stridewise.core.dtypes import INT32, INT64, native_order
from stridewise.core.node import Value
from stridewise.core.window import Divisor, Window
from stridewise.dialects._shared import gradients
from stridewise.dialects.nd4j._request import Request, named, planned, pool_window
from stridewise.ops.array.creation import converted, positions
from stridewise.ops.window.avg_pool import AvgPool
from stridewise.ops.window.lp_pool import LpPool
from stridewise.ops.window.max_pool import MaxPool

Pool = MaxPool | AvgPool | LpPool

# By the average's argument; any other value leaves the sum undivided.
DIVISORS: dict[int, Divisor] = {0: "real", 1: "kernel"}


def _maximum(request: Request, window: Window, last: bool, extra_at: int) -> Pool:
    if window.rank == 3 or request.name.endswith("_bp"):
        request.integer(extra_at, "which is unused")
    return MaxPool(window, last)


def _average(request: Request, window: Window, last: bool, extra_at: int) -> Pool:
    return AvgPool(window, last, DIVISORS.get(request.integer(extra_at, "the divisor's kind"), 1.0))


def _norm(request: Request, window: Window, last: bool, extra_at: int) -> Pool:
    if request.name.endswith("_bp"):
        request.real(0, "an unused epsilon")
    power = arguments.integer(request.name, f"iargs[{extra_at}], the power,", request.integer(extra_at, "the power"))
    return LpPool(window, last, float(power))


def _enrol(name: str, aliases: tuple[str, ...], rank: int, build: Callable[[Request, Window, bool, int], Pool]) -> None:
    def parse(request: Request) -> Pool:
        window = pool_window(request.name, rank, request.iargs)
        return build(request, window, request.integer(4 * rank + 2, "the data format", 0) != 0, 4 * rank + 1)

    @planned(name, *aliases)
    def forward(request: Request) -> Callable[..., Value]:
        op = parse(request)
        request.take("x", ndim=rank + 2)
        return lambda x, *_, out=None: op(x, out=out)

    @named(f"{name}_bp", *(f"{alias}_bp" for alias in aliases))
    def backward(request: Request) -> list[Value]:
        x, g = request.take("x", "g", ndim=rank + 2)
        op = parse(request)
        # The gradient, not the geometry, says how many windows there are.
        window = pool_window(request.name, rank, request.iargs).fitted(op.space(x.shape), op.space(g.shape))
        op = replace(op, window=window)
        return gradients(request.name, op, g, x, y=op(x) if isinstance(op, LpPool) else None)


_enrol("maxpool2d", ("maxpool", "MaxPool", "MaxPool2D"), 2, _maximum)
_enrol("avgpool2d", ("avgpool", "AvgPool", "AvgPool2D"), 2, _average)
_enrol("pnormpool2d", ("pnormpool", "PnormPool", "PnormPool2D"), 2, _norm)
_enrol("maxpool3dnew", (), 3, _maximum)
_enrol("avgpool3dnew", (), 3, _average)


@named("max_pool_with_argmax")
def _max_pool_with_argmax(request: Request) -> list[Value]:
    (x,) = request.take("x", ndim=4)
    y, cells = MaxPool(pool_window(request.name, 2, request.iargs), indices="int64")(x)
    plane = product(x.shape[2:])
    starts = np.reshape(positions(x.shape[1], cells), (x.shape[1], 1, 1)) * converted(request.name, plane, INT64, cells)
    offsets = np.where(cells < 0, cells, cells + starts)
    if len(request.outputs) < 2 or native_order(request.outputs[1].dtype) != INT32:
        return [y, offsets]
    if product(x.shape[1:]) > 2**31:
        raise ValueError(f"{request.name}: offsets into an example of shape {x.shape[1:]} need an int64 output")
    return [y, offsets.astype(INT32)]
