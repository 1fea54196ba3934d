"""Ops that rearrange or choose elements."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from stridewise.core import arguments
from stridewise.core.dims import Size
from stridewise.core.dtypes import is_float, native_order
from stridewise.core.node import Node, Value
from stridewise.dialects._shared import check_shape, of_rank
from stridewise.dialects.nd4j._request import Request, named, pull_back
from stridewise.ops.array.gather import embedding
from stridewise.ops.array.reshape import reshape, transpose
from stridewise.ops.array.selection import top_k
from stridewise.ops.array.slicing import concatenate

# A reshape's order is the negative of a letter's code.
_C_ORDER, _F_ORDER = -ord("c"), -ord("f")

# ND4J's numbers for the types that can hold an index.
DTYPE_CODES = {
    3: "float16",
    5: "float32",
    6: "float64",
    7: "int8",
    8: "int16",
    9: "int32",
    10: "int64",
    11: "uint8",
    12: "uint16",
    13: "uint32",
    14: "uint64",
}


@named("permute")
def _permute(request: Request) -> Value:
    (x,) = request.take("x")
    order = request.listed(1, "the order") if len(request.inputs) > 1 else request.integers()
    if order and sorted(axis + x.ndim if axis < 0 else axis for axis in order) != list(range(x.ndim)):
        raise ValueError(f"permute: the order {list(order)} must name each axis of shape {x.shape} once")
    return np.transpose(x, order or None)


@named("reshape")
def _reshape(request: Request) -> Value:
    (x,), numbers = request.take("x"), request.integers()
    order, sizes = (numbers[0], numbers[1:]) if numbers[:1] in ((_C_ORDER,), (_F_ORDER,)) else (_C_ORDER, numbers)
    if len(request.inputs) > 1:
        if sizes:
            raise ValueError(f"reshape: beside a shape, iargs may hold only -99 for C order or -102, but is {numbers}")
        sizes = request.listed(1, "the shape")
    if min(sizes, default=0) < -1:
        raise ValueError(f"reshape: the shape is {sizes}, but only -1 may be negative")
    return reshape(x, sizes) if order == _C_ORDER else transpose(reshape(transpose(x), sizes[::-1]))


@named("concat", "concat_v2", "concatv2", "ParallelConcat")
def _concat(request: Request) -> Value:
    arrays, axis = _joined(request)
    if len({native_order(array.dtype) for array in arrays}) > 1:
        raise TypeError(f"{request.name}: the inputs must have one dtype, but have {[str(a.dtype) for a in arrays]}")
    return concatenate([array if array.ndim else reshape(array, (1,)) for array in arrays], axis)


@named("concat_bp")
def _concat_bp(request: Request) -> tuple[Value, ...]:
    *arrays, g = _joined(request)[0]
    return pull_back(request.without_input(len(arrays)), _concat, len(arrays), g)


def _joined(request: Request) -> tuple[Sequence[Value], int]:
    """The arrays and the axis, which a flag moves from the iargs to the last input."""
    if not request.flag(0):
        request.take("x")
        return request.inputs, request.integer(0, "the axis")
    request.take("x", "the axis")
    return request.inputs[:-1], _single(request, len(request.inputs) - 1, "the axis")


@named("top_k")
def _top_k(request: Request) -> list[Value]:
    (x,), k = request.take("x"), _single(request, 1, "k") if len(request.inputs) > 1 else request.integer(0, "k", 1)
    values, indices = top_k(x, arguments.integer(request.name, "k", k))
    if request.flag(0) or not request.bargs:
        return [values, indices]
    order = np.argsort(indices, -1)
    return [np.take_along_axis(array, order, -1) for array in (values, indices)]


def _single(request: Request, position: int, meaning: str) -> int:
    if len(listed := request.listed(position, meaning)) != 1:
        raise ValueError(f"{request.name}: {meaning} must be one number, but is {list(listed)}")
    return listed[0]


@named("slice")
def _slice(request: Request) -> Value:
    (x,) = request.take("x")
    if len(request.inputs) > 1:
        request.take("x", "begin", "size")
        begins, sizes = request.listed(1, "begin"), request.listed(2, "size")
    else:
        numbers = [request.integer(position, "a begin or a size") for position in range(2 * x.ndim)]
        begins, sizes = tuple(numbers[: x.ndim]), tuple(numbers[x.ndim :])
    if not len(begins) == len(sizes) == x.ndim or not all(map(_inside, begins, sizes, x.shape)):
        raise ValueError(
            f"{request.name}: begin {list(begins)} and size {list(sizes)} do not lie inside shape {x.shape}; "
            "each has one entry per axis, and a size of -1 runs to the end"
        )
    return x[
        tuple(slice(begin, None if size == -1 else begin + size) for begin, size in zip(begins, sizes, strict=True))
    ]


@named("slice_bp")
def _slice_bp(request: Request) -> tuple[Value, ...]:
    names = ("x", "begin", "size", "g") if len(request.inputs) > 2 else ("x", "g")
    g = request.take(*names)[-1]
    return pull_back(request.without_input(len(names) - 1), _slice, 1, g)


@named("squeeze")
def _squeeze(request: Request) -> Value:
    (x,) = request.take("x")
    listed = request.integers() or (request.listed(1, "axes") if len(request.inputs) > 1 else ())
    axes = normalize_axis_tuple(listed or range(x.ndim), x.ndim, "squeeze axes", allow_duplicate=True)
    return np.reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


@named("expand_dims")
def _expand_dims(request: Request) -> Value:
    (x,) = request.take("x")
    from_input = not request.iargs and len(request.inputs) > 1
    listed = request.listed(1, "the axis") if from_input else (request.integer(0, "the axis"),)
    if len(listed) != 1:
        raise ValueError(f"expand_dims: takes one axis, but got {list(listed)}")
    return np.expand_dims(x, normalize_axis_tuple(listed, x.ndim + 1, "expand_dims"))


@named("embedding_lookup")
def _embedding_lookup(request: Request) -> Value:
    request.take("table", "indices")
    request.integer(0, "an unused partition mode")
    *tables, indices = request.inputs
    table = _stacked(request, tables) if len(tables) > 1 else tables[0]
    # With several tables ND4J reads the indices flat, whatever their shape.
    indices = np.reshape(indices, (indices.size,)) if len(tables) > 1 else of_rank(request.name, "indices", indices, 1)
    if is_float(indices.dtype) and not isinstance(indices, Node):
        indices = np.array(request.listed(-1, "indices"), np.int64)
    return embedding(table, indices)


@named("mergemaxindex")
def _merge_max_index(request: Request) -> Value:
    request.take("x")
    code = request.integer(0, "the result's type", 9)
    if code not in DTYPE_CODES:
        raise ValueError(f"mergemaxindex: iargs[0] is {code}, but the codes of the result's type are {DTYPE_CODES}")
    return np.argmax(_stacked(request, request.inputs), axis=0).astype(DTYPE_CODES[code])


def _stacked(request: Request, arrays: Sequence[Value]) -> Value:
    for position, array in enumerate(arrays):
        check_shape(request.name, f"input {position}", array.shape, arrays[0].shape)
    return np.stack(arrays)


def _inside(begin: int, size: int, length: Size) -> bool:
    return begin >= 0 and size >= -1 and (not isinstance(length, int) or begin + max(size, 0) <= length)
