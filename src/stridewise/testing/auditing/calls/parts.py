"""The parts from which every dialect's calls are drawn."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from stridewise.core.dims import known
from stridewise.core.spec import join_shape
from stridewise.core.window import Pairs, Window
from stridewise.testing.auditing.draws import FOR_SUMS, ORDER_ONE, Array, Draw

# By the number of spatial axes.
LARGEST_SIZE = {1: 5000, 2: 300, 3: 70, 4: 41}
LARGEST_KERNEL = {1: 33, 2: 11, 3: 5, 4: 3}

# How many taps cost about as much as one element does.
TAPS_PER_ELEMENT = 25


@dataclass(frozen=True)
class Call:
    """A call's arguments, and how much of its outcome the framework settles."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    gradients: bool = True
    indices: bool = True
    # Where rounding decides which element wins, the reference must round as the call's own type does.
    selects: bool = False
    # The size of terms that may cancel, which bounds how small an error can be asked for.
    least_scale: float = 0.0
    supplies_outputs: bool = False
    # The arguments on whose strides the framework itself fails.
    contiguous: tuple[str, ...] = ()


Recipe: TypeAlias = Callable[[Draw], Call]


def at_ranks(pattern: str, recipe: Callable[[Draw, int], Call], ranks: Sequence[int] = (1, 2, 3)) -> dict[str, Recipe]:
    def fixed(rank: int) -> Recipe:
        return lambda draw: recipe(draw, rank)

    return {pattern.format(rank): fixed(rank) for rank in ranks}


def sliding(draw: Draw, rank: int, dilated: bool = True, strided: bool = True) -> Window:
    """A window without padding."""
    ones = (1,) * rank
    kernel = draw.per_axis("kernel", [min(4, LARGEST_KERNEL[rank])] * rank, LARGEST_KERNEL[rank])
    stride = draw.per_axis("stride", [3] * rank, 6) if strided and draw.chance("strided", 0.7) else ones
    dilation = draw.per_axis("dilation", [3] * rank, 5) if dilated and draw.chance("dilated", 0.4) else ones
    return Window(kernel, stride, dilation, ((0, 0),) * rank)


def cells(draw: Draw, limits: Sequence[int], name: str = "padding") -> tuple[int, ...]:
    """Padding or the like, from 0 to each axis's limit."""
    return draw.per_axis(name, limits, least=0) if draw.chance(f"any {name}", 0.7) else (0,) * len(limits)


def both_sides(amounts: Sequence[int]) -> Pairs:
    return tuple((amount, amount) for amount in amounts)


def spelled(draw: Draw, values: Sequence[int]) -> Any:
    """A per-axis argument as a tuple or, if one serves, as an int."""
    return values[0] if len(set(values)) == 1 and not draw.chance("tuples", 0.3) else tuple(values)


def input_size(draw: Draw, window: Window, least: Sequence[int] | None = None) -> tuple[int, ...]:
    """A spatial shape that holds at least one window."""
    if least is None and isinstance(window.padding, str):
        least = [1] * window.rank
    elif least is None:
        spare = [0 if window.rounding == "floor" else step - 1 for step in window.stride]
        least = [
            max(n - cut, 1) for n, cut in zip(known(window.smallest_input((1,) * window.rank)), spare, strict=True)
        ]
    extra = draw.per_axis("size", [7 if window.rank < 3 else 4] * window.rank, LARGEST_SIZE[window.rank], least=0)
    return tuple(n + more for n, more in zip(least, extra, strict=True))


def require_real_cells(draw: Draw, window: Window, size: Sequence[int]) -> None:
    """Refuse a window that misses the input altogether."""
    for axis in window.resolve(tuple(size)):
        read = np.arange(axis.out)[:, None] * axis.stride - axis.before + np.arange(axis.kernel) * axis.dilation
        draw.require(((read >= 0) & (read < axis.size)).any(axis=1).all())


def batch(draw: Draw) -> int:
    return draw.count("batch", 2, 19)


def channels(draw: Draw, name: str = "channels") -> int:
    return draw.count(name, 4, 300)


def image(draw: Draw, size: Sequence[int], kinds: Sequence[str], last: bool = False, depth: int | None = None) -> Array:
    return draw.input(known(join_shape(batch(draw), depth or channels(draw), tuple(size), last)), kinds)


def pooled_image(draw: Draw, window: Window, size: Sequence[int], kinds: Sequence[str], last: bool = False) -> Array:
    afford_windows(draw, window, size, channels(draw))
    return image(draw, size, kinds, last)


def afford_windows(draw: Draw, window: Window, size: Sequence[int], depth: int, taps: float | None = None) -> None:
    """Keep the work within the budget, for `depth` channels of output that each read `taps` cells."""
    reads = max(1, math.prod(window.kernel) / TAPS_PER_ELEMENT) if taps is None else taps
    draw.afford(batch(draw), depth, *known(window.output(tuple(size))), reads)


def one_group(draw: Draw) -> tuple[int, int, int]:
    return 1, channels(draw), channels(draw, "filters")


def grouping(draw: Draw) -> tuple[int, int, int]:
    """The groups, and each group's input and output channels."""
    style = draw.pick("grouping", ("none", "groups", "depthwise"), (5, 3, 2))
    if style == "depthwise":
        return channels(draw), 1, draw.count("multiplier", 2, 4)
    return 1 if style == "none" else draw.count("groups", 3, 9, least=2), channels(draw), channels(draw, "filters")


def convolution(
    draw: Draw,
    window: Window,
    size: Sequence[int],
    split: tuple[int, int, int],
    last: bool = False,
    transposed: bool = False,
) -> tuple[Array, Array]:
    """x and w, in the core's order. `size` is the input's, or if `transposed` the output's."""
    groups, inputs, outputs = split
    taps = inputs * math.prod(window.kernel)
    afford_windows(draw, window, size, groups * outputs, max(1, taps / TAPS_PER_ELEMENT))
    draw.afford(batch(draw), groups * outputs, *size)
    x = image(draw, known(window.output(tuple(size))) if transposed else size, FOR_SUMS, last, groups * inputs)
    leading = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    return x, draw.operand("weights", (*leading, *window.kernel))


def bias(draw: Draw, split: tuple[int, int, int]) -> tuple[Array, ...]:
    return (draw.operand("bias", (split[0] * split[2],)),) if draw.chance("bias") else ()


def normalisation(draw: Draw, rank: int, last: bool = False) -> tuple[Array, float, float, float]:
    """An input for response normalisation, with its constant, alpha and beta."""
    depth = draw.count("channels", 9, 300)
    x = image(draw, draw.per_axis("size", [3] * rank, 41), ORDER_ONE, last, depth)
    constant = draw.pick("constant", (1.0, 2.0, 0.5))
    return x, constant, draw.pick("alpha", (1.0, 1e-4, 0.25, 2.0)), draw.pick("beta", (0.5, 0.75, 1.0, 1.5))


def is_finite(x: Array) -> bool:
    return bool(np.isfinite(x).all())
