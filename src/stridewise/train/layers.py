"""Layers: functions that make and initialise their variables in the graph of their input.

A layer called `name` keeps its nodes in the scope `name/`, and its result is named `name`. Its random
numbers follow from `seed` and that name, so building the same model again gives the same values.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from stridewise.builder.graph_builder import GraphBuilder
from stridewise.builder.lowering import lower
from stridewise.builder.mode import ByMode
from stridewise.builder.names import checked_name
from stridewise.builder.nodes import GraphNode
from stridewise.core import arguments
from stridewise.core.arguments import PerAxis
from stridewise.core.dims import Dim, Size, maximum
from stridewise.core.dtypes import FLOAT32, DType, accumulator, is_inexact
from stridewise.core.node import detached
from stridewise.core.recorder import STAGING, Recorder
from stridewise.core.spec import split_shape
from stridewise.ir.function import evaluate
from stridewise.ir.tracing import Tracer
from stridewise.ops.array import gather
from stridewise.ops.array.casts import cast
from stridewise.ops.nn import dropout as dropout_ops
from stridewise.ops.nn import normalization, recurrent
from stridewise.ops.nn.cells import ROLES
from stridewise.ops.window import conv as conv_ops
from stridewise.train.checks import bounded, seed_number

Init: TypeAlias = str | Callable[[tuple[int, ...], "np.random.Generator"], ArrayLike]

# Each takes a generator, the shape, and how many inputs a result has and how many results an input.
_INITS: dict[str, Callable[..., Any]] = {
    "he": lambda rng, shape, fan_in, fan_out: rng.normal(0, math.sqrt(2 / fan_in), shape),
    "xavier": lambda rng, shape, fan_in, fan_out: rng.uniform(-1, 1, shape) * math.sqrt(6 / (fan_in + fan_out)),
    "uniform": lambda rng, shape, fan_in, fan_out: rng.uniform(-1, 1, shape) / math.sqrt(fan_in),
    "normal": lambda rng, shape, fan_in, fan_out: rng.standard_normal(shape),
    "zeros": lambda rng, shape, fan_in, fan_out: np.zeros(shape),
}

# A layer's result may be renamed, so its arrays also show that its name is in use.
_MARKS = ("", "/weight", "/scale", "/counter")


# Within one trace, layers take their names, and so their random numbers, as they would in one graph.
_trace_graphs: WeakKeyDictionary[Recorder, GraphBuilder] = WeakKeyDictionary()

Layer = TypeVar("Layer", bound=Callable[..., GraphNode])


def _also_under_jit(layer: Layer) -> Layer:
    """On a traced value, the layer runs in inference mode with the arrays that it starts with."""

    @functools.wraps(layer)
    def build(*args: Any, **kwargs: Any) -> Any:
        if STAGING.get() is not None:
            raise TypeError(
                f"layers.{layer.__name__}: a branch or a loop's body cannot make variables; "
                "make them outside with graph.variable, and call the op on them inside"
            )
        if not args or not isinstance(x := args[0], Tracer):
            return layer(*args, **kwargs)
        fed = _trace_graphs.setdefault(x.recorder, GraphBuilder()).add_leaf("placeholder", None, x.spec)
        function, leaves, _ = lower([layer(fed, *args[1:], **kwargs)], [fed], training=False)
        return detached(evaluate(function, [x, *(leaf.value for leaf in leaves)])[0])

    return build  # type: ignore[return-value]


@_also_under_jit
def dense(
    x: GraphNode, features: int, *, bias: bool = True, init: Init = "he", seed: int = 0, name: str | None = None
) -> GraphNode:
    """Add a fully connected layer, `x @ weight + bias`, on the last axis. The weight is (inputs, features)."""
    with _layer("dense", x, name, seed) as layer:
        inputs, outputs = layer.width(x.shape[-1:]), arguments.integer("dense", "features", features)
        y = x @ layer.weight((inputs, outputs), init, inputs, outputs)
        return layer.result(y + layer.vector("bias", outputs, 0) if bias else y)


@_also_under_jit
def conv(
    x: GraphNode,
    channels: int,
    kernel: PerAxis,
    *,
    groups: int = 1,
    channels_last: bool = False,
    bias: bool = True,
    init: Init = "he",
    seed: int = 0,
    name: str | None = None,
    **window: Any,
) -> GraphNode:
    """Add a convolution with `channels` output channels, and create its weight and bias.

    It also takes the `stride`, `padding`, `dilation` and `padding_mode` of `sw.conv`.
    """
    with _layer("conv", x, name, seed) as layer:
        inputs, outputs, taps = layer.conv_sizes(channels, kernel, groups, channels_last)
        weight = layer.weight((channels, inputs, *taps), init, inputs * math.prod(taps), outputs * math.prod(taps))
        offset = layer.vector("bias", channels, 0) if bias else None
        return layer.result(conv_ops.conv(x, weight, offset, groups=groups, channels_last=channels_last, **window))


@_also_under_jit
def conv_transpose(
    x: GraphNode,
    channels: int,
    kernel: PerAxis,
    *,
    groups: int = 1,
    channels_last: bool = False,
    bias: bool = True,
    init: Init = "he",
    seed: int = 0,
    name: str | None = None,
    **window: Any,
) -> GraphNode:
    """Add a transposed convolution with `channels` output channels, and create its weight and bias.

    It also takes the other keywords of `sw.conv_transpose`.
    """
    with _layer("conv_transpose", x, name, seed) as layer:
        inputs, outputs, taps = layer.conv_sizes(channels, kernel, groups, channels_last)
        cells = math.prod(taps)
        weight = layer.weight((inputs * groups, outputs, *taps), init, inputs * cells, outputs * cells)
        offset = layer.vector("bias", channels, 0) if bias else None
        y = conv_ops.conv_transpose(x, weight, offset, groups=groups, channels_last=channels_last, **window)
        return layer.result(y)


@_also_under_jit
def batch_norm(
    x: GraphNode, *, momentum: float = 0.1, eps: float = 1e-5, channels_last: bool = False, name: str | None = None
) -> GraphNode:
    """Normalise each channel by the batch's statistics in training mode, and by running ones in inference mode.

    As in PyTorch, a training run moves them `momentum` of the way to the batch's mean and unbiased variance.
    """
    with _layer("batch_norm", x, name) as layer:
        graph, share = x.graph, bounded("batch_norm", "momentum", momentum, at_most=1)
        channels = layer.width(x.shape[1:][-1:] if channels_last else x.shape[1:2])
        scale, bias = layer.vector("scale", channels, 1), layer.vector("bias", channels, 0)
        # Half-width floats are too coarse for a slow average.
        mean = graph.state("running_mean", np.zeros(channels), accumulator(layer.dtype))
        variance = graph.state("running_variance", np.ones(channels), accumulator(layer.dtype))
        trained, batch_mean, batch_variance = normalization.batch_norm(
            x, scale, bias, eps=eps, channels_last=channels_last, return_statistics=True
        )
        inferred = normalization.batch_norm(x, scale, bias, mean, variance, eps=eps, channels_last=channels_last)
        count = x.size // channels
        unbiased = cast(batch_variance, variance.dtype) * count / maximum(count - 1, 1)
        graph.update(mean, mean + share * (batch_mean - mean), after=trained)
        graph.update(variance, variance + share * (unbiased - variance), after=trained)
        return layer.result(ByMode()(trained, cast(inferred, trained.dtype)))


@_also_under_jit
def layer_norm(x: GraphNode, *, eps: float = 1e-5, name: str | None = None) -> GraphNode:
    """Normalise the last axis of `x`, then scale and shift it."""
    with _layer("layer_norm", x, name) as layer:
        width = layer.width(x.shape[-1:])
        scale, bias = layer.vector("scale", width, 1), layer.vector("bias", width, 0)
        return layer.result(normalization.layer_norm(x, scale, bias, eps=eps))


@_also_under_jit
def dropout(x: GraphNode, rate: float = 0.5, *, seed: int = 0, name: str | None = None) -> GraphNode:
    """Add dropout. It draws a new mask for each run in training mode, and does nothing in inference mode."""
    with _layer("dropout", x, name, seed) as layer:
        counter = x.graph.state("counter", np.int64(0))
        dropped = dropout_ops.dropout(x, rate, (int(layer.rng.integers(2**63)), counter))
        x.graph.update(counter, counter + 1, after=dropped)
        return layer.result(ByMode()(dropped, cast(x, dropped.dtype)))


@_also_under_jit
def embedding(
    indices: GraphNode,
    rows: int,
    features: int,
    *,
    dtype: Any = "float32",
    init: Init = "normal",
    seed: int = 0,
    name: str | None = None,
) -> GraphNode:
    """Create a table of shape (rows, features), and look up a row of it for each index."""
    with _layer("embedding", indices, name, seed) as layer:
        shape = arguments.integer("embedding", "rows", rows), arguments.integer("embedding", "features", features)
        layer.dtype = dtype
        return layer.result(gather.embedding(layer.weight(shape, init, *shape), indices))


def lstm(
    x: GraphNode,
    units: int,
    *,
    bias: bool = True,
    init: Init = "uniform",
    seed: int = 0,
    name: str | None = None,
    **options: Any,
) -> tuple[GraphNode, GraphNode, GraphNode]:
    """Add an LSTM, and return (outputs, last h, last c). It also takes the keywords of `sw.lstm`.

    The forget gate's bias starts at 1, so that the layer keeps its memory from the start of training.
    """
    with _layer("lstm", x, name, seed) as layer:
        y, h, c = recurrent.lstm(x, *layer.recurrent_weights(units, bias, init, options), **options)
        return layer.result(y), h.named("h"), c.named("c")


def gru(
    x: GraphNode,
    units: int,
    *,
    bias: bool = True,
    init: Init = "uniform",
    seed: int = 0,
    name: str | None = None,
    **options: Any,
) -> tuple[GraphNode, GraphNode]:
    """Add a GRU with `units` units, and return (outputs, last h). It also takes the keywords of `sw.gru`."""
    with _layer("gru", x, name, seed) as layer:
        y, h = recurrent.gru(x, *layer.recurrent_weights(units, bias, init, options), **options)
        return layer.result(y), h.named("h")


def rnn(
    x: GraphNode,
    units: int,
    *,
    bias: bool = True,
    init: Init = "uniform",
    seed: int = 0,
    name: str | None = None,
    **options: Any,
) -> tuple[GraphNode, GraphNode]:
    """Add a plain recurrent layer, and return (outputs, last h). It also takes the keywords of `sw.rnn`."""
    with _layer("rnn", x, name, seed) as layer:
        y, h = recurrent.rnn(x, *layer.recurrent_weights(units, bias, init, options), **options)
        return layer.result(y), h.named("h")


class _Layer:
    def __init__(self, op: str, x: GraphNode, name: str, seed: int) -> None:
        self.op, self.x, self.name = op, x, x.graph.names.prefix + name
        self.dtype: DType = x.dtype if is_inexact(x.dtype) else FLOAT32
        self.rng = np.random.default_rng([seed_number(op, seed), zlib.crc32(ascii(self.name).encode())])

    def width(self, axis: tuple[Size, ...]) -> int:
        """The size of the input's axis on which the variables' shapes depend."""
        if not axis or isinstance(axis[0], Dim) or axis[0] < 1:
            raise ValueError(
                f"{self.op}: {self.x!r} has no known number of channels or features, so the variables have no shape; "
                "give the placeholder fixed sizes there, or pool the unknown axes away"
            )
        return axis[0]

    def conv_sizes(self, channels: int, kernel: PerAxis, groups: int, last: bool) -> tuple[int, int, tuple[int, ...]]:
        """The input and output channels of one group, and the kernel's shape."""
        taps = arguments.per_axis(self.op, "kernel", kernel, arguments.spatial_rank(self.op, "x", self.x.shape))
        inputs = self.width(split_shape(self.x.shape, last)[1:2])
        outputs, count = arguments.integer(self.op, "channels", channels), arguments.integer(self.op, "groups", groups)
        if inputs % count or outputs % count:
            raise ValueError(f"{self.op}: groups={count} must divide the {inputs} input and {outputs} output channels")
        return inputs // count, outputs // count, taps

    def recurrent_weights(self, units: int, bias: bool, init: Init, options: dict[str, Any]) -> list[GraphNode]:
        """w, r and the biases. Only a GRU has use for a second one."""
        inputs, count = self.width(self.x.shape[-1:]), arguments.integer(self.op, "units", units)
        gates = str(options.get("gates", ROLES[self.op]))
        rows = (2,) * (options.get("direction") == "both") + (len(ROLES[self.op]) * count,)
        weights = [
            self.weight((*rows, inputs), init, inputs, count),
            self.weight((*rows, count), init, count, count, "recurrent_weight"),
        ]
        start = np.broadcast_to(np.arange(rows[-1]) // count == gates.find("f"), rows)
        names = ("bias", "recurrent_bias")[: 2 if self.op == "gru" else 1] if bias else ()
        return weights + [self.x.graph.variable(name, start, self.dtype) for name in names]

    def weight(self, shape: tuple[int, ...], init: Init, fan_in: int, fan_out: int, name: str = "weight") -> GraphNode:
        if callable(init):
            value = init(shape, self.rng)
        else:
            value = _INITS[arguments.choice(self.op, "init", init, list(_INITS))](self.rng, shape, fan_in, fan_out)
        if np.shape(value) != shape:
            raise ValueError(f"{self.op}: init gave shape {np.shape(value)}, but the weight has shape {shape}")
        return self.x.graph.variable(name, value, self.dtype)

    def vector(self, name: str, size: int, fill: float) -> GraphNode:
        return self.x.graph.variable(name, np.full(size, fill), self.dtype)

    def result(self, y: GraphNode) -> GraphNode:
        self.x.graph.names.give_in_full(y, self.name)
        return y


@contextmanager
def _layer(op: str, x: GraphNode, name: str | None, seed: int = 0) -> Iterator[_Layer]:
    if not isinstance(x, GraphNode):
        raise TypeError(
            f"layers.{op}: x must be a node of a graph, in which the layer can make its variables, but is a "
            f"{type(x).__name__}; on arrays, call the op with weights of your own"
        )
    names = x.graph.names
    if name is None:
        name = names.free_name(op, _MARKS)
    layer = _Layer(op, x, checked_name(name), seed)
    with x.graph.all_or_nothing(), names.scope(name):
        yield layer
