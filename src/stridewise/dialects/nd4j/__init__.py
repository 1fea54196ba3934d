"""ND4J's named ops, called as libnd4j calls them: a name, input arrays, and positional arguments."""

import difflib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.builder.nodes import GraphNode
from stridewise.compiler.ownership import owned
from stridewise.core import arguments
from stridewise.core.backend import Array
from stridewise.core.dims import Shape, known
from stridewise.core.dtypes import FLOAT32
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.op import check_output
from stridewise.core.values import as_value, spec_of
from stridewise.dialects.nd4j import (  # noqa: F401
    _arithmetic,
    _convolution,
    _images,
    _layers,
    _pooling,
    _reductions,
    _sequences,
    _shapes,
    _spatial,
)
from stridewise.dialects.nd4j._request import NAMED_OPS, NULLABLE, PLANNERS, Request

__all__ = ["execute", "op_names"]

_LISTS, _INTS = (list, tuple), frozenset([int])


def execute(
    name: str,
    inputs: Sequence[ArrayLike | None],
    iargs: Sequence[int] = (),
    targs: Sequence[float] = (),
    bargs: Sequence[bool] = (),
    outputs: Sequence[Array] | None = None,
) -> list[Value]:
    """Run the op called `name`, giving the list of its results. Surplus trailing arguments are ignored.

    `outputs`, one array of any strides per result, are filled and returned.
    """
    if name not in NAMED_OPS:
        close = difflib.get_close_matches(str(name), NAMED_OPS)
        hint = f"did you mean {' or '.join(map(repr, close))}?" if close else "op_names() lists them"
        raise ValueError(f"nd4j: there is no op named {quoted(name)}; {hint}")
    values: list[Value] = [
        None if value is None and NULLABLE.get(name) == i else as_value(name, f"input {i}", value)
        for i, value in enumerate(_arrays(name, "inputs", inputs))
    ]
    if (
        name in PLANNERS
        and outputs is None
        and type(targs) in _LISTS
        and type(bargs) in _LISTS
        and (plan := _plan_for(name, values, iargs))
    ):
        return [plan(*values)]
    supplied = () if outputs is None else _arrays(name, "outputs", outputs)
    if supplied and any(isinstance(value, Node) for value in values):
        raise TypeError(f"{name}: outputs cannot be supplied on nodes or under vjp; use the returned values")
    for position, out in enumerate(supplied):
        _check_writable(name, position, out)

    request = Request(
        name,
        values,
        _numbers(name, "iargs", iargs),
        _numbers(name, "targs", targs),
        _numbers(name, "bargs", bargs),
        supplied,
    )
    with np.errstate(all="ignore"):
        returned = NAMED_OPS[name](request)
    results = list(returned) if isinstance(returned, list | tuple) else [returned]
    if not supplied:
        _name_nodes(name, results, values)
        return owned(results, borrowed=values)
    if len(supplied) != len(results):
        raise ValueError(f"{name}: {len(supplied)} outputs were supplied, but the op has {len(results)}")
    if results[0] is not supplied[0]:
        _fill(name, supplied, owned(results, borrowed=supplied))
    return list(supplied)


def op_names() -> list[str]:
    """Every name that `execute` accepts, aliases included."""
    return sorted(NAMED_OPS)


def _plan_for(name: str, inputs: Sequence[Value], iargs: Any) -> Callable[..., Value] | None:
    """The remembered plan of a plain call, which has host arrays and ints. Checking outweighs a small kernel."""
    if type(iargs) not in _LISTS or not _INTS.issuperset(map(type, iargs)):
        return None
    shapes = [value.shape for value in inputs if type(value) is np.ndarray]
    return _plan(name, tuple(iargs), *shapes) if len(shapes) == len(inputs) else None


@functools.lru_cache(maxsize=arguments.MAX_REMEMBERED)
def _plan(name: str, iargs: tuple[int, ...], *shapes: Shape) -> Callable[..., Value]:
    stand_ins = [np.broadcast_to(FLOAT32.type(0), known(shape)) for shape in shapes]
    return PLANNERS[name](Request(name, stand_ins, iargs, (), (), ()))


def _name_nodes(name: str, results: Sequence[Value], inputs: Sequence[Value]) -> None:
    """In a graph, results are called after the op, as in SameDiff: "conv2d_bp", "conv2d_bp:1" and so on."""
    for position, node in enumerate(results):
        if isinstance(node, GraphNode) and not any(node is value for value in inputs):
            stem = f"{name}:{position}" if position else name
            if not node.name.removeprefix(node.graph.names.prefix).startswith(stem):
                node.graph.names.give_automatic(node, stem)


def _arrays(name: str, what: str, arrays: Any) -> tuple[Any, ...]:
    if not isinstance(arrays, _LISTS):
        raise TypeError(f"{name}: {what} must be a list of arrays, but is a {type(arrays).__name__}; write [x] for one")
    return tuple(arrays)


def _numbers(name: str, what: str, numbers: Any) -> tuple[Any, ...]:
    if numbers is not None and not arguments.is_sequence(numbers):
        raise TypeError(f"{name}: {what} must be a list, but is {quoted(numbers)}")
    return () if numbers is None else tuple(numbers)


def _check_writable(name: str, position: int, out: Any) -> None:
    if isinstance(out, Node) or not hasattr(out, "strides") or isinstance(out, np.generic) or hasattr(out, "mask"):
        raise TypeError(f"{name}: output {position} must be an array, but is a {type(out).__name__}")
    check_output(name, f"output {position}", out, spec_of(out))


def _fill(name: str, outputs: Sequence[Array], results: Sequence[Array]) -> None:
    """Write nothing unless every output fits."""
    for position, (out, result) in enumerate(zip(outputs, results, strict=True)):
        check_output(name, f"output {position}", out, spec_of(result))
    for out, result in zip(outputs, results, strict=True):
        out[...] = result
