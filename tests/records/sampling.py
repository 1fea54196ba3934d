"""The ops that read images between their cells, and their relatives."""

import math

import numpy as np
import sampling_reference as reference
from hypothesis import strategies as st

import stridewise as sw
from stridewise import ndimage

from harness import Bad, Case, Floats, Record
from strategies import Images, per_axis

X, ROIS = Floats((2, 4, 6, 7)), np.array([[0, 1, 1, 4, 4.0]])
CHANNELS = st.sampled_from([1, 2, 3, 9, 17])


@st.composite
def images(draw, most_axes=3):
    rank = draw(st.sampled_from([2, 2, 1, most_axes]))
    return Images(draw(st.integers(1, 2)), draw(per_axis(rank, 1, 12 // rank)), draw(st.booleans()))


@st.composite
def grid_cases(draw):
    given = draw(images())
    out = draw(st.sampled_from([(3, 2), (19,), (2, 1, 3)]))
    return Case(
        given.floats(draw(CHANNELS)),
        Floats((given.batch, *out, len(given.size)), -1.6, 1.6),
        mode=draw(st.sampled_from(["linear", "cubic", "nearest"])),
        padding_mode=draw(st.sampled_from(["zeros", "edge", "reflect", "symmetric", "wrap"])),
        align_corners=draw(st.booleans()),
        channels_last=given.channels_last,
    )


@st.composite
def affine_cases(draw):
    rank = draw(st.integers(1, 3))
    return Case(Floats((2, rank, rank + 1)), draw(per_axis(rank, 1, 4)), align_corners=draw(st.booleans()))


@st.composite
def roi_cases(draw, has_box_gradient=False, **options):
    given = draw(images(most_axes=2))  # As ONNX has them.
    rank, count = len(given.size), draw(st.sampled_from([3, 1, 5]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    starts = rng.uniform(-2, given.size[::-1], (count, rank))
    rois = np.hstack([rng.integers(given.batch, size=(count, 1)), starts, starts + rng.uniform(0, 7, starts.shape)])
    return Case(
        given.floats(draw(CHANNELS)),
        *[Floats(rois.shape, -0.3, 0.3)] * has_box_gradient,
        rois.astype(np.float32),
        draw(per_axis(rank, 1, 2)),
        spatial_scale=draw(st.sampled_from([1.0, 0.5])),
        channels_last=given.channels_last,
        **{name: draw(values) for name, values in options.items()},
    )


def moving_boxes(function):
    return lambda x, moves, rois, *args, **options: function(x, rois + moves.astype(np.float64), *args, **options)


@st.composite
def windows(draw):
    """Images, a kernel, the output's size, and the arguments that give it."""
    rank = draw(st.sampled_from([2, 2, 1, 3]))
    kernel, out = draw(per_axis(rank, 1, 3 - rank // 3)), draw(per_axis(rank, 1, 3 - rank // 3))
    stride, dilation = draw(per_axis(rank, 1, 2)), draw(per_axis(rank, 1, 2))
    size = (np.subtract(out, 1) * stride + np.subtract(kernel, 1) * dilation + 1).tolist()
    padding = draw(st.integers(0, min(size) > 2))
    given = Images(draw(st.integers(1, 2)), tuple(n - 2 * padding for n in size), draw(st.booleans()))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "channels_last": given.channels_last}
    return given, kernel, out, options


@st.composite
def deform_cases(draw):
    given, kernel, out, options = draw(windows())
    groups, sets = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    taps = sets * math.prod(kernel)
    return Case(
        given.floats(6),
        given.floats(taps * len(kernel), out),
        Floats((2, 6 // groups, *kernel)),
        Floats((2,)),
        *[given.floats(taps, out)] * draw(st.booleans()),
        groups=groups,
        **options,
    )


def deform_conv(x, offsets, w, bias=None, mask=None, **options):
    return sw.deform_conv(x, offsets, w, bias, mask=mask, **options)


@st.composite
def local_cases(draw):
    given, kernel, out, options = draw(windows())
    bias = draw(st.sampled_from([(3,), (3, *out)]))
    return Case(given.floats(2), Floats((3, *out, 2, *kernel)), Floats(bias), **options)


@st.composite
def block_cases(draw, is_deep):
    given = draw(images())
    block = draw(per_axis(len(given.size), 1, 3))
    x = given.floats(2 * math.prod(block)) if is_deep else given.floats(2, np.multiply(given.size, block).tolist())
    return Case(x, block, mode=draw(st.sampled_from(["DCR", "CRD"])), channels_last=given.channels_last)


@st.composite
def pyramid_cases(draw):
    given, mode = draw(images()), draw(st.sampled_from(["max", "avg"]))
    return Case(given.floats(2), draw(per_axis(2, 1, 3)), mode=mode, channels_last=given.channels_last)


@st.composite
def resize_cases(draw):
    given = draw(images())
    return Case(
        given.floats(draw(CHANNELS)),
        draw(st.tuples(*[st.sampled_from([1, 2, 4])] * len(given.size))),
        mode=draw(st.sampled_from(["linear", "cubic", "nearest"])),
        coordinates=draw(st.sampled_from(["half_pixel", "asymmetric", "align_corners"])),
        channels_last=given.channels_last,
    )


@st.composite
def spline_cases(draw):
    return Case(
        Floats(draw(per_axis(2, 1, 5))),
        order=draw(st.integers(2, 5)),
        mode=draw(st.sampled_from(["mirror", "grid-wrap"])),
    )


def spline_filter(x, **options):
    return ndimage.spline_filter(x, output=x.dtype, **options)


def rounded_shift(x):
    return ndimage.shift(x, 1, np.int8, order=0, mode="grid-wrap")


GRID, W = Floats((2, 3, 3, 2)), Floats((2, 4, 3, 3))
BAD_GRID = [
    Bad(Case(X, Floats((2, 3, 3, 3))), r"grid_sample: grid has shape .*must be \(2, \*out, 2\)"),
    Bad(Case(X, Floats((1, 3, 3, 2))), "grid_sample: grid has shape"),
    Bad(Case(X, GRID, mode="bilinear"), "grid_sample: mode must be one of 'nearest', 'linear', 'cubic'"),
    Bad(Case(X, GRID, padding_mode="border"), "grid_sample: padding_mode must be one of 'zeros', 'edge'"),
    Bad(Case(Floats((2, 1, 0, 3)), GRID), "no cells to sample"),
]
BAD_AFFINE = [
    Bad(Case(Floats((2, 3)), 4), r"affine_grid: theta has shape \(2, 3\)"),
    Bad(Case(Floats((1, 2, 3)), (1, 3, 4, 4)), "affine_grid: size has 4 entries"),
]
BAD_ROIS = [
    Bad(Case(X, ROIS[:, 1:], 2), r"rois has shape \(1, 4\), but must be \(K, 5\)"),
    Bad(Case(X, ROIS + 2, 2), "a box names image 2, but the batch has 2"),
    Bad(Case(X, ROIS - 1, 2), "a box names image -1"),
    Bad(Case(X, ROIS, 0), "size must be at least 1"),
    Bad(Case(X, ROIS, 2, spatial_scale=math.inf), "spatial_scale must be finite"),
]
BAD_DEFORM = [
    Bad(Case(X, Floats((2, 18, 6, 7)), W), r"deform_conv: offsets has shape .*must be \(2, 18, 4, 5\)"),
    Bad(Case(X, Floats((2, 54, 4, 5)), W), "deform_conv: offsets has 3 groups, which must divide the 4 channels"),
    Bad(Case(X, Floats((2, 18, 4, 5)), W, None, Floats((2, 18, 4, 5))), r"mask has shape .*\(2, 9, 4, 5\)"),
    Bad(Case(X, Floats((2, 18, 4, 5)), W, groups=2), "deform_conv: .*with groups=2"),
]
BAD_LOCAL = [
    Bad(Case(X, W), r"local_conv: w has shape .*\(C_out, \*out, C_in, \*kernel\)"),
    Bad(Case(X, Floats((2, 4, 4, 4, 3, 3))), r"local_conv: .*must be \(2, 4, 5, 4, 3, 3\)"),
]
BAD_RESIZE = [
    Bad(Case(X), "resize: takes either size or scale", TypeError),
    Bad(Case(X, 3, scale=2), "resize: takes either size or scale", TypeError),
    Bad(Case(X, scale=0.1), r"resize: .*would have the sizes \(0, 0\)"),
    Bad(Case(X, scale=math.nan), "resize: scale must be from"),
    Bad(Case(X, 3, region=(0, 1)), "resize: region needs a .* pair for each of 2 axes"),
    Bad(Case(X, scale=2, fit="not_larger"), "resize: fit='not_larger' needs a size"),
]
BAD_DEEP, BAD_WIDE = Bad(Case(X, 3), "9 cells, which must divide 4"), Bad(Case(X, 2), r"must divide .* \(6, 7\)")
BAD_LEVELS = Bad(Case(X, 3), "levels must list", TypeError)
ALIGNING = {"sampling_ratio": st.integers(0, 2), "aligned": st.booleans()}

RECORDS = [
    Record("grid_sample", sw.grid_sample, reference.grid_sample, grid_cases(), BAD_GRID, examples=20),
    Record("affine_grid", sw.affine_grid, reference.affine_grid, affine_cases(), BAD_AFFINE),
    Record(
        "roi_align",
        moving_boxes(sw.roi_align),
        moving_boxes(reference.roi_align),
        roi_cases(has_box_gradient=True, **ALIGNING),
        cpu_only=True,
    ),
    Record(
        "roi_align_max",
        sw.roi_align,
        reference.roi_align,
        roi_cases(mode=st.just("max"), **ALIGNING),
        BAD_ROIS,
        cpu_only=True,
    ),
    Record("roi_pool", sw.roi_pool, reference.roi_pool, roi_cases(), BAD_ROIS, cpu_only=True),
    Record("deform_conv", deform_conv, reference.deform_conv, deform_cases(), BAD_DEFORM, examples=6),
    Record("local_conv", sw.local_conv, reference.local_conv, local_cases(), BAD_LOCAL, exact=True),
    Record("depth_to_space", sw.depth_to_space, reference.depth_to_space, block_cases(True), [BAD_DEEP], exact=True),
    Record("space_to_depth", sw.space_to_depth, reference.space_to_depth, block_cases(False), [BAD_WIDE], exact=True),
    Record("pyramid", sw.spatial_pyramid_pool, reference.spatial_pyramid_pool, pyramid_cases(), [BAD_LEVELS]),
    Record("resize", sw.resize, reference.resize, resize_cases(), BAD_RESIZE),
    Record("spline_filter", spline_filter, reference.spline_filter, spline_cases(), examples=6),
    Record("saturate", rounded_shift, reference.rounded_shift, st.just(Case(Floats((19,), -3, 3))), order=0),
]
