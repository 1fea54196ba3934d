"""The convolutions."""

from hypothesis import strategies as st

import stridewise as sw

import reference
from harness import Bad, Case, Floats, window_record
from strategies import channel_counts, slidings

X, W = Floats((2, 4, 6, 7)), Floats((6, 4, 3, 3))


def groupings(rank):
    """(groups, channels in one group, filters in one group): dense, grouped, or depthwise."""
    counts, few = channel_counts(rank), st.integers(1, 3)
    return st.tuples(st.just(1), counts, counts) | st.tuples(few, few, counts) | st.tuples(counts, st.just(1), few)


def biases(channels):
    return st.sampled_from([Floats((channels,)), None])


@st.composite
def conv_cases(draw, batch):
    images, kernel, _, options = draw(slidings(batch))
    groups, depth, filters = draw(groupings(len(kernel)))
    mode = draw(st.just("zeros") | st.sampled_from(["zeros", "reflect", "symmetric", "edge", "wrap"]))
    w, bias = Floats((groups * filters, depth, *kernel)), draw(biases(groups * filters))
    return Case(images.floats(groups * depth), w, bias, groups=groups, padding_mode=mode, **options)


@st.composite
def conv_transpose_cases(draw, batch):
    images, kernel, out, options = draw(slidings(batch))
    groups, depth, filters = draw(groupings(len(kernel)))
    window = [reference.each_axis(options[name], len(kernel)) for name in ("stride", "padding", "dilation")]
    smallest = tuple(map(reference.transposed_size, out, kernel, *window, [0] * len(kernel)))
    if min(smallest) < 1 or draw(st.booleans()):
        options["output_size"] = images.size
    elif options["padding"] not in ("same", "same_lower", "causal"):
        options["output_padding"] = tuple(n - least for n, least in zip(images.size, smallest, strict=True))
    w, bias = Floats((groups * filters, depth, *kernel)), draw(biases(groups * depth))
    return Case(images.floats(groups * filters, out), w, bias, groups=groups, **options)


@st.composite
def conv_weight_grad_cases(draw, batch):
    images, kernel, out, options = draw(slidings(batch))
    groups, depth, filters = draw(groupings(len(kernel)))
    return Case(images.floats(groups * depth), images.floats(groups * filters, out), kernel, groups=groups, **options)


@st.composite
def separable_conv_cases(draw, batch):
    images, kernel, _, options = draw(slidings(batch))
    channels, filters = draw(channel_counts(len(kernel))), draw(channel_counts(len(kernel)))
    middle = channels * draw(st.integers(1, 2))
    weights = Floats((middle, 1, *kernel)), Floats((filters, middle, *[1] * len(kernel)))
    return Case(images.floats(channels), *weights, draw(biases(filters)), **options)


BAD_CONV = [
    Bad(Case(X, Floats((6, 3, 3, 3))), r"conv: x .*4 channels.*takes 3"),
    Bad(Case(X, Floats((6, 7, 3, 3))), "Did you mean channels_last=True"),
    Bad(Case(X, Floats((6, 4, 3))), "conv: .*ranks must agree"),
    Bad(Case(Floats((6, 7)), Floats((3, 3))), r"conv: x has shape \(6, 7\).*x\[None, None\]"),
    Bad(Case(X, W, Floats((5,))), r"conv: bias has shape \(5,\).*\(6,\)"),
    Bad(Case(X, Floats((6, 1, 3, 3)), groups=4), "conv: groups=4 must divide"),
    Bad(Case(X, W, groups=0), "conv: groups must be at least 1"),
    Bad(Case(X, W, dilation=3), "conv: no window fits on spatial axis 0"),
    Bad(Case(X, Floats((6, 4, 0, 3))), "conv: kernel must be at least 1"),
    Bad(Case(X, W, stride=(1, 2, 3)), "conv: stride has 3 entries"),
    Bad(Case(X, W, stride=0), "conv: stride must be at least 1"),
    Bad(Case(X, W, stride=1.5), "conv: stride takes whole numbers", TypeError),
    Bad(Case(X, W, stride=None), "conv: stride takes whole numbers", TypeError),
    Bad(Case(X, W, padding=-1), "conv: padding must be at least 0"),
    Bad(Case(X, W, padding="SAME"), "conv: padding must be one of .*'same'"),
    Bad(Case(X, W, padding=((1, 2, 3), 0)), r"conv: each entry of padding .*\(1, 2, 3\)"),
    Bad(Case(Floats((1, 1, 5)), Floats((1, 1, 2)), padding=(1, 2)), r"\(\(before, after\),\)"),
    Bad(Case(X, W, padding_mode="mirror"), "conv: padding_mode must be one of"),
    Bad(Case(X, W, channels_last="yes"), "conv: channels_last must be True or False", TypeError),
]
BAD_CONV_TRANSPOSE = [
    Bad(Case(X, W), "conv_transpose: x .*4 channels.*takes 6"),
    Bad(Case(X, Floats((4, 2, 3, 3)), output_size=(20, 20)), r"conv_transpose: .*fits is \(8, 9\)"),
    Bad(Case(X, Floats((4, 2, 3, 3)), stride=2, output_padding=2), "conv_transpose: output_padding .*below the stride"),
    Bad(Case(X, Floats((4, 2, 3, 3)), stride=2, output_padding=1, padding="same"), "output_padding must be 0"),
    Bad(Case(X, Floats((4, 2, 3, 3)), padding=4), "conv_transpose: .*use less padding"),
]
BAD_CONV_WEIGHT_GRAD = [
    Bad(Case(X, Floats((2, 6, 5, 5)), 3), r"conv_weight_grad: dy has shape .*gives \(2, 6, 4, 5\)"),
    Bad(Case(X, Floats((2, 6, 4)), 3), "conv_weight_grad: .*ranks must agree"),
    Bad(Case(X, Floats((2, 6, 4, 5)), 3, groups=3), "conv_weight_grad: groups=3 must divide"),
]
BAD_SEPARABLE_CONV = [
    Bad(Case(X, W, Floats((5, 6, 1, 1))), "separable_conv: depthwise has shape"),
    Bad(Case(X, Floats((8, 1, 3, 3)), Floats((5, 4, 1, 1))), r"separable_conv: pointwise .*\(C_out, 8, 1, 1\)"),
]

RECORDS = [
    window_record(sw.conv, reference.conv, conv_cases, BAD_CONV, exact=True),
    window_record(sw.conv_transpose, reference.conv_transpose, conv_transpose_cases, BAD_CONV_TRANSPOSE, exact=True),
    window_record(
        sw.conv_weight_grad, reference.conv_weight_grad, conv_weight_grad_cases, BAD_CONV_WEIGHT_GRAD, exact=True
    ),
    window_record(sw.separable_conv, reference.separable_conv, separable_conv_cases, BAD_SEPARABLE_CONV, exact=True),
]
