"""How each framework's call is written, given a window. What the call then does is left to the dialects."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stridewise.builder.nodes import GraphNode
from stridewise.core.dims import known
from stridewise.dialects import chainer, nd4j, systemds, tensorflow, torch, windows
from stridewise.ops.window.avg_pool import avg_pool
from stridewise.ops.window.conv import conv
from stridewise.ops.window.max_pool import max_pool

OPS = ("conv", "max_pool", "avg_pool")

Pairs = tuple[tuple[int, int], ...]


class Unspellable(ValueError):
    """The framework has no way to write an argument."""


@dataclass(frozen=True)
class Request:
    """An op and its window, in stridewise's terms. A `ceil_mode` of None leaves rounding to the framework."""

    op: str
    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: Pairs | str
    ceil_mode: bool | None = None

    @property
    def rank(self) -> int:
        return len(self.size)

    @property
    def dilated(self) -> bool:
        return max(self.dilation) > 1


class Operand(NamedTuple):
    """Stands for an array in a call."""

    name: str
    shape: tuple[int, ...]

    def __repr__(self) -> str:
        return self.name


class Spelling(NamedTuple):
    """A call: `name` is what the framework's users write, and `function` is the dialect's."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        texts = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"{self.name}({', '.join(texts)})"


def _stridewise(request: Request) -> Spelling:
    padding = request.padding
    kwargs = {
        "stride": _compact(request.stride),
        "padding": padding if isinstance(padding, str) or _uneven(padding) else _even_padding(request),
        **_dilation(request, "dilation"),
        **_ceil_mode(request),
    }
    function: Any = {"conv": conv, "max_pool": max_pool, "avg_pool": avg_pool}[request.op]
    return Spelling(f"sw.{request.op}", function, _channels_first(request), kwargs)


def _torch(request: Request) -> Spelling:
    name = f"{request.op}{_rank_among(request, 1, 3)}d"
    kwargs = {
        "stride": _compact(request.stride),
        "padding": _even_padding(request),
        **_dilation(request, "dilation", offered=request.op != "avg_pool"),
        **_ceil_mode(request),
        **({"count_include_pad": False} if request.op == "avg_pool" else {}),
    }
    return Spelling(f"F.{name}", getattr(torch, name), _channels_first(request), kwargs)


def _tensorflow(request: Request) -> Spelling:
    rank, is_conv = _rank_among(request, 1, 3), request.op == "conv"
    _ceil_mode(request, offered=False)

    def listed(values: tuple[int, ...]) -> Any:
        return [1, *values, 1] if is_conv and rank == 3 else _compact(values)

    _dilation(request, "dilations", offered=is_conv)
    if isinstance(request.padding, str):
        padding: Any = request.padding.upper()
    else:
        padding = [[0, 0], *map(list, request.padding), [0, 0]] if any(map(any, request.padding)) else "VALID"
    kwargs = {"stride" if is_conv and rank == 1 else "strides": listed(request.stride), "padding": padding}
    kwargs |= {"dilations": listed(request.dilation)} if request.dilated else {}
    name = f"conv{rank}d" if is_conv else request.op
    second = Operand("w", (*request.kernel, 1, 1)) if is_conv else _compact(request.kernel)
    return Spelling(f"tf.nn.{name}", getattr(tensorflow, name), (Operand("x", (1, *request.size, 1)), second), kwargs)


def _chainer(request: Request) -> Spelling:
    stem = {"conv": "convolution", "max_pool": "max_pooling", "avg_pool": "average_pooling"}[request.op]
    averages = request.op == "avg_pool"
    name = f"{stem}_2d" if request.rank == 2 and not averages else f"{stem}_nd"
    kwargs = {
        "stride": _compact(request.stride),
        "pad": _even_padding(request),
        **_dilation(request, "dilate", offered=request.op == "conv"),
    }
    if averages:
        kwargs |= _ceil_mode(request, offered=False) | {"pad_value": None}
    elif request.ceil_mode or (request.ceil_mode is not None and request.op == "max_pool"):
        kwargs["cover_all"] = request.ceil_mode
    return Spelling(f"F.{name}", getattr(chainer, name), _channels_first(request), kwargs)


def _nd4j(request: Request) -> Spelling:
    _ceil_mode(request, offered=False)
    modes = {"valid": windows.ND4J_VALID, "same": windows.ND4J_SAME}
    if request.op == "conv":
        modes["causal"] = windows.ND4J_CAUSAL
    else:
        request = _at_least_2d(request)
    rank = _rank_among(request, 1, 3)
    if not isinstance(request.padding, str):
        mode, cells = windows.ND4J_VALID, _before(request.padding)
    elif request.padding in modes:
        mode, cells = modes[request.padding], (0,) * rank
    else:
        raise Unspellable(f"it has no padding mode {request.padding!r}")
    name = f"{request.op.replace('_', '')}{rank}d{'new' if rank == 3 else ''}"
    iargs = [*request.kernel, *request.stride, *cells, *request.dilation, mode]
    inputs = [Operand("x", (1, 1, *request.size))]
    if request.op == "conv":
        inputs.append(Operand("w", (*request.kernel, 1, 1)))
    else:
        iargs.append(0)  # An average divides by the real cells, and a maximum ignores this.
    return Spelling("execute", nd4j.execute, (name, inputs), {"iargs": iargs})


def _systemds(request: Request) -> Spelling:
    request = _at_least_2d(request)
    _rank_among(request, 2, 2)
    _ceil_mode(request, offered=False)
    _dilation(request, "dilation", offered=False)
    if isinstance(request.padding, str):
        raise Unspellable("padding is given in cells here, not as a word")
    numbers = (1, *request.size, *request.kernel, *request.stride, *_before(request.padding))
    kwargs = dict(zip(("C", "Hin", "Win", "Hf", "Wf", "strideh", "stridew", "padh", "padw"), numbers, strict=True))
    args = [Operand("X", (1, request.size[0] * request.size[1]))]
    if request.op == "conv":
        args += Operand("W", (1, request.kernel[0] * request.kernel[1])), Operand("b", (1, 1))
    layer = f"{request.op}2d"
    return Spelling(f"{layer}::forward", getattr(systemds, layer).forward, tuple(args), kwargs)


def _onnx(request: Request) -> Spelling:
    name = {"conv": "Conv", "max_pool": "MaxPool", "avg_pool": "AveragePool"}[request.op]
    kwargs: dict[str, Any] = {"kernel_shape": list(request.kernel), "strides": list(request.stride)}
    if isinstance(request.padding, str):
        kwargs["auto_pad"] = "SAME_UPPER" if request.padding == "same" else request.padding.upper()
    else:
        kwargs["pads"] = [cells for side in zip(*request.padding, strict=True) for cells in side]
    kwargs |= {"dilations": list(request.dilation)} if request.dilated else {}
    kwargs |= dict.fromkeys(_ceil_mode(request), 1)
    operands = _channels_first(request)[: 2 if request.op == "conv" else 1]
    return Spelling(name, functools.partial(_load_onnx_node, name), operands, kwargs)


def _load_onnx_node(operator: str, *operands: GraphNode, **attributes: Any) -> GraphNode:
    from onnx import TensorProto, helper

    from stridewise.onnx import load

    inputs = [helper.make_tensor_value_info(node.name, TensorProto.FLOAT, known(node.shape)) for node in operands]
    step = helper.make_node(operator, [node.name for node in operands], ["y"], **attributes)
    result = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    return load(helper.make_model(helper.make_graph([step], operator, inputs, [result])))["y"]


FRAMEWORKS: dict[str, Callable[[Request], Spelling]] = {
    "stridewise": _stridewise,
    "PyTorch": _torch,
    "TensorFlow": _tensorflow,
    "Chainer": _chainer,
    "ND4J": _nd4j,
    "SystemDS": _systemds,
    **({"ONNX": _onnx} if importlib.util.find_spec("onnx") else {}),
}


def _compact(values: tuple[int, ...]) -> int | tuple[int, ...]:
    return values[0] if len(set(values)) == 1 else values


def _channels_first(request: Request) -> tuple[Any, ...]:
    second = Operand("w", (1, 1, *request.kernel)) if request.op == "conv" else _compact(request.kernel)
    return Operand("x", (1, 1, *request.size)), second


def _uneven(padding: Pairs) -> bool:
    return any(before != after for before, after in padding)


def _before(padding: Pairs) -> tuple[int, ...]:
    if _uneven(padding):
        raise Unspellable("it takes one amount of padding for both ends of an axis")
    return tuple(before for before, _ in padding)


def _even_padding(request: Request) -> int | tuple[int, ...] | str:
    return request.padding if isinstance(request.padding, str) else _compact(_before(request.padding))


def _dilation(request: Request, name: str, offered: bool = True) -> dict[str, Any]:
    if request.dilated and not offered:
        raise Unspellable(f"its {request.op} has no dilation")
    return {name: _compact(request.dilation)} if request.dilated else {}


def _ceil_mode(request: Request, offered: bool = True) -> dict[str, Any]:
    if request.ceil_mode and not (offered and request.op != "conv"):
        raise Unspellable(f"its {request.op} has no ceil mode")
    return {"ceil_mode": True} if request.ceil_mode else {}


def _rank_among(request: Request, least: int, most: int) -> int:
    if not least <= request.rank <= most:
        raise Unspellable(f"it has no {request.op} over {request.rank} axes")
    return request.rank


def _at_least_2d(request: Request) -> Request:
    """A signal as an image of one row, for a framework that starts at two axes."""
    if request.rank > 1:
        return request
    size, kernel, stride, dilation = (
        (1, *values) for values in (request.size, request.kernel, request.stride, request.dilation)
    )
    padding = request.padding if isinstance(request.padding, str) else ((0, 0), *request.padding)
    return Request(request.op, size, kernel, stride, dilation, padding, request.ceil_mode)
