"""The window ops that are neither convolutions nor poolings."""

import math

from hypothesis import strategies as st

import stridewise as sw

import reference
from harness import Bad, Case, Floats, window_record
from strategies import channel_counts, images, per_axis, slidings

X = Floats((2, 3, 6, 7))
FEW_CHANNELS = st.integers(1, 3)


def small_slidings(batch):
    return slidings(batch).filter(lambda sliding: math.prod(sliding.kernel + sliding.out) <= 1000)


@st.composite
def im2col_cases(draw, batch):
    given, kernel, _, options = draw(small_slidings(batch))
    return Case(given.floats(draw(FEW_CHANNELS)), kernel, **options)


@st.composite
def col2im_cases(draw, batch):
    given, kernel, out, options = draw(small_slidings(batch))
    middle = (*out, *kernel) if given.channels_last else (*kernel, *out)
    return Case(given.floats(draw(FEW_CHANNELS), middle), given.size, **options)


@st.composite
def morphology_cases(draw, batch):
    given, kernel, _, options = draw(slidings(batch))
    channels = draw(FEW_CHANNELS)
    return Case(given.floats(channels), Floats((channels, *kernel)), **options)


@st.composite
def upsample_cases(draw, batch):
    given = draw(images(batch))
    rank = len(given.size)
    factor = draw(st.just(2) | per_axis(rank, 1, 3))
    mode = draw(st.sampled_from(["nearest", "linear"]))
    return Case(given.floats(draw(channel_counts(rank))), factor, mode=mode, channels_last=given.channels_last)


@st.composite
def response_norm_cases(draw, batch):
    given = draw(images(batch))
    options = draw(st.sampled_from([{"alpha": 2.0, "beta": 0.6, "bias": 0.5}, {"alpha": 0.7}, {}]))
    x = given.floats(draw(channel_counts(len(given.size))))
    return Case(x, draw(st.integers(1, 7)), channels_last=given.channels_last, **options)


def bad_structures(name):
    return [
        Bad(Case(X, Floats((3, 3))), rf"{name}: structure has shape \(3, 3\).*\(C, \*kernel\)"),
        Bad(Case(X, Floats((2, 3, 3))), rf"{name}: structure has shape .*which is \(3, 3, 3\)"),
        Bad(Case(X, Floats((3, 7, 7))), f"{name}: no window fits"),
    ]


BAD_IM2COL = [
    Bad(Case(X, 8), "im2col: no window fits"),
    Bad(Case(X, 2, stride=None), "im2col: stride takes whole numbers", TypeError),
]
BAD_COL2IM = [
    Bad(Case(Floats((2, 3, 2, 2, 5)), 6), r"col2im: columns has shape .*\(N, C, \*kernel, \*out\)"),
    Bad(Case(Floats((2, 3, 2, 2, 5, 5)), (6, 7)), r"col2im: .*gives \(2, 3, 2, 2, 5, 6\)"),
    Bad(Case(Floats((2, 3, 2, 2, 5, 5)), (6, 6, 6)), "col2im: size has 3 entries"),
]
BAD_UPSAMPLE = [
    Bad(Case(X, 0), "upsample: factor must be at least 1"),
    Bad(Case(X, 1.5), "upsample: factor takes whole numbers", TypeError),
    Bad(Case(X, 2, mode="bilinear"), "upsample: mode must be one of 'nearest', 'linear'"),
    Bad(Case(Floats((1, 1, 0)), 2), "upsample: .*size below 1"),
]
BAD_RESPONSE_NORM = [
    Bad(Case(X, 0), "local_response_norm: width must be at least 1"),
    Bad(Case(X, 3, beta="1"), "local_response_norm: beta must be a real number", TypeError),
    Bad(Case(Floats((5,)), 3), "local_response_norm: x has shape"),
]

RECORDS = [
    window_record(sw.im2col, reference.im2col, im2col_cases, BAD_IM2COL, exact=True),
    window_record(sw.col2im, reference.col2im, col2im_cases, BAD_COL2IM, exact=True),
    window_record(
        sw.grey_dilation, reference.grey_dilation, morphology_cases, bad_structures("grey_dilation"), exact=True
    ),
    window_record(
        sw.grey_erosion, reference.grey_erosion, morphology_cases, bad_structures("grey_erosion"), exact=True
    ),
    window_record(sw.upsample, reference.upsample, upsample_cases, BAD_UPSAMPLE),
    window_record(sw.local_response_norm, reference.local_response_norm, response_norm_cases, BAD_RESPONSE_NORM),
]
