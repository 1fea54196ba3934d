"""The ufuncs of `scipy.special` that work on nodes. They are known by name, so SciPy is never imported."""

import functools
import math
from typing import Any

import numpy as np

from stridewise.core.dtypes import float_result
from stridewise.core.node import Value
from stridewise.core.overrides import SCIPY_UFUNCS
from stridewise.ops.array.casts import narrowed, widened
from stridewise.ops.composed.inputs import as_term
from stridewise.ops.general import common_dtype
from stridewise.ops.math.elementwise import elementwise, where


def _xlogy(x1: Any, x2: Any) -> Value:
    x, y = as_term("xlogy", "x", x1), as_term("xlogy", "y", x2)
    # 0 times any logarithm but NaN is 0. Where the logarithm is finite, it stays the gradient by x.
    vanishes = elementwise("equal", x, 0) & (elementwise("less_equal", y, 0) | elementwise("equal", y, math.inf))
    one = np.ones((), float_result(common_dtype(x, y)))
    return elementwise("multiply", x, elementwise("log", where(vanishes, one, y)))


def _ndtr(x: Value) -> Value:
    return narrowed(elementwise("erfc", widened(x) * -math.sqrt(0.5)) / 2, x)


SCIPY_UFUNCS.update(
    erf=functools.partial(elementwise, "erf"),
    erfc=functools.partial(elementwise, "erfc"),
    expit=functools.partial(elementwise, "sigmoid"),
    ndtr=_ndtr,
    xlogy=_xlogy,
)
