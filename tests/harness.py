"""One `Record` enrols an op in every test of test_ops.py. Records live in records/*.py, each in a list `RECORDS`.

    Record("exp", np.exp, np.exp, st.builds(Case, st.builds(Floats, shapes())))

The reference is given float64 arrays. The function is always given nodes as well as arrays, so a
NumPy function can be its own reference.
"""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from stridewise.testing import layouts


@dataclass(frozen=True)
class Floats:
    """An argument whose type, layout and values each test chooses. It is differentiated.

    The values lie between `low` and `high` where those are given, and are otherwise of order one.
    """

    shape: tuple
    low: float | None = None
    high: float | None = None

    def draw(self, rng, whole=False):
        if self.low is not None:
            return rng.uniform(self.low, self.high, self.shape)
        return rng.integers(-3, 4, self.shape).astype(np.float64) if whole else rng.standard_normal(self.shape)


class Case:
    """The arguments of one call. Each `Floats` among the positional ones is filled in; the rest pass as they are."""

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def __repr__(self):
        parts = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"Case({', '.join(parts)})"

    def draw(self, rng, dtype=np.float64, whole=False):
        """An array for each `Floats`. Small `whole` numbers make sums exact, and bring ties and zeros."""
        return [np.asarray(arg.draw(rng, whole)).astype(dtype) for arg in self.args if isinstance(arg, Floats)]

    def bind(self, function, **more):
        """`function` of only the arrays that `draw` gives."""

        def bound(*arrays):
            given = iter(arrays)
            return function(
                *(next(given) if isinstance(arg, Floats) else arg for arg in self.args), **self.kwargs, **more
            )

        return bound


@dataclass(frozen=True)
class Bad:
    """A call that must raise `error`, with a message that the regular expression `match` finds."""

    case: Case
    match: str
    error: type = ValueError


@dataclass(frozen=True)
class Record:
    name: str
    function: Callable
    reference: Callable
    cases: st.SearchStrategy  # Of Case.
    bad: Sequence[Bad] = ()
    exact: bool = False  # On small whole numbers, nothing is rounded.
    order: int = 2  # Of the gradients to check; 0 for an op that gives no floats.
    # A window op takes out=, owns its result, converts integers, and confines NaN. Its cases take a `batch`.
    batched_cases: Callable | None = None
    examples: int = 10  # In each test.
    cpu_only: bool = False  # A GPU refuses it.
    waits: bool = False  # On a GPU it must read a value back, as docs/gpu.md says.


def window_record(function, reference, cases, bad, exact=False):
    """The record of a window op, from a function of the batch size that gives a strategy of cases."""
    any_batch = st.integers(1, 2).flatmap(cases)
    return Record(function.__name__, function, reference, any_batch, bad, exact, batched_cases=cases, examples=25)


def all_records():
    import records

    names = sorted(module.name for module in pkgutil.iter_modules(records.__path__))
    return [record for name in names for record in importlib.import_module(f"records.{name}").RECORDS]


def shapes(min_rank=0, max_rank=3):
    return st.lists(st.integers(1, 4), min_size=min_rank, max_size=max_rank).map(tuple)


def any_layout(array, rng):
    views = [view for view, _ in layouts(array)]
    return views[rng.integers(len(views))]


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


# A few units of the last place, relative to the largest value.
TOLERANCES = {"float64": 1e-11, "float32": 3e-5, "float16": 4e-3, "bfloat16": 3e-2}


def assert_close(actual, expected, dtype=None, exact=False):
    """Compare with float64 values, allowing the rounding of `dtype`, which is by default that of `actual`."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    tolerance = 0 if exact else TOLERANCES.get(np.zeros((), dtype or actual.dtype).real.dtype.name, 0)
    wide = np.complex128 if actual.dtype.kind == "c" else np.float64
    with np.errstate(over="ignore"):
        rounded = expected.astype(actual.dtype).astype(wide)
    scale = np.abs(rounded[np.isfinite(rounded)]).max(initial=1)
    np.testing.assert_allclose(actual.astype(wide), rounded, rtol=0, atol=tolerance * scale)
