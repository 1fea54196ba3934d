"""What `validate` may expect of a node's value."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stridewise.core.dtypes import is_inexact, native_order, widest
from stridewise.core.values import as_numeric


@dataclass(frozen=True)
class Close:
    """An expected array with its own tolerances.

    A float passes if it differs by at most `atol`, or by at most `rtol` of the larger value. NaN matches
    NaN, and integers must be equal. The dtype must match too, unless `value` is a plain number or list.
    """

    value: ArrayLike
    rtol: float = 1e-5
    atol: float = 1e-5

    def __call__(self, actual: NDArray[Any]) -> str | None:
        """What is wrong with `actual`, or None."""
        expected = as_numeric("validate", "an expected value", self.value)
        if actual.shape != expected.shape:
            return f"its shape is {actual.shape}, but {expected.shape} was expected"
        if hasattr(self.value, "dtype") and native_order(actual.dtype) != native_order(expected.dtype):
            return f"its dtype is {actual.dtype}, but {expected.dtype} was expected"
        matches = actual == expected
        if is_inexact(actual.dtype):
            a, b = actual.astype(widest(actual.dtype)), expected.astype(widest(expected.dtype))
            with np.errstate(all="ignore"):
                gap, allowed = np.abs(a - b), np.maximum(self.atol, self.rtol * np.maximum(np.abs(a), np.abs(b)))
            matches = matches | (np.isfinite(gap) & (gap <= allowed)) | (np.isnan(a) & np.isnan(b))
        if np.all(matches):
            return None
        index = tuple(map(int, np.unravel_index(np.argmin(matches), actual.shape)))
        return (
            f"element {index} is {actual[index]!s}, but {expected[index]!s} was expected; "
            f"{np.sum(~matches)} of {actual.size} elements differ"
        )


Expectation: TypeAlias = ArrayLike | Callable[[NDArray[Any]], Any]


def complaint(expectation: Expectation, actual: NDArray[Any]) -> str | None:
    """What is wrong with `actual`, or None. A predicate objects by returning false or a message, or by asserting."""
    try:
        verdict = (expectation if callable(expectation) else Close(expectation))(actual)
    except AssertionError as error:
        return f"its predicate failed: {error}"
    if verdict is None or isinstance(verdict, str):
        return verdict
    return None if np.all(verdict) else f"its predicate is false of {np.array2string(actual, threshold=12)}"
