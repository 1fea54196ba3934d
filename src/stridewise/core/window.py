"""The one place where output sizes and padding are computed, for every op at any rank."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from stridewise.core import arguments
from stridewise.core.arguments import MAX_ARGUMENT, MAX_RANK
from stridewise.core.dims import Shape, Size, ceil_div, known, maximum, minimum, within
from stridewise.core.facts import Reach, Valid
from stridewise.core.messages import quoted

Pairs: TypeAlias = tuple[tuple[Size, Size], ...]
PaddingArgument: TypeAlias = int | str | Sequence[int | Sequence[int]]

# Padding that depends on the input's size. "same_signed" is "same" without the clamp at zero.
SizedPadding: TypeAlias = Literal["same", "same_lower", "same_signed"]

# "ceil" drops windows that would start past the input; "cover" keeps them.
Rounding: TypeAlias = Literal["floor", "ceil", "cover"]

PADDING_WORDS = ("valid", "same", "same_lower", "full", "causal")

# What an average divides by: a window's cells inside the input, those inside the input and its
# padding, all of its taps, or a fixed number.
Divisor: TypeAlias = Literal["real", "padded", "kernel"] | float

# A fitted window adds up to a stride and a span to the padding that was given.
_MAX_PADDING = 4 * MAX_ARGUMENT

_HAS_AXES = Valid(f"have from 1 to {MAX_RANK} axes", lambda entries, _: 0 < len(entries) <= MAX_RANK)
_POSITIVE = Valid("hold sizes from 1 up", lambda sizes, _: within(sizes, 1))
_STEPS = Valid(
    f"have one entry for each axis of the kernel, and no entry below 1 or above {MAX_ARGUMENT}",
    lambda entries, window: len(entries) == window.rank and within(entries, 1, MAX_ARGUMENT),
)
_SPAN = Valid(f"give a span of at most {MAX_ARGUMENT} cells", lambda _, window: max(window.span) - 1 <= MAX_ARGUMENT)
_PAIRS = Valid(
    f"have one pair for each axis of the kernel, of at most {_MAX_PADDING} cells",
    lambda pairs, window: (
        isinstance(pairs, str) or (len(pairs) == window.rank and within(sum(pairs, ()), -_MAX_PADDING, _MAX_PADDING))
    ),
)


class Axis(NamedTuple):
    """One spatial axis in plain integers: tap t of output o reads o*stride - before + t*dilation.

    A kernel of 0 stands for adaptive bins.
    """

    size: int
    out: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int


@dataclass(frozen=True)
class Window:
    """A sliding window. Its padding may be negative, which skips cells of the input."""

    kernel: Annotated[tuple[int, ...], _HAS_AXES, _STEPS]
    stride: Annotated[tuple[int, ...], _STEPS]
    dilation: Annotated[tuple[int, ...], _STEPS, _SPAN]
    padding: Annotated[Pairs | SizedPadding, _PAIRS]
    rounding: Rounding = "floor"

    @classmethod
    def parse(
        cls,
        op: str,
        rank: int,
        kernel: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: Any = False,
    ) -> Window:
        """Check the public API's spelling of a window. A stride of None means the kernel."""
        kernel = arguments.per_axis(op, "kernel", kernel, rank)
        stride = kernel if stride is None else arguments.per_axis(op, "stride", stride, rank)
        dilation = arguments.per_axis(op, "dilation", dilation, rank)
        rounding: Rounding = "ceil" if arguments.flag(op, "ceil_mode", ceil_mode) else "floor"
        reach = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
        if max(reach, default=0) > MAX_ARGUMENT:
            raise ValueError(f"{op}: kernel {kernel} at dilation {dilation} spans more than {MAX_ARGUMENT} cells")
        if not isinstance(padding, str):
            return cls(kernel, stride, dilation, _parse_pairs(op, padding, rank), rounding)
        word = arguments.choice(op, "padding", padding, PADDING_WORDS)
        if rounding == "ceil" and word != "valid":
            raise ValueError(f"{op}: padding={word!r} fixes the output size, so it cannot go with ceil_mode=True")
        if word in ("same", "same_lower"):
            return cls(kernel, stride, dilation, "same" if word == "same" else "same_lower")
        pairs = tuple((0 if word == "valid" else cells, cells if word == "full" else 0) for cells in reach)
        return cls(kernel, stride, dilation, pairs, rounding)

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def span(self) -> tuple[int, ...]:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def pads(self, size: Shape) -> Pairs:
        """The cells before and after each axis of an input of `size`, without any ceil-mode overhang."""
        if not isinstance(self.padding, str):
            return self.padding
        return tuple(map(self._split, self._overhang(size, self._counts(size))))

    def reach(self, size: Shape) -> list[Reach]:
        axes = zip(self.pads(size), self.span, self.stride, strict=True)
        return [Reach(before, span - 1 - before, stride) for (before, _), span, stride in axes]

    def output(self, size: Shape, op: str = "window") -> Shape:
        """The number of windows along each axis of an input of `size`."""
        _check_rank(op, size, self.rank)
        counts = self._counts(size)
        for axis, count in enumerate(counts):
            if isinstance(count, int) and count < 1:
                raise ValueError(
                    f"{op}: no window fits on spatial axis {axis}: the input has {size[axis]} cells and padding "
                    f"{self.pads(size)[axis]}, but kernel {self.kernel[axis]} at dilation {self.dilation[axis]} spans "
                    f"{self.span[axis]}; add padding, use a smaller kernel, or check channels_last"
                )
        return counts

    def fitted(self, size: Shape, out: Shape) -> Window:
        """This window with its end padded or cut, so that an input of `size` holds exactly `out` windows."""
        if self._counts(size) == out:
            return self
        totals = self._overhang(size, out)
        pairs = map(self._split, totals) if isinstance(self.padding, str) else self.padding
        padding = tuple((before, total - before) for (before, _), total in zip(pairs, totals, strict=True))
        return Window(self.kernel, self.stride, self.dilation, padding)

    def _overhang(self, size: Shape, out: Shape) -> Shape:
        """By how many cells `out` windows are longer than the input."""
        axes = zip(size, out, self.span, self.stride, strict=True)
        return tuple((count - 1) * stride + span - n for n, count, span, stride in axes)

    def _split(self, total: Size) -> tuple[Size, Size]:
        surplus = maximum(total, 0)
        before = (surplus + 1) // 2 if self.padding == "same_lower" else surplus // 2
        if self.padding == "same_signed":
            before, surplus = before - (surplus - total) // 2, total
        return before, surplus - before

    @functools.lru_cache(1024)  # noqa: B019 (Windows are small values, and arithmetic on unknown sizes is slow.)
    def _counts(self, size: Shape) -> Shape:
        if isinstance(self.padding, str):
            return tuple(ceil_div(n, stride) for n, stride in zip(size, self.stride, strict=True))
        return tuple(map(self._count, size, self.span, self.stride, self.padding))

    def _count(self, n: Size, span: int, stride: int, pair: tuple[Size, Size]) -> Size:
        slack = n + (pair[0] + pair[1] - span)
        if self.rounding == "floor":
            return slack // stride + 1
        if self.rounding == "ceil":
            slack = minimum(slack, n + pair[0] - stride)
        return ceil_div(slack, stride) + 1

    def smallest_input(self, out: Shape) -> Shape:
        """The input size that `out` windows fill exactly: the default size of a transposed op."""
        if isinstance(self.padding, str):
            return tuple(n * stride for n, stride in zip(out, self.stride, strict=True))
        axes = zip(out, self.stride, self.span, self.padding, strict=True)
        return tuple((n - 1) * stride + span - before - after for n, stride, span, (before, after) in axes)

    def resolve(self, size: Shape) -> tuple[Axis, ...]:
        axes = zip(size, self.output(size), self.kernel, self.stride, self.dilation, self.pads(size), strict=True)
        return tuple(Axis(*known((n, out, k, s, d, *pair))) for n, out, k, s, d, pair in axes)


