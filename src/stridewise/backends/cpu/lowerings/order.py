"""Kernels for the order filters of `ndimage`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stridewise.backends.cpu.buffers import allocator, contiguous, element, empty
from stridewise.backends.cpu.lowerings import lowers
from stridewise.backends.cpu.native import native, threads
from stridewise.core.backend import Array, FunctionKernel, Kernel
from stridewise.core.dims import known
from stridewise.core.dtypes import FLOAT32, FLOAT64, INT64, DType, accumulator, is_half
from stridewise.core.settings import current_settings
from stridewise.core.spec import Spec
from stridewise.ops.filters.order import (
    BinaryFilter,
    ExtremeFilter,
    FilterWinners,
    Neighbourhood,
    NonflatFilter,
    RankFilter,
)

# Following a binary filter's front takes as long to set up as so many passes over the array,
_FRONT_SETUP_PASSES = 12
# and each tap of a cell on the front then costs as much as so many cells of a pass.
_FRONT_TAP_CELLS = 8

_OPEN, _REACHED = 1, 2  # As `native.spread` marks cells. The others are 0.


class FilterKernel(Kernel):
    """`fill(x, y, *others)` reads and writes the arrays where they lie, in any layout and byte order."""

    def __init__(self, fill: Callable[..., None], result: Spec, algorithm: str, table_bytes: int = 0) -> None:
        self.fill, self.algorithm, self.table_bytes = fill, algorithm, table_bytes
        self.allocate = allocator(known(result.shape), result.dtype)

    def __call__(self, x: Array, *others: Array) -> Array:
        y = self.allocate()
        self.fill(operand(x), operand(y), *others)
        return y

    def into(self, out: Array, *inputs: Array) -> Array:
        if any(np.may_share_memory(out, array) for array in inputs):
            return super().into(out, *inputs)
        self.fill(operand(inputs[0]), operand(out), *inputs[1:])
        return out


def operand(array: Array) -> tuple[Array, bool]:
    """An array as the native filters take it: with an axis, in a type that buffers know, and whether it is swapped."""
    is_swapped = not array.dtype.isnative
    array = array if array.ndim else array.reshape(1)
    return array.view(np.uint16) if array.dtype.kind == "V" else array, is_swapped


def native_problem(dtype: DType, axes: Sequence[tuple[Any, ...]], footprint: bytes, constant: float) -> Any:
    """Each axis is (size, out, kernel, stride, dilation, before, border)."""
    with np.errstate(over="ignore"):
        bits = np.array(constant).astype(dtype).view(f"u{dtype.itemsize}").item()
    bordered = [(*numbers, native.Border[border]) for *numbers, border in axes or [(1, 1, 1, 1, 1, 0, "constant")]]
    return native.OrderProblem(element(dtype), bordered, footprint, bits)


def flat_steps(shape: Sequence[int]) -> list[int]:
    """How far a flat position moves for a step along each axis."""
    return list(itertools.accumulate(reversed(shape), int.__mul__, initial=1))[-2::-1]


def _problem(op: Neighbourhood, x: Spec, is_extreme: bool = False) -> Any:
    axes = []
    for size, before, after, border in zip(known(x.shape), op.before, op.after, op.borders, strict=True):
        if is_extreme and not op.footprint and min(before, after) >= 0:
            before, after = min(before, 2 * size), min(after, 2 * size)  # Any further cell repeats one of these.
        axes.append((size, size, before + 1 + after, 1, 1, before, border))
    return native_problem(x.dtype, axes, op.footprint_array().tobytes() if op.footprint else b"", op.constant)


def _nothing(x: Spec) -> Kernel:
    return FunctionKernel(lambda *_: np.empty(known(x.shape), x.dtype))


@lowers(ExtremeFilter)
def extreme_filter(op: ExtremeFilter, x: Spec) -> Kernel:
    if 0 in x.shape:
        return _nothing(x)
    run, count = functools.partial(_problem(op, x, is_extreme=True).extreme, op.minimum), threads()
    return FilterKernel(lambda source, y: run(source, y, count), x, "chords", len(op.footprint))


@lowers(RankFilter)
def rank_filter(op: RankFilter, x: Spec) -> Kernel:
    if 0 in x.shape:
        return _nothing(x)
    plan, count = native.RankFilter(_problem(op, x), op.rank, current_settings().algorithm), threads()
    return FilterKernel(lambda source, y: plan.run(source, y, count), x, plan.algorithm, plan.table_bytes)


@lowers(NonflatFilter)
def nonflat_filter(op: NonflatFilter, x: Spec, heights: Spec) -> Kernel:
    if 0 in x.shape:
        return _nothing(x)
    if is_half(x.dtype):
        wide = nonflat_filter(op, Spec(x.shape, FLOAT32), heights)
        return FunctionKernel(lambda a, b: contiguous(wide(contiguous(a, FLOAT32), b), x.dtype), wide.algorithm)
    problem, count = _problem(op, x), threads()

    def fill(source: Any, y: Any, values: Array) -> None:
        problem.nonflat(op.minimum, contiguous(values, FLOAT64), -1, source, y, count)

    return FilterKernel(fill, x, "nonflat", len(op.footprint))


@lowers(FilterWinners)
def filter_winners(op: FilterWinners, x: Spec, y: Spec, *heights: Spec) -> Kernel:
    shape, dtype, count = known(x.shape), accumulator(x.dtype), threads()
    if 0 in shape:
        return FunctionKernel(lambda *_: (empty(shape, INT64), empty(shape, INT64)) if heights else empty(shape, INT64))
    problem, steps = _problem(op, Spec(shape, dtype)), flat_steps(shape or (1,))

    def find(image: Array, results: Array, values: Array = None) -> Any:
        cells = empty(shape, INT64)
        taps = empty(shape, INT64) if heights else cells
        source, results = operand(contiguous(image, dtype) if dtype != x.dtype else image), contiguous(results, dtype)
        values = contiguous(values, FLOAT64) if heights else None
        if heights and dtype != x.dtype:  # Rounded results equal none of the sums.
            results = empty(shape, dtype)
            problem.nonflat(op.minimum, values, -1, source, operand(results), count)
        problem.winners(op.minimum, values, -1, source, operand(results)[0], taps, cells, steps, False, count)
        return (cells, taps) if heights else cells

    return FunctionKernel(find, "winners", len(op.footprint))


@lowers(BinaryFilter)
def binary_filter(op: BinaryFilter, x: Spec, *masks: Spec) -> Kernel:
    if op.cells:
        one_pass = extreme_filter(ExtremeFilter(*op.window(), op.minimum), x)
    else:
        one_pass = FunctionKernel(lambda _: np.full(known(x.shape), op.minimum))
    if op.iterations == 1 and not masks:
        return one_pass

    def step(image: Array, *mask: Array) -> Array:
        result = one_pass(image)
        if mask:
            result ^= image
            result &= mask[0]
            result ^= image
        return result

    has_centre = min(op.before, default=0) >= 0 and op.footprint_array()[op.before]
    repeat = _grow if has_centre and x.ndim else _repeat
    return FunctionKernel(functools.partial(repeat, op, step), one_pass.algorithm, one_pass.table_bytes)


def _repeat(op: BinaryFilter, step: Callable[..., Array], image: Array, *mask: Array) -> Array:
    earlier = image
    for done in itertools.count(1):
        previous, image = image, step(image, *mask)
        if done == op.iterations or np.array_equal(image, previous):
            break
        if not op.iterations and np.array_equal(image, earlier):
            raise ValueError(f"{op.name}: the image never stops changing, since the structure lacks its centre")
        if done.bit_count() == 1:  # Brent's way to find a cycle of any length.
            earlier = image
    return image


def _grow(op: BinaryFilter, step: Callable[..., Array], image: Array, *mask: Array) -> Array:
    """With its centre in the window a cell changes at most once, so after a time only the front needs a look."""
    rounds = op.iterations or image.size + 1
    while True:
        previous, image, rounds = image, step(image, *mask), rounds - 1
        if rounds == 0:
            return image
        if rounds > _FRONT_SETUP_PASSES:
            changed = abs(np.count_nonzero(image) - np.count_nonzero(previous))
            if changed == 0:
                return image
            if changed * op.cells * _FRONT_TAP_CELLS < image.size:
                return _follow_front(op, rounds, image, image != previous, *mask)


def _follow_front(op: BinaryFilter, rounds: int, image: Array, front: Array, *mask: Array) -> Array:
    is_open = image == op.minimum
    if mask:
        is_open &= mask[0]
    margins = list(zip(op.after, op.before, strict=True))
    states = np.ascontiguousarray(np.pad(is_open * np.uint8(_OPEN) | front * np.uint8(_REACHED), margins))
    offsets = (op.before - np.argwhere(op.footprint_array())) @ flat_steps(states.shape)
    native.spread(states, offsets[offsets != 0].tolist(), rounds)
    inside = tuple(slice(start, start + size) for start, size in zip(op.after, image.shape, strict=True))
    image ^= is_open & (states[inside] == _REACHED)
    return image
