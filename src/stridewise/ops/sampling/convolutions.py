"""Convolutions whose taps move, or whose weights change, from one output to the next."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis
from stridewise.core.dims import Shape, differ, product, shapes_differ
from stridewise.core.dtypes import DType, accumulator, float_result
from stridewise.core.node import Node, Value
from stridewise.core.spec import join_shape, split_shape
from stridewise.core.values import as_value, on_device_of
from stridewise.core.window import PaddingArgument, Window
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import positions_along
from stridewise.ops.array.reshape import moveaxis, reshape, transpose
from stridewise.ops.array.slicing import stack
from stridewise.ops.general import common_dtype
from stridewise.ops.math.matmul import MatMul
from stridewise.ops.sampling.points import Sample
from stridewise.ops.window.columns import Im2col
from stridewise.ops.window.pooling import parse_sliding_window


def deform_conv(
    x: ArrayLike,
    offsets: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mask: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> Value:
    """Compute a deformable convolution, in which each kernel position reads the input at its own offset.

    `offsets` has the shape (N, G * taps * rank, *out), for G groups of channels and a kernel of `taps` positions.
    It is in cells, as (dy, dx) in 2-D. `mask`, of shape (N, G * taps, *out), scales what each position reads.
    """
    name = "deform_conv"
    given = {"x": x, "offsets": offsets, "w": w, "bias": bias, "mask": mask}
    values, dtype = _in_one_type(name, given, optional=("bias", "mask"))
    image, moves, weights = values["x"], values["offsets"], values["w"]
    last, count = arguments.flag(name, "channels_last", channels_last), arguments.integer(name, "groups", groups)
    rank = arguments.spatial_rank(name, "x", image.shape)
    batch, channels, space = split_shape(image.shape, last)
    if weights.ndim != image.ndim or differ(weights.shape[1] * count, channels) or differ(weights.shape[0] % count, 0):
        raise ValueError(
            f"{name}: x has shape {image.shape} and w {weights.shape}, but with groups={count} "
            "w must be (C_out, C_in / groups, *kernel), and groups must divide C_out"
        )
    window = parse_sliding_window(name, rank, weights.shape[2:], stride, padding, dilation)
    out, taps, filters = window.output(space, name), product(window.kernel), weights.shape[0]
    sets = split_shape(moves.shape, last)[1] // (taps * rank) if moves.ndim == image.ndim else 1
    sets = sets if isinstance(sets, int) and sets > 0 else 1
    for key, entries in ("offsets", taps * rank), ("mask", taps):
        if key in values and shapes_differ(values[key].shape, shape := join_shape(batch, sets * entries, out, last)):
            raise ValueError(
                f"{name}: {key} has shape {values[key].shape}, but must be {shape}: "
                f"{entries} channels for each group of offsets, at each output"
            )
    if differ(channels % sets, 0):
        raise ValueError(f"{name}: offsets has {sets} groups, which must divide the {channels} channels of x")
    if "bias" in values and shapes_differ(values["bias"].shape, (filters,)):
        raise ValueError(f"{name}: bias has shape {values['bias'].shape}, but must be ({filters},)")

    def by_set(value: Value, *each: Any) -> Value:
        """(N * sets, cells, *each)"""
        value = value if last else moveaxis(value, 1, -1)
        cells = product(value.shape[1:-1])
        split = reshape(value, (batch, cells, sets, product(each)))
        return reshape(transpose(split, (0, 2, 1, 3)), (batch * sets, cells, *each))

    like = next((value for value in values.values() if isinstance(value, Node)), image)
    at = moveaxis(by_set(moves, taps, rank), -1, 1) + cast(_tap_cells(window, space, like), moves.dtype)
    planes = reshape(by_set(image, channels // sets), (batch * sets, *space, channels // sets))
    columns = Sample(1, (0,) * rank)(planes, at)
    if "mask" in values:
        columns = columns * by_set(values["mask"], taps, 1)
    # Channels go from the offsets' groups to those of the weights.
    cells, depth = product(out), taps * (channels // count)
    columns = transpose(reshape(columns, (batch, sets, cells, taps, channels // sets)), (0, 2, 3, 1, 4))
    columns = transpose(reshape(columns, (batch, cells, taps, count, channels // count)), (0, 3, 1, 2, 4))
    columns = reshape(columns, (batch, count, cells, depth))
    matrices = reshape(moveaxis(weights, 1, -1), (count, filters // count, depth))
    y = reshape(MatMul(False, True)(matrices, columns), (batch, filters, *out))
    return _finished(y, values.get("bias"), last, dtype)


def local_conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    channels_last: bool = False,
) -> Value:
    """Compute a locally connected layer: a convolution with separate weights at each output position.

    `w` has the shape (C_out, *out, C_in, *kernel), where `out` is the spatial shape of the result.
    """
    name = "local_conv"
    values, dtype = _in_one_type(name, {"x": x, "w": w, "bias": bias}, optional=("bias",))
    image, weights = values["x"], values["w"]
    last, rank = arguments.flag(name, "channels_last", channels_last), arguments.spatial_rank(name, "x", image.shape)
    batch, channels, space = split_shape(image.shape, last)
    if weights.ndim != 2 * rank + 2:
        raise ValueError(f"{name}: w has shape {weights.shape}, but must be (C_out, *out, C_in, *kernel)")
    window = parse_sliding_window(name, rank, weights.shape[-rank:], stride, padding, dilation)
    filters, out = weights.shape[0], weights.shape[1 : rank + 1]
    if shapes_differ(weights.shape, expected := (filters, *window.output(space, name), channels, *window.kernel)):
        raise ValueError(
            f"{name}: w has shape {weights.shape}, but for x of shape {image.shape} it must be {expected}, "
            "which is (C_out, *out, C_in, *kernel)"
        )
    if "bias" in values and all(shapes_differ(values["bias"].shape, shape) for shape in [(filters,), (filters, *out)]):
        raise ValueError(
            f"{name}: bias has shape {values['bias'].shape}, but must be ({filters},) or {(filters, *out)}"
        )
    cells, depth = product(out), weights.shape[rank + 1] * product(window.kernel)
    columns = Im2col(window)(moveaxis(image, -1, 1) if last else image)
    rows = transpose(reshape(columns, (batch, depth, cells)), (2, 0, 1))
    products = MatMul(False, True)(rows, transpose(reshape(weights, (filters, cells, depth)), (1, 0, 2)))
    return _finished(reshape(transpose(products, (1, 2, 0)), (batch, filters, *out)), values.get("bias"), last, dtype)


def _in_one_type(op: str, given: dict[str, Any], optional: tuple[str, ...]) -> tuple[dict[str, Value], DType]:
    """The arguments in the type in which to compute, and the result's type."""
    present = {key: value for key, value in given.items() if value is not None or key not in optional}
    values = {key: as_value(op, key, value) for key, value in present.items()}
    dtype = float_result(common_dtype(*values.values()))
    return {key: cast(value, accumulator(dtype)) for key, value in values.items()}, dtype


def _tap_cells(window: Window, space: Shape, like: Value) -> Value:
    """(rank, outputs, taps): the cell that each tap of each output reads before it is moved."""
    out = window.output(space)
    axes = zip(out, window.stride, window.pads(space), strict=True)
    firsts = [positions_along(n, a, len(out), like) * step - before for a, (n, step, (before, _)) in enumerate(axes)]
    zeros = sum(firsts) * 0
    taps = np.indices(window.kernel).reshape(window.rank, 1, -1) * np.reshape(window.dilation, (-1, 1, 1))
    return reshape(stack([first + zeros for first in firsts]), (window.rank, product(out), 1)) + on_device_of(
        taps, like
    )


def _finished(y: Value, bias: Value | None, channels_last: bool, dtype: DType) -> Value:
    if bias is not None:
        y = y + reshape(bias, (*bias.shape, *[1] * (y.ndim - 1 - bias.ndim)))
    y = cast(moveaxis(y, 1, -1) if channels_last else y, dtype)
    return y if not isinstance(y, Node) and y.flags.c_contiguous else y.copy()
