import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

from stridewise.testing import layouts


@pytest.mark.parametrize("shape", [(), (4,), (0, 3), (3, 4), (2, 3, 4), (2, 1, 3, 2), (2,) * 5, (2,) * 7])
@pytest.mark.parametrize("dtype", ["float64", ">f4", "float16", bfloat16, "int16", "uint8", "bool"])
def test_every_layout_holds_the_same_values_in_memory_of_its_own(shape, dtype):
    array = np.asarray(np.random.default_rng(0).integers(0, 100, shape)).astype(dtype)
    views, descriptions = zip(*layouts(array), strict=True)
    assert len(set(descriptions)) == len(descriptions)
    for view in views:
        assert type(view) is np.ndarray
        assert (view.shape, view.dtype.type) == (shape, array.dtype.type)
        assert_array_equal(view, array)
    assert not any(np.may_share_memory(a, b) for a, b in itertools.combinations([array, *views], 2))


@pytest.mark.parametrize("rank", range(2, 7))
@pytest.mark.parametrize(
    ("words", "holds"),
    [
        ("C order", lambda view: view.flags.c_contiguous),
        ("Fortran", lambda view: view.flags.f_contiguous),
        ("window", lambda view: np.isnan(view.base).any()),
        ("one index", lambda view: view.base.ndim == view.ndim + 1),
        ("permuted", lambda view: not view.flags.c_contiguous and view.base.size == view.size),
        ("reshaped", lambda view: view.base.ndim == 1 and min(view.strides) > view.itemsize),
        ("negative", lambda view: min(view.strides) < 0),
        ("unaligned", lambda view: not view.flags.aligned),
        ("packed", lambda view: view.strides[-1] % view.itemsize),
        ("read-only", lambda view: not view.flags.writeable),
        ("big-endian", lambda view: view.dtype.str == ">f8"),
        ("zero stride", lambda view: 0 in view.strides),
    ],
)
def test_each_kind_is_there_and_is_what_it_says(rank, words, holds):
    views = [view for view, description in layouts(np.ones((2,) * rank)) if words in description]
    assert views and all(map(holds, views))


def test_zero_strides_appear_only_where_the_bits_repeat():
    def zero_strides(array):
        return [description for _, description in layouts(array) if "zero" in description]

    assert zero_strides([[1, np.nan], [1, np.nan]]) == ["zero stride on axis 0"]
    assert zero_strides([0.0, -0.0]) == []
