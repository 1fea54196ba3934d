"""The order filters and morphology of `ndimage`, with SciPy as the reference."""

import numpy as np
import scipy.ndimage
from hypothesis import strategies as st

from stridewise import ndimage

from harness import Bad, Case, Floats, Record

X = Floats((5, 6))


@st.composite
def windows(draw):
    """An input, a footprint, and the options that place it."""
    ndim = draw(st.integers(2, 3))
    shape, size = (draw(st.tuples(*[st.integers(least, most)] * ndim)) for least, most in ((4, 10 - 2 * ndim), (2, 3)))
    footprint = np.ones(size, bool)
    footprint.flat[1] = draw(st.booleans())
    mode = draw(st.sampled_from(["reflect", "mirror", "nearest", "wrap", "constant"]))
    return Floats(shape), footprint, {"mode": mode, "cval": 0.5, "origin": draw(st.integers(-1, 0))}


def cases(*arguments):
    return windows().map(lambda drawn: Case(drawn[0], *arguments, footprint=drawn[1], **drawn[2]))


def record(name, cases, *bad):
    ours, theirs = getattr(ndimage, name), getattr(scipy.ndimage, name)
    return Record(f"ndimage.{name}", ours, theirs, cases, bad, exact=True, examples=6, cpu_only=True)


def eroded_by(package):
    return lambda x, **options: package.binary_erosion(x > 0, **options)


STRUCTURES = windows().map(lambda drawn: Case(drawn[0], None, drawn[1], Floats(drawn[1].shape), **drawn[2]))
BINARY = st.builds(Case, st.just(Floats((6, 9))), iterations=st.integers(1, 3), border_value=st.integers(0, 1))

RECORDS = [
    record("minimum_filter", cases(), Bad(Case(X, 3, origin=2), "minimum_filter: invalid origin 2")),
    record("maximum_filter", cases(), Bad(Case(X, footprint=[[0]]), "maximum_filter: an all-zero footprint")),
    record("median_filter", cases(), Bad(Case(X, 5000), "over the limit of 16777216 cells")),
    record("rank_filter", cases(1), Bad(Case(X, 4, 2), "it is 4, among 4 cells", RuntimeError)),
    record("grey_erosion", STRUCTURES, Bad(Case(X, None, X), "must be an array and not a node", TypeError)),
    record("grey_dilation", STRUCTURES, Bad(Case(X, None, np.eye(2), X), "they must agree", RuntimeError)),
    Record(
        "ndimage.binary_erosion",
        eroded_by(ndimage),
        eroded_by(scipy.ndimage),
        BINARY,
        order=0,
        examples=6,
        cpu_only=True,
    ),
]
