"""Dense and grouped convolution, in its three passes, as the implicit matrix products of kernels/product.cu."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

from stridewise.backends.cuda import tiling
from stridewise.backends.cuda.launch import count_blocks, index_type, part_adder, raw_kernel, struct
from stridewise.backends.cuda.sources import Unit, compiled_rank, declare
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dtypes import DType, accumulator
from stridewise.core.window import Axis
from stridewise.ops.window.problems import ConvProblem


class Digit(NamedTuple):
    """The values `start`, `start + step` and so on, `extent` of them."""

    extent: int
    start: int = 0
    step: int = 1


class Strides(NamedTuple):
    """Of a contiguous array in elements, with its channels split into groups. Filters count as images."""

    group: int
    image: int
    channel: int
    space: tuple[int, ...]


class Side(NamedTuple):
    """How a range indexes one array: by the stride of its outer digit, and by a digit along each axis."""

    outer_stride: int
    strides: Sequence[int]
    digits: Sequence[Digit] = ()


class Range(NamedTuple):
    """The rows, the columns or the depth of a product. `digits` give its positions in space."""

    outer: int
    outer_is_fastest: bool
    digits: Sequence[Digit]
    sides: tuple[Side, Side]

    @property
    def size(self) -> int:
        return self.outer * math.prod(digit.extent for digit in self.digits)

    def words(self) -> list[int]:
        moves = [[stride * d.step for stride, d in zip(side.strides, side.digits, strict=False)] for side in self.sides]
        origins = [sum(s * d.start for s, d in zip(side.strides, side.digits, strict=False)) for side in self.sides]
        words = [self.size, self.outer, self.outer_is_fastest, *(side.outer_stride for side in self.sides), *origins]
        words += [digit.start for digit in self.digits]
        for axis, digit in enumerate(self.digits):
            words += digit.extent, digit.step, *(move[axis] if move else 0 for move in moves)
        return words

    def reach(self) -> int:
        """A bound on its offsets and positions."""
        return self.size + sum(
            self.outer * side.outer_stride
            + sum(s * (abs(d.start) + d.extent * abs(d.step)) for s, d in zip(side.strides, side.digits, strict=False))
            for side in self.sides
        )


class Product(NamedTuple):
    """The struct of that name, without the split into parts."""

    rows: Range
    columns: Range
    depth: Range
    group_strides: tuple[int, int, int]
    windowed_sizes: Sequence[int]
    result_sizes: Sequence[int] = ()
    result_steps: Sequence[int] = ()


class Layout(NamedTuple):
    """Which way the elements of each array lie next to one another."""

    dense_along_depth: bool
    windowed_along_depth: bool
    result_along_rows: bool


def conv(xp: ModuleType, problem: ConvProblem, processors: int) -> Kernel:
    axes, x, y = _geometry(problem)
    last, wide = problem.channels_last, accumulator(problem.dtype)
    filters, taps = problem.y_channels, math.prod(axis.kernel for axis in axes)
    w = _strides(problem.x_channels * taps * filters, 1, taps * filters, filters, [axis.kernel for axis in axes])
    rows = Range(filters, False, [Digit(1)] * len(axes), (Side(w.image, w.space), Side(y.channel, y.space)))
    columns, depth = _windows(problem, axes, x, y, windowed_side=0), _taps(problem, axes, x, w, windowed_side=1)
    product = Product(rows, columns, depth, (w.group, x.group, y.group), [axis.size for axis in axes])
    multiply = _multiplier(xp, problem, [product], Layout(False, last, last), problem.y_shape, processors)

    def run(x: Array, w: Array, bias: Array | None = None) -> Array:
        packed = xp.ascontiguousarray(w.reshape(problem.groups, filters, -1).swapaxes(1, 2), wide)
        return multiply(packed, x, bias).astype(problem.dtype, copy=False)

    return FunctionKernel(run, "implicit")


def conv_input_grad(xp: ModuleType, problem: ConvProblem, processors: int) -> Kernel:
    """The cells at each phase of the stride are a convolution of their own, with the taps that reach them."""
    axes, x, y = _geometry(problem)
    last, wide = problem.channels_last, accumulator(problem.dtype)
    channels, filters, taps = problem.x_channels, problem.y_channels, math.prod(axis.kernel for axis in axes)
    w = _strides(filters * taps * channels, taps * channels, 1, channels, [axis.kernel for axis in axes])
    sizes, outs, steps = zip(*((axis.size, axis.out, axis.stride) for axis in axes), strict=True)
    products = []
    for phases in itertools.product(*map(_phases, axes)):
        first_taps, shifts, later_taps, backs, places, cells = zip(*phases, strict=True)
        rows = Range(channels, last, shifts, (Side(w.channel, w.space, first_taps), Side(x.channel, x.space, shifts)))
        columns = Range(problem.batch, False, places, (Side(y.image, y.space, places), Side(x.image, x.space, cells)))
        depth = Range(filters, last, backs, (Side(w.image, w.space, later_taps), Side(y.channel, y.space, backs)))
        products.append(Product(rows, columns, depth, (w.group, y.group, x.group), outs, sizes, steps))
    has_gaps = any(axis.kernel < axis.stride or math.gcd(axis.stride, axis.dilation) > 1 for axis in axes)
    multiply = _multiplier(xp, problem, products, Layout(False, last, last), problem.x_shape, processors, has_gaps)

    def run(dy: Array, w: Array, bias: Array | None = None) -> Array:
        packed = xp.ascontiguousarray(w.reshape(-1, channels, taps).swapaxes(1, 2), wide)
        dx = multiply(packed, dy, None if has_gaps else bias)
        if has_gaps and bias is not None:
            dx += bias.astype(wide, copy=False).reshape(-1, *(1,) * (0 if last else len(problem.axes)))
        return dx.astype(problem.dtype, copy=False)

    return FunctionKernel(run, "implicit")


def conv_weight_grad(xp: ModuleType, problem: ConvProblem, processors: int) -> Kernel:
    axes, x, y = _geometry(problem)
    first, wide = not problem.channels_last, accumulator(problem.dtype)
    filters, taps = problem.y_channels, math.prod(axis.kernel for axis in axes)
    per_filter = problem.x_channels * taps
    w = _strides(filters * per_filter, per_filter, taps, 1, [axis.kernel for axis in axes])
    rows = Range(filters, False, [Digit(1)] * len(axes), (Side(y.channel, y.space), Side(w.image, w.space)))
    columns, depth = _taps(problem, axes, x, w, windowed_side=0), _windows(problem, axes, x, y, windowed_side=1)
    product = Product(rows, columns, depth, (y.group, x.group, w.group), [axis.size for axis in axes])
    multiply = _multiplier(xp, problem, [product], Layout(first, first, False), problem.w_shape, processors)

    def run(x: Array, dy: Array) -> Array:
        return multiply(xp.ascontiguousarray(dy, wide), x, None).astype(problem.dtype, copy=False)

    return FunctionKernel(run, "implicit")


def _geometry(problem: ConvProblem) -> tuple[tuple[Axis, ...], Strides, Strides]:
    """The axes at the compiled rank, and the strides of x and y."""
    axes = (Axis(1, 1, 1, 1, 1, 0, 0),) * (compiled_rank(len(problem.axes)) - len(problem.axes)) + problem.axes

    def of_images(channels: int, sizes: Sequence[int]) -> Strides:
        all_channels, cells = problem.groups * channels, math.prod(sizes)
        channel, cell = (1, all_channels) if problem.channels_last else (cells, 1)
        return _strides(channels * channel, all_channels * cells, channel, cell, sizes)

    x = of_images(problem.x_channels, [axis.size for axis in axes])
    return axes, x, of_images(problem.y_channels, [axis.out for axis in axes])


def _strides(group: int, image: int, channel: int, cell: int, sizes: Sequence[int]) -> Strides:
    return Strides(group, image, channel, tuple(cell * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))))


def _windows(problem: ConvProblem, axes: Sequence[Axis], x: Strides, y: Strides, windowed_side: int) -> Range:
    starts = [Digit(axis.out, -axis.before, axis.stride) for axis in axes]
    of_x, of_y = Side(x.image, x.space, starts), Side(y.image, y.space, [Digit(axis.out) for axis in axes])
    return Range(problem.batch, False, starts, (of_y, of_x) if windowed_side else (of_x, of_y))


def _taps(problem: ConvProblem, axes: Sequence[Axis], x: Strides, w: Strides, windowed_side: int) -> Range:
    reaches = [Digit(axis.kernel, 0, axis.dilation) for axis in axes]
    of_x, of_w = Side(x.channel, x.space, reaches), Side(w.channel, w.space, [Digit(axis.kernel) for axis in axes])
    return Range(problem.x_channels, problem.channels_last, reaches, (of_w, of_x) if windowed_side else (of_x, of_w))


class _Phases(NamedTuple):
    """Phases with equally many taps. Tap `first + later` joins window `place + back` to `cell + shift`."""

    first_taps: Digit
    shifts: Digit
    later_taps: Digit
    backs: Digit
    places: Digit
    cells: Digit


def _phases(axis: Axis) -> Iterator[_Phases]:
    shared = math.gcd(axis.stride, axis.dilation)
    period = axis.stride // shared  # Taps this far apart reach cells of the same phase.
    fewest, longer = divmod(axis.kernel, period)
    for first, end, taps in ((0, longer, fewest + 1), (longer, period, fewest)):
        low, high = (tap * axis.dilation - axis.before for tap in (first, end - 1))
        start = -(high // axis.stride)
        count = (axis.size - 1 - low) // axis.stride + 1 - start
        if first < end and taps and count > 0:
            yield _Phases(
                Digit(end - first, first),
                Digit(end - first, low, axis.dilation),
                Digit(taps, 0, period),
                Digit(taps, 0, -(axis.dilation // shared)),
                Digit(count, start),
                Digit(count, start * axis.stride, axis.stride),
            )


def _multiplier(
    xp: ModuleType,
    problem: ConvProblem,
    products: Sequence[Product],
    layout: Layout,
    shape: tuple[int, ...],
    processors: int,
    has_gaps: bool = False,
) -> Callable[[Array, Array, Array | None], Array]:
    """(dense, windowed, bias) -> a result, of which each product computes some elements. Those in gaps are zero."""
    wide, size, rank = accumulator(problem.dtype), math.prod(shape), compiled_rank(len(problem.axes))
    reaches = [sum(each.reach() for each in product[:3]) for product in products]
    index = index_type(max([size, math.prod(problem.x_shape), math.prod(problem.y_shape), *reaches]))
    entry_bytes = _entry_bytes(rank, index)
    shapes = [tiling.Shape(problem.groups, each.rows.size, each.columns.size, each.depth.size) for each in products]
    largest = max(shapes, key=math.prod, default=tiling.Shape(0, 0, 0, 1))
    tile, parts = tiling.choose(largest, size, wide.itemsize, entry_bytes, processors)
    panel_depth = tiling.panel_depth(tile, wide.itemsize, entry_bytes)
    kernel = raw_kernel(xp, product_unit(rank, wide, index, tile, layout), "product")
    launches = []
    for product, (groups, rows, columns, depth) in zip(products, shapes, strict=True):
        words = [*product.rows.words(), *product.columns.words(), *product.depth.words(), *product.group_strides]
        words += parts, panel_depth * count_blocks(depth, parts * panel_depth), size, *product.windowed_sizes
        words += *(product.result_sizes or [1] * rank), *(product.result_steps or [0] * rank)
        blocks = groups * count_blocks(rows, tile.rows) * count_blocks(columns, tile.columns) * parts
        launches.append(((blocks,), struct(words, index)))
    add, block = part_adder(xp, parts, shape, wide), (tile.threads,)
    allocate, partial_shape = xp.zeros if has_gaps else xp.empty, (parts * shape[0], *shape[1:])

    def multiply(dense: Array, windowed: Array, bias: Array | None) -> Array:
        windowed, partial = xp.ascontiguousarray(windowed, wide), allocate(partial_shape, wide)
        bias = None if bias is None else xp.ascontiguousarray(bias, wide)  # CuPy passes None as a null pointer.
        for grid, product in launches:
            kernel(grid, block, (product, dense, windowed, bias, partial))
        return add(partial)

    return multiply


def _entry_bytes(rank: int, index: DType) -> int:
    return 16 * count_blocks((2 + rank) * index.itemsize, 16)


def product_unit(rank: int, dtype: DType, index: DType, tile: tiling.Tile, layout: Layout) -> Unit:
    constants = declare(
        kRows=tile.rows,
        kColumns=tile.columns,
        kOwnRows=tile.own_rows,
        kOwnColumns=tile.own_columns,
        kDepth=tiling.panel_depth(tile, dtype.itemsize, _entry_bytes(rank, index)),
        kLanesDown=min(8 if layout.result_along_rows else 4, tile.rows // tile.own_rows),
        kResidentBlocks=tile.resident_blocks if dtype.itemsize == index.itemsize == 4 and rank <= 3 else 1,
        kDenseAlongDepth=layout.dense_along_depth,
        kWindowedAlongDepth=layout.windowed_along_depth,
    )
    return Unit(("product.cu",), rank, dtype, index, constants)
