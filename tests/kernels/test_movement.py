"""Native copies and resampling, against NumPy and dense matrices."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.backends.cpu import cpu_backend
from stridewise.backends.cpu.lowerings.movement import copy_of_view
from stridewise.core.values import spec_of
from stridewise.ops.array.pad import Pad
from stridewise.ops.array.reshape import BroadcastTo, Transpose
from stridewise.ops.array.slicing import Concatenate, Slice, SliceGrad
from stridewise.ops.window.resample import Resample, ResampleGrad

from harness import assert_close


def natively(op, *arrays):
    kernel = op.kernel_for(cpu_backend(), [spec_of(array) for array in arrays])
    assert kernel.algorithm in ("copy", "blend")
    return kernel(*arrays)


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_concatenation(axis, dtype):
    rng = np.random.default_rng(0)
    shapes = [np.where(np.arange(3) == axis, size, (5, 40, 30)) for size in (3, 0, 301, 1, 0)]
    parts = [rng.integers(-999, 999, shape).astype(dtype) for shape in shapes]
    np.testing.assert_array_equal(natively(Concatenate(axis), *parts), np.concatenate(parts, axis), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int64])
def test_copies_of_views(dtype):
    x = np.random.default_rng(0).integers(-999, 999, (6, 70, 1, 50)).astype(dtype)
    for op, expected in (
        (Transpose((0, 3, 2, 1)), x.transpose(0, 3, 2, 1)),
        (Slice((1, 69, 0, 4), (3, 35, 1, 40), (2, -2, 1, 1)), x[1::2, ::-2, :, 4:44]),
        (BroadcastTo((2, 6, 70, 3, 50)), np.broadcast_to(x, (2, 6, 70, 3, 50))),
    ):
        np.testing.assert_array_equal(copy_of_view(op, spec_of(x))(x), expected, strict=True)

    widths = ((0, 1), (2, 0), (1, 1), (0, 0))
    np.testing.assert_array_equal(natively(Pad(widths), x), np.pad(x, widths), strict=True)
    spread = np.zeros((12, 70, 1, 53), dtype)
    spread[11::-2, :, :, 3:] = x
    np.testing.assert_array_equal(natively(SliceGrad((11, 0, 0, 3), spread.shape, (-2, 1, 1, 1)), x), spread)


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "edge", "wrap"])
@pytest.mark.parametrize("widths", [((0, 0), (3, 2), (1, 4), (0, 0)), ((0, 0), (0, 0), (70, 0), (2, 9))], ids=str)
def test_padding_from_the_array_itself_keeps_every_bit(widths, mode):
    x = np.random.default_rng(0).choice(np.float32([-0.0, 0, 1.5, -2, 7, np.inf, np.nan]), (2, 40, 30, 5))
    np.testing.assert_array_equal(natively(Pad(widths, mode), x).view(np.int32), np.pad(x, widths, mode).view(np.int32))


def test_padding_with_minus_zero_keeps_its_sign():
    assert np.signbit(Pad(((1, 0),), value=-0.0)(np.ones(2))).tolist() == [True, False, False]


def linear_matrix(cells, outputs):
    at = (np.arange(outputs) + 0.5) * cells / outputs - 0.5
    return np.stack([np.interp(at, np.arange(cells), unit) for unit in np.eye(cells)], axis=1)


def nearest_matrix(cells, outputs):
    return np.eye(cells)[np.arange(outputs) * cells // outputs]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((2, 3, 90, 70), {2: 180, 3: 140}),
        ((2, 30, 21, 19), {1: 60, 2: 42}),
        ((1, 50, 41, 3), {1: 77, 2: 13}),
        ((2, 200, 300), {1: 7, 2: 301}),
        ((2, 5, 6, 7), {1: 9, 2: 4, 3: 21}),
        ((9, 3, 33), {0: 20, 2: 2}),
        ((37, 11, 50), {2: 120}),
        ((3,), {0: 8}),
    ],
    ids=str,
)
def test_resampling_and_its_adjoint(shape, sizes, mode, dtype):
    rng, axes = np.random.default_rng(0), tuple(sizes)
    attributes = (mode,) if mode == "linear" else (mode, "asymmetric", "floor")
    x = rng.standard_normal(shape).astype(dtype)
    y = natively(Resample(axes, tuple(sizes.values()), *attributes), x)
    dy = rng.standard_normal(y.shape).astype(dtype)
    adjoint = ResampleGrad(axes, tuple(shape[axis] for axis in axes), *attributes)
    dx = natively(adjoint, dy)
    with sw.config(threads=1):
        np.testing.assert_array_equal(natively(adjoint, dy), dx)
    for axis, size in sizes.items():
        matrix = (linear_matrix if mode == "linear" else nearest_matrix)(shape[axis], size)
        x, dy = (np.moveaxis(np.tensordot(m, a, (1, axis)), 0, axis) for m, a in ((matrix, x), (matrix.T, dy)))
    assert_close(y, x)
    assert_close(dx, dy)
