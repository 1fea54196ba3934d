"""Moving cells between the channels and the space, and pooling to a pyramid of bins."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis
from stridewise.core.dims import Shape, differ, product
from stridewise.core.messages import quoted
from stridewise.core.node import Value
from stridewise.core.spec import join_shape, split_shape
from stridewise.core.values import as_value
from stridewise.ops.array.reshape import moveaxis, reshape, transpose
from stridewise.ops.array.slicing import concatenate
from stridewise.ops.window.avg_pool import adaptive_avg_pool
from stridewise.ops.window.max_pool import adaptive_max_pool


def depth_to_space(x: ArrayLike, block: PerAxis, *, mode: str = "DCR", channels_last: bool = False) -> Value:
    """Move channels into spatial blocks, making each spatial axis `block` times as long.

    The mode "DCR" reads the channels as (*block, C), as TensorFlow does. "CRD" reads them as (C, *block), as
    PyTorch's `pixel_shuffle` does.
    """
    name = "depth_to_space"
    image, sides, last = _parse(name, x, block, mode, channels_last)
    batch, channels, space = split_shape(image.shape, last)
    if differ(channels % product(sides), 0):
        raise ValueError(
            f"{name}: a block of {sides} has {product(sides)} cells, which must divide {channels} channels"
        )
    depth, size = channels // product(sides), tuple(n * side for n, side in zip(space, sides, strict=True))
    deep, wide = _axis_orders(len(sides), mode, last)
    return _moved(image, (batch, depth, *space, *sides), deep, wide, join_shape(batch, depth, size, last))


def space_to_depth(x: ArrayLike, block: PerAxis, *, mode: str = "DCR", channels_last: bool = False) -> Value:
    """The inverse of `depth_to_space`."""
    name = "space_to_depth"
    image, sides, last = _parse(name, x, block, mode, channels_last)
    batch, channels, space = split_shape(image.shape, last)
    if any(differ(n % side, 0) for n, side in zip(space, sides, strict=True)):
        raise ValueError(f"{name}: block {sides} must divide the spatial shape {space}")
    size = tuple(n // side for n, side in zip(space, sides, strict=True))
    deep, wide = _axis_orders(len(sides), mode, last)
    shape = join_shape(batch, channels * product(sides), size, last)
    return _moved(image, (batch, channels, *size, *sides), wide, deep, shape)


def spatial_pyramid_pool(
    x: ArrayLike, levels: Sequence[PerAxis], *, mode: str = "max", channels_last: bool = False
) -> Value:
    """Pool `x` adaptively to each size in `levels`, and join the results into the shape (N, C * bins).

    `mode` is "max" or "avg". Each level is flattened with its channels first.
    """
    name = "spatial_pyramid_pool"
    image, last = as_value(name, "x", x), arguments.flag(name, "channels_last", channels_last)
    rank = arguments.spatial_rank(name, "x", image.shape)
    if not arguments.is_sequence(levels) or not len(levels):
        raise TypeError(f"{name}: levels must list the bins at each level, such as (1, 2, 4), but is {quoted(levels)}")
    pool = adaptive_max_pool if arguments.choice(name, "mode", mode, ("max", "avg")) == "max" else adaptive_avg_pool
    pooled = [pool(image, arguments.per_axis(name, "levels", bins, rank), channels_last=last) for bins in levels]
    planar = [moveaxis(y, -1, 1) if last else y for y in pooled]
    return concatenate([reshape(y, (y.shape[0], product(y.shape[1:]))) for y in planar], 1)


def _parse(op: str, x: Any, block: Any, mode: Any, channels_last: Any) -> tuple[Value, tuple[int, ...], bool]:
    image = as_value(op, "x", x)
    sides = arguments.per_axis(op, "block", block, arguments.spatial_rank(op, "x", image.shape))
    arguments.choice(op, "mode", mode, ("DCR", "CRD"))
    return image, sides, arguments.flag(op, "channels_last", channels_last)


def _axis_orders(rank: int, mode: str, channels_last: bool) -> tuple[list[int], list[int]]:
    """How the axes (N, C, *space, *block) lie with the blocks among the channels, and with them in the space."""
    space, block = list(range(2, 2 + rank)), list(range(2 + rank, 2 + 2 * rank))
    depth = [*block, 1] if mode == "DCR" else [1, *block]
    woven = [axis for pair in zip(space, block, strict=True) for axis in pair]
    return ([0, *space, *depth], [0, *woven, 1]) if channels_last else ([0, *depth, *space], [0, 1, *woven])


def _moved(x: Value, sizes: Shape, source: list[int], target: list[int], shape: Shape) -> Value:
    split = reshape(x, tuple(sizes[axis] for axis in source))
    return reshape(transpose(split, [source.index(axis) for axis in target]).copy(), shape)
