"""A native kernel never leaves its result unwritten without saying so."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stridewise as sw
from stridewise.backends.cpu.native import native, options


def unaligned(shape, dtype):
    x = np.ndarray(shape, dtype, np.zeros(np.prod(shape) * 8 + 2, np.uint8), offset=2)
    x[...] = np.arange(x.size).reshape(shape)
    return x


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.roll(x, 0, axis=1) * 3,
        lambda x: np.concatenate([x[:, :0], x, x[:, 6:]], axis=1) * 3,
        lambda x: np.concatenate([x[:0], x]),
    ],
)
def test_empty_views_of_an_unaligned_array(function, dtype):
    x = unaligned((4, 6), dtype)
    assert_array_equal(sw.jit(function)(x), function(x))
    if x.dtype.kind == "f":
        assert_array_equal(sw.vjp(function, x)[0], function(x))


def test_a_refusal_is_an_error_unless_it_was_asked_for():
    plan = native.plan_matmul(native.Element.float32, 1, 2, 2, 2, False, False, options())
    arrays = [unaligned((2, 2), np.float32), np.ones((2, 2), np.float32), np.zeros((2, 2), np.float32)]
    sequence, pinned = native.KernelSequence([plan], [(0, -1), (1, -1), (2, -1)], [], 3, []), native.Pinned([])
    for runner, given in ((plan, arrays), (sequence, (arrays, pinned))):
        assert not runner.try_run(*given)
        with pytest.raises(ValueError, match="aligned"):
            runner.run(*given)
