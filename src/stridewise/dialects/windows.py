"""Each framework's spelling of a sliding window, checked as that framework checks it.

Every function takes the name to show in errors, and gives a `Window`.
"""

from dataclasses import replace
from typing import Any

from stridewise.core import arguments
from stridewise.core.messages import quoted
from stridewise.core.window import Pairs, Window

ND4J_VALID, ND4J_SAME, ND4J_CAUSAL = 0, 1, 2


def torch_conv(op: str, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    stride = arguments.per_axis(op, "stride", lone_entry(stride), rank)
    if not isinstance(padding, str):
        return Window.parse(op, rank, kernel, stride, _symmetric(op, lone_entry(padding), rank), lone_entry(dilation))
    window = Window.parse(op, rank, kernel, stride, 0, lone_entry(dilation))
    if arguments.choice(op, "padding", padding, ("valid", "same")) == "valid":
        return window
    if max(stride) > 1:
        raise ValueError(f"{op}: padding='same' needs a stride of 1, but stride is {stride}; give the padding in cells")
    return replace(window, padding="same")


def torch_pool(op: str, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any) -> Window:
    if arguments.is_sequence(stride) and len(stride) == 0:
        stride = None
    cells = _symmetric(op, lone_entry(padding), rank)
    window = Window.parse(op, rank, lone_entry(kernel), lone_entry(stride), cells, lone_entry(dilation), ceil_mode)
    if any(pad > k // 2 for pad, k in zip(cells, window.kernel, strict=True)):
        raise ValueError(f"{op}: padding {cells} must be at most half of kernel_size {window.kernel}")
    return window


def torch_patches(op: str, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    """The window of unfold, fold and max_unpool, which do not repeat a 1-tuple."""
    return Window.parse(
        op, 2, kernel, arguments.per_axis(op, "stride", stride, 2), _symmetric(op, padding, 2), dilation
    )


def tensorflow(
    op: str,
    rank: int,
    kernel: Any,
    strides: Any,
    padding: Any,
    dilations: Any = None,
    channels_last: bool = True,
    explicit: bool = False,
) -> Window:
    """`explicit` says whether the op takes padding as pairs. Full-rank lists follow `channels_last`."""
    kernel, strides, dilations = (
        _tensorflow_list(op, name, value, rank, channels_last)
        for name, value in (("ksize", kernel), ("strides", strides), ("dilations", dilations))
    )
    if isinstance(padding, str):
        word = arguments.choice(op, "padding", padding, ("VALID", "SAME"))
        return Window.parse(op, rank, kernel, strides, word.lower(), dilations)
    if not explicit:
        raise ValueError(f"{op}: with {rank} spatial axes, padding must be 'VALID' or 'SAME', but is {quoted(padding)}")
    return Window.parse(op, rank, kernel, strides, _tensorflow_pairs(op, padding, rank, channels_last), dilations)


def tensorflow_max_pool(op: str, rank: int, ksize: Any, strides: Any, padding: Any, channels_last: bool) -> Window:
    window = tensorflow(op, rank, ksize, strides, padding, None, channels_last, explicit=rank < 3)
    if not isinstance(window.padding, str) and any(
        max(pair) >= k for pair, k in zip(window.padding, window.kernel, strict=True)
    ):
        raise ValueError(f"{op}: each amount of padding {window.padding} must be below ksize {window.kernel}")
    return window


def chainer(op: str, rank: int, ksize: Any, stride: Any, pad: Any, dilate: Any = 1, cover_all: Any = False) -> Window:
    window = Window.parse(op, rank, ksize, stride, _symmetric(op, pad, rank), dilate)
    return replace(window, rounding="cover") if arguments.flag(op, "cover_all", cover_all) else window


def systemds(op: str, rows: Any, columns: Any, strideh: Any, stridew: Any, padh: Any, padw: Any) -> Window:
    return Window.parse(op, 2, (rows, columns), (strideh, stridew), _symmetric(op, (padh, padw), 2))


def nd4j(op: str, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, mode: int) -> Window:
    if mode == ND4J_VALID:
        return Window.parse(op, rank, kernel, stride, _symmetric(op, padding, rank), dilation)
    if mode == ND4J_SAME:
        return replace(Window.parse(op, rank, kernel, stride, 0, dilation), padding="same_signed")
    if mode == ND4J_CAUSAL:
        return Window.parse(op, rank, kernel, stride, "causal", dilation)
    raise ValueError(f"{op}: the padding mode must be 0 (VALID), 1 (SAME) or 2 (CAUSAL), but is {mode}")


def lone_entry(value: Any) -> Any:
    """A sequence of one entry stands for that entry on every axis."""
    return value[0] if arguments.is_sequence(value) and len(value) == 1 else value


def _symmetric(op: str, padding: Any, rank: int) -> tuple[int, ...]:
    if isinstance(padding, str):
        raise ValueError(f"{op}: padding is given in cells here, not as a word, but is {quoted(padding)}")
    return arguments.per_axis(op, "padding", padding, rank, least=0)


def _split_full(values: Any, channels_last: bool) -> tuple[tuple[Any, Any], tuple[Any, ...]]:
    """The entries for batch and channels, and those for the spatial axes."""
    return (values[0], values[-1 if channels_last else 1]), tuple(values[1:-1] if channels_last else values[2:])


def _tensorflow_list(op: str, name: str, value: Any, rank: int, channels_last: bool) -> tuple[int, ...]:
    value = 1 if value is None else lone_entry(value)
    if arguments.is_sequence(value) and len(value) != rank:
        if len(value) != rank + 2:
            raise ValueError(
                f"{op}: {name} must be an int or have 1, {rank} or {rank + 2} entries, but is {quoted(value)}"
            )
        outer, spatial = _split_full(value, channels_last)
        if outer != (1, 1):
            raise ValueError(
                f"{op}: {name} must be 1 for the batch and the channels of data_format, but is {quoted(value)}"
            )
        value = spatial
    return arguments.per_axis(op, name, value, rank)


def _tensorflow_pairs(op: str, padding: Any, rank: int, channels_last: bool) -> Pairs:
    if not (
        arguments.is_sequence(padding)
        and len(padding) == rank + 2
        and all(arguments.is_sequence(pair) and len(pair) == 2 for pair in padding)
    ):
        raise ValueError(
            f"{op}: padding must be 'VALID', 'SAME' or {rank + 2} [before, after] pairs, but is {quoted(padding)}"
        )
    outer, spatial = _split_full(padding, channels_last)
    if any(cells != 0 for pair in outer for cells in pair):
        raise ValueError(
            f"{op}: padding must be 0 for the batch and the channels of data_format, but is {quoted(padding)}"
        )
    return spatial