@dataclass(frozen=True)
class Bins:
    """Adaptive windows: of m bins over n cells, bin o covers floor(o*n/m) up to ceil((o+1)*n/m)."""

    count: Annotated[Shape, _HAS_AXES, _POSITIVE]

    @property
    def rank(self) -> int:
        return len(self.count)

    def output(self, size: Shape, op: str = "bins") -> Shape:
        _check_rank(op, size, self.rank)
        if 0 in size:
            raise ValueError(f"{op}: the input's spatial shape {size} is empty, so there is nothing to pool")
        return self.count

    def resolve(self, size: Shape) -> tuple[Axis, ...]:
        # Equal bins are an ordinary window, for which there are faster kernels.
        return tuple(
            Axis(n, m, 0, 1, 1, 0, 0) if n % m else Axis(n, m, n // m, n // m, 1, 0, 0)
            for n, m in zip(known(size), known(self.count), strict=True)
        )


def _check_rank(op: str, size: Shape, rank: int) -> None:
    if len(size) != rank:
        raise ValueError(f"{op}: the spatial size {size} must have one entry for each of the window's {rank} axes")


def _parse_pairs(op: str, padding: Any, rank: int) -> Pairs:
    if rank == 1 and arguments.is_sequence(padding) and len(padding) == 2:
        raise ValueError(
            f"{op}: padding has 2 entries, {quoted(padding)}, but there is 1 spatial axis; "
            "a (before, after) pair for it is written ((before, after),)"
        )
    pairs = []
    for entry in arguments.entries(op, "padding", padding, rank):
        pair = tuple(entry) if arguments.is_sequence(entry) else (entry, entry)
        if len(pair) != 2:
            raise ValueError(
                f"{op}: each entry of padding is an int or a (before, after) pair, but got {quoted(entry)}"
            )
        before, after = (arguments.integer(op, "padding", cells, least=0) for cells in pair)
        pairs.append((before, after))
    return tuple(pairs)
