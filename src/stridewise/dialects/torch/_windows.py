"""Convolution and pooling."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from stridewise.core import arguments
from stridewise.core.arguments import PerAxis, SizeArgument
from stridewise.core.dims import Shape, differ, product
from stridewise.core.messages import quoted
from stridewise.core.node import Node, Value
from stridewise.core.op import Op
from stridewise.core.values import as_value
from stridewise.core.window import Bins, Divisor
from stridewise.dialects import windows
from stridewise.dialects._shared import at_ranks, check_near, of_rank, optional, transposed_size
from stridewise.ops.array.casts import narrowed, widened
from stridewise.ops.math.statistics import flat_power
from stridewise.ops.nn.response_norm import LocalResponseNorm
from stridewise.ops.window.avg_pool import AvgPool
from stridewise.ops.window.columns import Col2im, Im2col
from stridewise.ops.window.conv import Conv, ConvTranspose, check_output_padding
from stridewise.ops.window.lp_pool import LpPool
from stridewise.ops.window.max_pool import MaxPool
from stridewise.ops.window.unpool import Unpool


def _conv(
    name: str,
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """Correlate `input` with `weight` of shape (C_out, C_in / groups, *kernel)."""
    x, w = _image(name, rank, input), of_rank(name, "weight", weight, rank + 2)
    op = _parse_conv(name, w.shape[2:], stride, padding, dilation, groups)
    return _run(op, rank, x, w, *optional(name, "bias", bias))


def _conv_transpose(
    name: str,
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Value:
    """The input gradient of a convolution, with `weight` of shape (C_in, C_out / groups, *kernel)."""
    x, w = _image(name, rank, input), of_rank(name, "weight", weight, rank + 2)
    op = _parse_transpose(name, x.shape[-rank:], w.shape[2:], stride, padding, dilation, groups, output_padding)
    return _run(op, rank, x, w, *optional(name, "bias", bias))


def _max_pool(
    name: str,
    rank: int,
    input: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    """The maximum of each window, and with `return_indices` its flat position within the channel."""
    op = _parse_max_pool(name, rank, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    return _run(op, rank, _image(name, rank, input))


def _avg_pool(
    name: str,
    rank: int,
    input: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    """The mean of each window. The divisor counts padding by default, and never the ceil-mode overhang."""
    op = _parse_avg_pool(name, rank, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)
    return _run(op, rank, _image(name, rank, input))


def avg_pool1d(
    input: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """As `avg_pool2d`, on one axis and without `divisor_override`."""
    return _avg_pool("avg_pool1d", 1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def _lp_pool(
    name: str,
    rank: int,
    input: ArrayLike,
    norm_type: float,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    ceil_mode: bool = False,
) -> Value:
    """(mean(x^q) * window size)^(1/q), with q = `norm_type`. It takes no absolute value, so it is not quite a norm."""
    x, q = _image(name, rank, input), arguments.real(name, "norm_type", norm_type)
    if q == 0 or math.isnan(q):
        raise ValueError(f"{name}: norm_type must be a number other than 0, but is {norm_type}")
    kernel = arguments.per_axis(name, "kernel_size", kernel_size, rank)  # Only the other pools repeat a 1-tuple.
    window = _pool_window(name, rank, kernel, stride, 0, 1, ceil_mode)
    if q == math.inf or (q > 0 and q % 2 == 0 and not ceil_mode):
        return _run(LpPool(window, p=q), rank, x)
    if q == -math.inf:
        return narrowed(-_run(MaxPool(window), rank, -np.abs(widened(x))), x)
    with np.errstate(all="ignore"):
        total = _run(AvgPool(window), rank, widened(x) ** q) * math.prod(window.kernel)
        if q > 1:  # The root is infinitely steep at 0, where an Lp pool passes no gradient.
            return narrowed(flat_power(total, 1 / q), x)
        return narrowed(total ** (1 / q), x)


conv1d, conv2d, conv3d = at_ranks(_conv, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = at_ranks(_conv_transpose, (1, 2, 3))
max_pool1d, max_pool2d, max_pool3d = at_ranks(_max_pool, (1, 2, 3))
avg_pool2d, avg_pool3d = at_ranks(_avg_pool, (2, 3))
lp_pool1d, lp_pool2d, lp_pool3d = at_ranks(_lp_pool, (1, 2, 3))


def adaptive_avg_pool2d(input: ArrayLike, output_size: int | Sequence[int | None]) -> Value:
    """The mean of each of `output_size` bins. None keeps an axis's size."""
    return _pool_bins("adaptive_avg_pool2d", input, output_size, AvgPool)


