"""Top-k, against Python's own sort."""

import numpy as np
from hypothesis import strategies as st

import stridewise as sw

from harness import Bad, Case, Floats, Record, shapes


def top_k(x, k, axis=-1, largest=True):
    def positions(row):
        ranks = [(value != value, value if value == value else 0) for value in row.tolist()]
        return np.array(sorted(range(len(row)), key=ranks.__getitem__, reverse=largest)[:k], np.int64)

    indices = np.apply_along_axis(positions, axis, x)
    return np.take_along_axis(x, indices, axis), indices


@st.composite
def top_k_cases(draw):
    shape = draw(shapes(1))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    return Case(Floats(shape), draw(st.integers(1, shape[axis])), axis=axis, largest=draw(st.booleans()))


RECORDS = [
    Record(
        "top_k",
        sw.top_k,
        top_k,
        top_k_cases(),
        [Bad(Case(Floats((3,)), 4), "k must be from 0 to 3"), Bad(Case(Floats((3,)), -1), "k must be from 0 to 3")],
    ),
]
