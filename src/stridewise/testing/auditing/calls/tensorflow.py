"""Calls of `dialects.tensorflow`. NaN and -inf in a maximum are open, and so never drawn."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stridewise.core.spec import join_shape
from stridewise.core.window import Window
from stridewise.dialects import convert_weights
from stridewise.dialects.tensorflow._windows import DATA_FORMATS
from stridewise.testing.auditing.calls import parts
from stridewise.testing.auditing.calls.parts import Call, Recipe
from stridewise.testing.auditing.draws import DISTINCT, FOR_FINITE_MAXIMA, FOR_SUMS, TIED, Array, Draw


def _conv(draw: Draw, rank: int) -> Call:
    window, padding = _padded(draw, parts.sliding(draw, rank), [3] * rank if rank == 2 else None)
    split = parts.grouping(draw) if rank < 3 else parts.one_group(draw)
    x, w = parts.convolution(draw, window, parts.input_size(draw, window), split, _last(draw))
    if rank < 3 and draw.chance("two batch axes", 0.1):
        x = x.reshape(draw.pick("batch axes", [(1, len(x)), (len(x), 1)]) + x.shape[1:])
    spell = _full if rank == 3 else _listed
    options = _data_format(draw, rank) | ({"dilations": spell(draw, window.dilation)} if _dilated(window) else {})
    return Call((x, _filters(w), spell(draw, window.stride), padding), options, gradients=parts.is_finite(x))


def _conv_transpose(draw: Draw, rank: int) -> Call:
    window, padding = _padded(draw, parts.sliding(draw, rank), [3] * rank if rank == 2 else None)
    size, split = parts.input_size(draw, window), parts.one_group(draw)
    x, w = parts.convolution(draw, window, size, split, _last(draw), transposed=True)
    shape = join_shape(len(x), split[2], size, _last(draw))
    options = {"padding": padding} | _data_format(draw, rank)
    options |= {"dilations": _listed(draw, window.dilation)} if _dilated(window) else {}
    return Call((x, _filters(w), shape, _listed(draw, window.stride)), options, gradients=parts.is_finite(x))


def _depthwise(draw: Draw, separable: bool = False) -> Call:
    window = parts.sliding(draw, 2)
    # Unequal strides are open, and so is a stride together with dilation.
    window = replace(window, stride=(1 if _dilated(window) else window.stride[0],) * 2)
    window, padding = _padded(draw, window, [3, 3])
    size, multiplier = parts.input_size(draw, window), draw.count("multiplier", 3)
    x, w = parts.convolution(draw, window, size, (parts.channels(draw), 1, multiplier), _last(draw))
    filters = [convert_weights(w, "stridewise", "tensorflow", depthwise=True, multiplier=multiplier)]
    if separable:
        parts.afford_windows(draw, window, size, parts.channels(draw, "filters"))
        filters.append(draw.operand("pointwise", (1, 1, len(w), parts.channels(draw, "filters"))))
    options = _data_format(draw, 2) | ({"dilations": window.dilation} if _dilated(window) else {})
    return Call((x, *filters, _full(draw, window.stride), padding), options, gradients=parts.is_finite(x))


def _pool(draw: Draw, maximum: bool) -> Call:
    rank = draw.pick("rank", (1, 2, 3), (1, 2, 1))
    window = parts.sliding(draw, rank, dilated=False)
    window, padding = _padded(draw, window, [k - 1 for k in window.kernel] if maximum and rank < 3 else None)
    size = parts.input_size(draw, window)
    x = parts.pooled_image(draw, window, size, FOR_FINITE_MAXIMA if maximum else FOR_SUMS, _last(draw))
    args = (x, _listed(draw, window.kernel), _listed(draw, window.stride), padding)
    return Call(args, _data_format(draw, rank), gradients=not (maximum and rank == 3 and draw.kind in TIED))


def _morphology(draw: Draw) -> Call:
    window, padding = _padded(draw, parts.sliding(draw, 2), None)
    size = parts.input_size(draw, window)
    parts.require_real_cells(draw, window, size)
    x = parts.pooled_image(draw, window, size, (*DISTINCT, *TIED), last=True)
    filters = draw.operand("filters", (*window.kernel, x.shape[3]))
    return Call((x, filters, (1, *window.stride, 1), padding, "NHWC", (1, *window.dilation, 1)), selects=True)


def _local_response_normalization(draw: Draw) -> Call:
    x, bias, alpha, beta = parts.normalisation(draw, 2, last=True)
    options = {"depth_radius": draw.count("radius", 5, least=0), "bias": bias, "alpha": alpha, "beta": beta}
    return Call((x,), options, gradients=parts.is_finite(x), least_scale=1)


def _padded(draw: Draw, window: Window, limits: Sequence[int] | None) -> tuple[Window, Any]:
    """The window with padding, and that padding's argument. Pairs up to `limits` are drawn only if there are limits."""
    word = draw.pick("padding word", ("VALID", "SAME", "pairs"), (2, 4, 3 if limits else 0))
    if word != "pairs" or not limits:
        return (replace(window, padding="same"), word) if word == "SAME" else (window, "VALID")
    before, after = (draw.per_axis(side, limits, least=0) for side in ("before", "after"))
    pairs = tuple(zip(before, after, strict=True))
    return replace(window, padding=pairs), _full(draw, pairs, (0, 0))


def _last(draw: Draw) -> bool:
    return not draw.chance("channels first", 0.3)


def _data_format(draw: Draw, rank: int) -> dict[str, Any]:
    stated = not _last(draw) or draw.chance("format stated", 0.3)
    return {"data_format": DATA_FORMATS[rank][not _last(draw)]} if stated else {}


def _full(draw: Draw, values: Sequence[Any], outer: Any = 1) -> tuple[Any, ...]:
    return (outer, *values, outer) if _last(draw) else (outer, outer, *values)


def _listed(draw: Draw, values: Sequence[int]) -> Any:
    form = draw.pick("list form", ("int", "spatial", "full", "one"), (3, 3, 3, 1))
    if form in ("int", "one") and len(set(values)) == 1:
        return values[0] if form == "int" else values[:1]
    return _full(draw, values) if form == "full" else tuple(values)


def _dilated(window: Window) -> bool:
    return max(window.dilation) > 1


def _filters(w: Array) -> Array:
    return convert_weights(w, "stridewise", "tensorflow")


RECIPES: dict[str, Recipe] = {
    **parts.at_ranks("conv{}d", _conv),
    **parts.at_ranks("conv{}d_transpose", _conv_transpose, (2, 3)),
    "depthwise_conv2d": _depthwise,
    "separable_conv2d": lambda draw: _depthwise(draw, separable=True),
    "max_pool": lambda draw: _pool(draw, maximum=True),
    "avg_pool": lambda draw: _pool(draw, maximum=False),
    "dilation2d": _morphology,
    "erosion2d": _morphology,
    "local_response_normalization": _local_response_normalization,
}
