"""Order filters, from a slice of the padded array for each tap."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from stridewise.core.dtypes import FLOAT32
from stridewise.core.node import Value
from stridewise.core.spec import Spec
from stridewise.onnx.exports.writer import Inexpressible, Writer, writes
from stridewise.ops.array.casts import cast
from stridewise.ops.array.selection import top_k
from stridewise.ops.array.slicing import slice_spans, stack
from stridewise.ops.filters.borders import extended
from stridewise.ops.filters.order import BinaryFilter, ExtremeFilter, Neighbourhood, NonflatFilter, RankFilter

# Each is a node of the file.
_MAX_SLICES = 4096


def _taps(op: Neighbourhood, x: Value, times: int = 1) -> Iterator[tuple[tuple[int, ...], Value]]:
    """Each tap of the footprint, and the cell that it reads for every result."""
    if not 0 < op.cells * times <= _MAX_SLICES:
        raise Inexpressible(
            f"it reads {op.cells * times} cells for each result, and from 1 to {_MAX_SLICES} can be saved"
        )
    pads = tuple((max(before, 0), max(after, 0)) for before, after in zip(op.before, op.after, strict=True))
    padded = extended(x, range(x.ndim), pads, op.borders, op.constant)
    for tap in np.argwhere(op.footprint_array()).tolist():
        spans = [(at + max(-before, 0), size, 1) for at, before, size in zip(tap, op.before, x.shape, strict=True)]
        yield tuple(tap), slice_spans(padded, spans)


def _extreme(minimum: bool, values: Iterable[Value]) -> Value:
    return functools.reduce(np.minimum if minimum else np.maximum, values)


@writes(ExtremeFilter)
def _extreme_filter(w: Writer, op: ExtremeFilter, result: Spec, x: Value) -> Value:
    return _extreme(op.minimum, (cells for _, cells in _taps(op, x)))


@writes(NonflatFilter)
def _nonflat_filter(w: Writer, op: NonflatFilter, result: Spec, x: Value, heights: Value) -> Value:
    if x.dtype.kind in "iu":
        raise Inexpressible("ONNX has no counterpart of adding heights to integers")
    signed = -heights if op.minimum else heights
    return cast(_extreme(op.minimum, (cells + signed[tap] for tap, cells in _taps(op, x))), result.dtype)


@writes(RankFilter)
def _rank_filter(w: Writer, op: RankFilter, result: Spec, x: Value) -> Value:
    return top_k(stack([cells for _, cells in _taps(op, x)], -1), op.rank + 1, largest=False)[0][..., -1]


@writes(BinaryFilter)
def _binary_filter(w: Writer, op: BinaryFilter, result: Spec, x: Value, *mask: Value) -> Value:
    if not op.iterations:
        raise Inexpressible("it repeats until nothing changes")
    image = cast(x, FLOAT32)
    for _ in range(op.iterations):
        filtered = _extreme(op.minimum, (cells for _, cells in _taps(op, image, op.iterations)))
        image = np.where(mask[0], filtered, image) if mask else filtered
    return image > 0
