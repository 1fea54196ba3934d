"""What the rules for window ops share: ONNX's layout, and its spelling of a window."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from stridewise.core.dims import Shape
from stridewise.core.node import Value
from stridewise.core.op import Op, as_tuple
from stridewise.core.spec import Spec
from stridewise.core.window import Pairs, Window
from stridewise.onnx.exports.movement import padded
from stridewise.onnx.exports.writer import Rule, Writer, writes
from stridewise.ops.array.reshape import moveaxis


def writes_channels_first(*ops: type[Op], images: int = 1) -> Callable[[Rule], Rule]:
    """Declare a rule that need not know of `channels_last`. The first `images` inputs have a channel axis."""

    def declare(rule: Rule) -> Rule:
        @writes(*ops)
        def in_either_layout(w: Writer, op: Any, result: Spec, *inputs: Value) -> Value:
            if not op.channels_last:
                return rule(w, op, result, *inputs)
            moved = [moveaxis(x, -1, 1) for x in inputs[:images]]
            results = as_tuple(replace(op, channels_last=False)(*moved, *inputs[images:]))
            return tuple(moveaxis(y, 1, -1) if y.ndim > 1 else y for y in results)

        return rule

    return declare


def attributes(window: Window, pairs: Pairs | None = None) -> dict[str, Any]:
    """ONNX's attributes for a window with this padding, which is none by default."""
    pads = [pair[side] for side in (0, 1) for pair in pairs or ((0, 0),) * window.rank]
    return {"strides": window.stride, "dilations": window.dilation, "pads": pads}


def are_plain(pairs: Pairs) -> bool:
    """Whether padding can be an attribute."""
    return all(isinstance(cells, int) and cells >= 0 for pair in pairs for cells in pair)


def unpadded(window: Window) -> Window:
    return Window(window.kernel, window.stride, window.dilation, ((0, 0),) * window.rank)


def with_overhang(window: Window, space: Shape) -> Pairs:
    """The padding under which rounding down gives exactly the window's outputs. It may be negative."""
    if window.rounding == "floor":
        return window.pads(space)
    axes = zip(space, unpadded(window).smallest_input(window.output(space)), window.pads(space), strict=True)
    return tuple((before, reach - size - before) for size, reach, (before, _) in axes)


def padded_space(w: Writer, x: Value, pairs: Pairs, value: float) -> Value:
    return padded(w, x, ((0, 0), (0, 0), *pairs), value)