def adaptive_max_pool2d(
    input: ArrayLike, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Value:
    """The maximum of each of `output_size` bins. None keeps an axis's size."""
    name = "adaptive_max_pool2d"
    return _pool_bins(name, input, output_size, lambda bins: MaxPool(bins, indices=_index_type(name, return_indices)))


def max_unpool2d(
    input: ArrayLike,
    indices: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: Sequence[int] | None = None,
) -> Value:
    """Assign each value at its flat position in a plane of zeros."""
    name = "max_unpool2d"
    x = _image(name, 2, input)
    positions = of_rank(name, "indices", indices, x.ndim)
    window = windows.torch_patches(name, kernel_size, kernel_size if stride is None else stride, padding, 1)
    if output_size is None:
        size = transposed_size(name, window, x.shape[-2:])
    elif arguments.is_sequence(output_size) and len(output_size) in (2, 4):
        size = arguments.sizes(name, "output_size", output_size[-2:], 2)
        check_near(name, "output_size", size, window, x.shape[-2:])
    else:
        raise ValueError(f"{name}: output_size must have 2 or 4 entries, but is {quoted(output_size)}")
    # The core checks the upper end, but skips -1.
    if not isinstance(positions, Node) and positions.size and positions.min() < 0:
        raise ValueError(f"{name}: indices must not be negative, but one is {positions.min()}")
    return _run(Unpool(size, repeats="last_shared"), 2, x, positions if x.ndim == 4 else positions[None])


def unfold(
    input: ArrayLike, kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
) -> Value:
    """Every window as a column: (N, C * kh * kw, windows)."""
    window = windows.torch_patches("unfold", kernel_size, stride, padding, dilation)
    columns = _run(Im2col(window), 2, _image("unfold", 2, input))
    return columns.reshape(*columns.shape[:-5], product(columns.shape[-5:-2]), product(columns.shape[-2:]))


def fold(
    input: ArrayLike,
    output_size: SizeArgument,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Value:
    """The adjoint of `unfold`: add each column back into its window of an image of `output_size`."""
    x, window = _image("fold", 1, input), windows.torch_patches("fold", kernel_size, stride, padding, dilation)
    size = arguments.sizes("fold", "output_size", output_size, 2)
    *batch, rows, columns = x.shape
    taps, out = product(window.kernel), window.output(size, "fold")
    if differ(rows % taps, 0) or differ(columns, product(out)):
        raise ValueError(
            f"fold: input has shape {x.shape}, but kernel_size {window.kernel} and output_size {size} call for "
            f"a multiple of {taps} rows, and {product(out)} columns"
        )
    return _run(Col2im(window, size), 4, x.reshape(*batch, rows // taps, *window.kernel, *out))


def local_response_norm(input: ArrayLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Value:
    """x / (k + alpha / size * S)^beta, where S sums the squares of `size` channels, any odd one out before."""
    name = "local_response_norm"
    x, width = as_value(name, "input", input), arguments.integer(name, "size", size)
    arguments.spatial_rank(name, "input", x.shape)
    scale, power, bias = (arguments.real(name, *pair) for pair in (("alpha", alpha), ("beta", beta), ("k", k)))
    return LocalResponseNorm(width // 2, (width - 1) // 2, scale / width, power, bias)(x)


def _image(name: str, rank: int, input: Any) -> Value:
    x = as_value(name, "input", input)
    if x.ndim not in (rank + 1, rank + 2):
        raise ValueError(f"{name}: input has shape {x.shape}, but must have {rank + 2} axes, or {rank + 1} unbatched")
    return x


def _run(op: Op, rank: int, x: Value, *others: Value) -> Value:
    """Call `op`, lending x a batch axis if it has none."""
    if x.ndim == rank + 2:
        return op(x, *others)
    return _index_each(op(x[None], *others), 0)


def _index_each(results: Any, index: Any) -> Value:
    return tuple(result[index] for result in results) if isinstance(results, tuple) else results[index]


def _index_type(name: str, return_indices: Any) -> Literal["int64"] | None:
    return "int64" if arguments.flag(name, "return_indices", return_indices) else None


def _pool_bins(name: str, input: Any, output_size: Any, pool: Callable[[Bins], Op]) -> Value:
    x = _image(name, 2, input)
    if output_size is None:
        raise ValueError(f"{name}: output_size is None, but only its entries may be; pass (None, None)")
    wanted = zip(arguments.entries(name, "output_size", output_size, 2), x.shape[-2:], strict=True)
    size = [n if count is None else count for count, n in wanted]
    # PyTorch gives an empty result for no bins, which the core refuses.
    results = _run(pool(Bins(arguments.sizes(name, "output_size", [1 if n == 0 else n for n in size], 2))), 2, x)
    return _index_each(results, (..., *(slice(0 if n == 0 else None) for n in size))) if 0 in size else results


_pool_window = arguments.parsed_once(windows.torch_pool)


@arguments.parsed_once
def _parse_conv(name: str, kernel: Shape, stride: Any, padding: Any, dilation: Any, groups: Any) -> Conv:
    window = windows.torch_conv(name, len(kernel), kernel, stride, padding, dilation)
    return Conv(window, arguments.integer(name, "groups", groups))


@arguments.parsed_once
def _parse_transpose(
    name: str, space: Shape, kernel: Shape, stride: Any, padding: Any, dilation: Any, groups: Any, output_padding: Any
) -> ConvTranspose:
    if isinstance(padding, str):
        raise ValueError(f"{name}: padding must be given in cells, but is {quoted(padding)}")
    forward = _parse_conv(name, kernel, stride, padding, dilation, groups)
    window = forward.window
    extra = arguments.per_axis(name, "output_padding", windows.lone_entry(output_padding), window.rank, least=0)
    check_output_padding(name, window, extra)
    size = transposed_size(name, window, space, extra)
    return ConvTranspose(window.fitted(size, space), size, forward.groups)


@arguments.parsed_once
def _parse_max_pool(
    name: str, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: Any, indices: Any
) -> MaxPool:
    return MaxPool(
        windows.torch_pool(name, rank, kernel, stride, padding, dilation, ceil), indices=_index_type(name, indices)
    )


@arguments.parsed_once
def _parse_avg_pool(
    name: str, rank: int, kernel: Any, stride: Any, padding: Any, ceil: Any, counted: Any, override: Any
) -> AvgPool:
    divisor: Divisor = "padded" if arguments.flag(name, "count_include_pad", counted) else "real"
    if override is not None:
        divisor = float(arguments.integer(name, "divisor_override", override, least=-arguments.MAX_ARGUMENT))
        if divisor == 0:
            raise ValueError(f"{name}: divisor_override must not be 0")
    return AvgPool(windows.torch_pool(name, rank, kernel, stride, padding, 1, ceil), divisor=divisor)
