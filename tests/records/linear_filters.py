"""The linear filters of `ndimage`, and resampling."""

from hypothesis import strategies as st

from stridewise import ndimage, signal

import filter_reference as reference
from harness import Bad, Case, Floats, Record, shapes

X = Floats((4, 5))
MODES = st.sampled_from(list(reference.PAD_MODES))
CVALS = st.sampled_from([0.0, 2.0])


def entries(strategy, count):
    return st.tuples(*[strategy] * count)


def origins(taps):
    return st.integers(-(taps // 2), (taps - 1) // 2)


@st.composite
def dense_cases(draw):
    shape = draw(shapes(min_rank=1))
    taps = draw(entries(st.integers(1, 4), len(shape)))
    origin = draw(st.tuples(*map(origins, taps)))
    return Case(Floats(shape), Floats(taps), mode=draw(MODES), cval=draw(CVALS), origin=origin)


@st.composite
def vector_cases(draw):
    shape, taps = draw(shapes(min_rank=1)), draw(st.integers(1, 11))
    axis = draw(st.integers(-1, len(shape) - 1))
    return Case(Floats(shape), Floats((taps,)), axis, mode=draw(MODES), cval=draw(CVALS), origin=draw(origins(taps)))


@st.composite
def box_cases(draw):
    shape = draw(shapes(min_rank=1))
    sizes, modes = draw(entries(st.integers(1, 9), len(shape))), draw(entries(MODES, len(shape)))
    return Case(Floats(shape), sizes, mode=modes, cval=draw(CVALS), origin=draw(st.tuples(*map(origins, sizes))))


@st.composite
def gaussian_cases(draw):
    shape = draw(shapes(min_rank=1))
    sigma = Floats(draw(st.sampled_from([(), (len(shape),)])), 0.7, 2)
    orders, modes = draw(entries(st.integers(0, 3), len(shape))), draw(entries(MODES, len(shape)))
    return Case(Floats(shape), sigma, orders, mode=modes, cval=draw(CVALS), radius=draw(st.integers(1, 4)))


def plain_cases(*arguments, **options):
    # A Gaussian's gradient is zero, and its length has no slope, on an axis of one cell.
    images = st.builds(Floats, st.lists(st.integers(3, 4), min_size=1, max_size=3).map(tuple))
    return st.builds(Case, images, *map(st.just, arguments), mode=MODES, cval=CVALS, **options)


def upfirdn_cases():
    taps, rates = st.builds(Floats, st.tuples(st.integers(1, 9))), st.integers(1, 4)
    return st.builds(Case, taps, st.builds(Floats, shapes(min_rank=1)), rates, rates, st.sampled_from([0, -1]))


SIGMA = Floats((), 0.7, 2)

RECORDS = [
    Record(
        "ndimage.correlate",
        ndimage.correlate,
        reference.correlate,
        dense_cases(),
        [
            Bad(Case(X, Floats((3,))), r"weights.ndim \(1\) must match", RuntimeError),
            Bad(Case(X, Floats((3, 0))), "must not be empty", RuntimeError),
            Bad(Case(X, X, origin=2), "invalid origin 2"),
            Bad(Case(X, X, mode="symmetric"), "mode must be one of", RuntimeError),
            Bad(Case(X, X, mode=["wrap", "wrap"]), "one mode for all axes", RuntimeError),
        ],
        exact=True,
    ),
    Record("ndimage.convolve", ndimage.convolve, reference.convolve, dense_cases(), exact=True, examples=5),
    Record(
        "ndimage.correlate1d",
        ndimage.correlate1d,
        reference.correlate1d,
        vector_cases(),
        [Bad(Case(X, X), "must be a vector", RuntimeError), Bad(Case(X, Floats((3,)), 2), "axis 2 is out of range")],
        exact=True,
    ),
    Record(
        "ndimage.uniform_filter",
        ndimage.uniform_filter,
        reference.uniform_filter,
        box_cases(),
        [Bad(Case(X, (3, 3, 3)), "size has 3 entries", RuntimeError), Bad(Case(X, 10**12), "must have from 1 to")],
    ),
    Record(
        "ndimage.gaussian_filter",
        ndimage.gaussian_filter,
        reference.gaussian_filter,
        gaussian_cases(),
        [
            Bad(Case(X, SIGMA), "needs a radius", TypeError),
            Bad(Case(X, 1, -1), "order must be at least 0"),
            Bad(Case(X, 1, radius=1.5), "radius must be a whole number"),
            Bad(Case(X, 1e12), "must have from 1 to"),
        ],
    ),
    *(
        Record(f"ndimage.{name}", getattr(ndimage, name), getattr(reference, name), cases, examples=5)
        for name, cases in {
            "gaussian_laplace": plain_cases(SIGMA, radius=st.integers(1, 3)),
            "gaussian_gradient_magnitude": plain_cases(SIGMA, radius=st.integers(1, 3)),
            "sobel": plain_cases(),
            "laplace": plain_cases(),
        }.items()
    ),
    Record("signal.upfirdn", signal.upfirdn, reference.upfirdn, upfirdn_cases(), exact=True),
]
