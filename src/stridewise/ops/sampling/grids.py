"""Sampling at a grid of points, and the grids of affine maps."""

from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import SizeArgument
from stridewise.core.dims import differ, maximum, product
from stridewise.core.dtypes import accumulator, float_result
from stridewise.core.node import Value
from stridewise.core.values import as_value, on_device_of
from stridewise.ops.array.casts import cast
from stridewise.ops.array.creation import converted, positions_along
from stridewise.ops.array.reshape import reshape, transpose
from stridewise.ops.array.slicing import stack
from stridewise.ops.general import common_dtype
from stridewise.ops.math.matmul import matmul
from stridewise.ops.sampling.filters import Filter
from stridewise.ops.sampling.points import Sample
from stridewise.ops.sampling.stencils import Beyond

MODES: dict[str, Filter] = {"nearest": "nearest_even", "linear": "linear", "cubic": "cubic"}
PADDING_MODES: dict[str, Beyond] = {
    "zeros": "constant",
    "edge": "edge",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "wrap": "wrap",
}


def grid_sample(
    x: ArrayLike,
    grid: ArrayLike,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
    channels_last: bool = False,
) -> Value:
    """Interpolate `x` at the points of `grid`, which has the shape (N, *out, rank).

    A point lists the last axis first, as (x, y) in 2-D. The coordinates -1 and 1 are the edges of the image, or
    with `align_corners` the centres of its end cells. `padding_mode` says what lies outside.
    """
    name = "grid_sample"
    image, points = as_value(name, "x", x), as_value(name, "grid", grid)
    rank = arguments.spatial_rank(name, "x", image.shape)
    if points.ndim < 2 or differ(points.shape[0], image.shape[0]) or differ(points.shape[-1], rank):
        raise ValueError(
            f"{name}: grid has shape {points.shape}, but for x of shape {image.shape} it must be "
            f"({image.shape[0]}, *out, {rank})"
        )
    op = Sample(
        1 if arguments.flag(name, "channels_last", channels_last) else 2,
        (0,) * rank,
        MODES[arguments.choice(name, "mode", mode, list(MODES))],
        PADDING_MODES[arguments.choice(name, "padding_mode", padding_mode, list(PADDING_MODES))],
        "centres" if arguments.flag(name, "align_corners", align_corners) else "edges",
    )
    return op(cast(image, float_result(common_dtype(image, points))), points)


def padding_mode_named(op: str, name: str, align_corners: bool) -> str:
    """`grid_sample`'s padding mode from the name that PyTorch and ONNX give it."""
    modes = {"zeros": "zeros", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
    return modes[arguments.choice(op, "padding_mode", name, list(modes))]


def affine_grid(theta: ArrayLike, size: SizeArgument, *, align_corners: bool = False) -> Value:
    """Make a grid for `grid_sample` that applies an affine transform to each image.

    `theta` holds the matrices, in the shape (N, rank, rank + 1). `size` is the spatial shape of the output.
    """
    name = "affine_grid"
    matrices = as_value(name, "theta", theta)
    if matrices.ndim != 3 or not isinstance(rank := matrices.shape[1], int) or differ(matrices.shape[2], rank + 1):
        raise ValueError(f"{name}: theta has shape {matrices.shape}, but must be (N, rank, rank + 1)")
    out, is_aligned = arguments.sizes(name, "size", size, rank), arguments.flag(name, "align_corners", align_corners)
    dtype = accumulator(result := float_result(matrices.dtype))
    axes = [
        cast(2 * positions_along(n, axis, rank, matrices) - (n - 1), dtype)
        / on_device_of(converted(name, maximum(n - is_aligned, 1), dtype, matrices), matrices)
        for axis, n in enumerate(out)
    ]
    zeros = sum(axes) * 0
    own = reshape(stack([*(axis + zeros for axis in axes[::-1]), zeros + 1], -1), (product(out), rank + 1))
    grid = matmul(own, transpose(cast(matrices, dtype), (0, 2, 1)))
    return cast(reshape(grid, (matrices.shape[0], *out, rank)), result)
