"""The native strided copy and matrix product, against NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from stridewise.backends.cpu.buffers import contiguous, copy_into
from stridewise.core.settings import override
from stridewise.ops.math.matmul import MatMul

HALVES = [np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)]


def same_numbers(got, want):
    bits = f"u{got.itemsize}"
    return np.all((got.view(bits) == want.view(bits)) | ((got != got) & (want != want)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("half", HALVES)
def test_every_half_width_number_widens_and_every_tie_rounds_as_in_numpy(half):
    numbers = np.arange(65536, dtype=np.uint16).view(half)
    wide = contiguous(numbers, np.dtype(np.float32))
    assert same_numbers(wide, numbers.astype(np.float32))
    ties = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
    anything = np.random.default_rng(0).integers(2**32, size=100_001, dtype=np.uint32).view(np.float32)
    singles = np.concatenate(
        [wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65520], anything], dtype="f"
    )
    assert same_numbers(contiguous(singles, half), singles.astype(half))


def any_view(rng, shape, dtype):
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, -1, 2], len(shape))
    parent = rng.integers(-99, 99, [shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)])
    return parent.astype(dtype)[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))


def test_copies_between_any_strides():
    rng = np.random.default_rng(1)
    pairs = [("f", "f"), ("d", "d"), ("e", "e"), *((half, "f") for half in HALVES), *(("f", half) for half in HALVES)]
    for _ in range(200):
        shape = (1,)
        while not 8192 <= np.prod(shape) < 100_000:
            shape = rng.choice([1, 2, 3, 9, 17, 70, 131, 2100], rng.integers(1, 5))
        source, target = (any_view(rng, shape, dtype) for dtype in pairs[rng.integers(len(pairs))])
        assert np.array_equal(copy_into(target, source), source), (shape, source.strides, target.strides)


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), np.dtype(np.float64)])
def test_matrix_products_in_either_order_and_on_any_threads(dtype):
    rng = np.random.default_rng(2)
    for _ in range(25):
        batch, (rows, depth, columns) = int(rng.integers(1, 3)), rng.choice([1, 5, 16, 33, 130, 300], 3).tolist()
        a, b = (rng.standard_normal((batch, *shape), dtype) for shape in [(rows, depth), (depth, columns)])
        results = []
        for threads, operands in enumerate(itertools.product(*((m, m.mT.copy().mT) for m in (a, b))), 1):
            with override(threads=threads):
                results.append(MatMul()(*operands))
        want = np.einsum("bik,bkj->bij", a, b, dtype=np.float64)
        np.testing.assert_allclose(results[0], want, rtol=0, atol=10 * depth * np.finfo(dtype).eps)
        assert all(np.array_equal(result, results[0]) for result in results)
