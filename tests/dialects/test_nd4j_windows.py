"""ND4J's window ops against the plain reference, in every data format and weight format."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from stridewise.dialects.nd4j import execute
from stridewise.testing import layouts

import reference

FORMATS = list(itertools.product((0, 1), (0, 1, 2)))
VALID, SAME, CAUSAL = 0, 1, 2


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def data(x, fmt):
    return np.moveaxis(x, 1, -1) if fmt else x


def weights(w, wf):
    """From (a, b, *kernel), which is weight format 1."""
    return [np.moveaxis(w, (0, 1), (-1, -2)), w, np.moveaxis(w, 1, -1)][wf]


def assert_gradients(name, inputs, iargs, targs=(), g_at=None, bp_iargs=None):
    """The `_bp` op agrees with differences of the forward op, along a random direction for each input."""
    (y,) = execute(name, inputs, iargs, targs)
    g, at = normal(*y.shape), len(inputs) if g_at is None else g_at
    gradients = execute(f"{name}_bp", [*inputs[:at], g, *inputs[at:]], bp_iargs or iargs, targs)
    assert [gradient.shape for gradient in gradients] == [array.shape for array in inputs]
    for position, gradient in enumerate(gradients):
        step = 1e-6 * np.random.default_rng(position).standard_normal(gradient.shape)
        ahead, behind = (
            execute(name, [x + sign * step if i == position else x for i, x in enumerate(inputs)], iargs, targs)[0]
            for sign in (1, -1)
        )
        assert_allclose((gradient * step).sum(), ((ahead - behind) * g).sum() / 2, rtol=1e-6)


@pytest.mark.parametrize(("fmt", "wf"), FORMATS)
@pytest.mark.parametrize(("name", "rank"), [("conv1d", 1), ("conv2d", 2), ("conv3dnew", 3)])
def test_convolutions(name, rank, fmt, wf):
    kernel, stride, pad, dilation = ((3, 2, 2)[:rank], (2, 1, 3)[:rank], (1, 0, 2)[:rank], (1, 2, 2)[:rank])
    x, w, b = normal(2, 3, *(6, 5, 7)[:rank]), normal(4, 3, *kernel), normal(1, 4)
    inputs = [data(x, fmt), weights(w, wf), b]
    for mode, padding in enumerate([pad, "same", "causal"][: 2 if rank == 3 else 3]):
        expected = data(reference.conv(x, w, b[0], stride=stride, padding=padding, dilation=dilation), fmt)
        rest = [*stride, *pad, *dilation, mode, fmt, wf]
        assert_allclose(execute(name, inputs, [*kernel, *rest])[0], expected)
        assert_allclose(execute(name, inputs, [-1] * rank + rest)[0], expected)
        assert_gradients(name, inputs, [*kernel, *rest])


@pytest.mark.parametrize(("fmt", "wf"), FORMATS)
@pytest.mark.parametrize(("name", "rank"), [("deconv2d", 2), ("deconv3d", 3)])
def test_deconvolutions(name, rank, fmt, wf):
    kernel, stride, pad = (3, 2, 2)[:rank], (2, 1, 2)[:rank], (1, 0, 1)[:rank]
    x, w, b = normal(2, 3, *(4, 3, 2)[:rank]), normal(3, 4, *kernel), normal(4)
    inputs = [data(x, fmt), weights(w, wf), b]
    for mode, padding in enumerate([pad, "same", "same"]):
        iargs = [*kernel, *stride, *pad, *[1] * rank, mode, fmt, wf]
        expected = reference.conv_transpose(x, w, b, stride=stride, padding=padding)
        assert_allclose(execute(name, inputs, iargs)[0], data(expected, fmt))
        assert_gradients(name, inputs, iargs)


@pytest.mark.parametrize(("fmt", "wf"), FORMATS)
@pytest.mark.parametrize("channels", [1, 3])
def test_depthwise_pointwise_and_separable(channels, fmt, wf):
    x, depth, point, b = normal(2, channels, 5, 6), normal(2, channels, 3, 2), normal(4, 2 * channels, 1, 1), normal(4)
    middle = reference.conv(
        x, depth.swapaxes(0, 1).reshape(-1, 1, 3, 2), stride=(2, 1), padding=(1, 0), groups=channels
    )
    iargs, spread = [3, 2, 2, 1, 1, 0, 1, 1, VALID, fmt, wf], [data(x, fmt), weights(depth, wf)]
    mixed, shift = data(reference.conv(middle, point, b), fmt), normal(2 * channels)
    assert_allclose(execute("depthwise_conv2d", spread, iargs)[0], data(middle, fmt))
    assert_allclose(execute("pointwise_conv2d", [data(middle, fmt), weights(point, wf), b], [fmt, wf])[0], mixed)
    assert_allclose(execute("sconv2d", [*spread, weights(point, wf), b], iargs)[0], mixed)
    assert_allclose(execute("sconv2d", [*spread, shift], iargs)[0], data(middle + shift[:, None, None], fmt))
    assert_gradients("depthwise_conv2d", [*spread, shift], iargs)
    for extras in ([], [shift], [weights(point, wf)], [weights(point, wf), b]):
        assert_gradients("sconv2d", spread + extras, iargs, g_at=1)


@pytest.mark.parametrize(("fmt", "wf"), FORMATS)
@pytest.mark.parametrize("name", ["conv2d_input_bp", "deconv2d_tf"])
def test_an_input_gradient_takes_any_shape_that_fits(name, fmt, wf):
    g, w = normal(2, 3, 4, 4), normal(3, 5, 3, 3)
    expected = data(reference.conv_transpose(g, w, stride=2, padding="same", output_size=(7, 8)), fmt)
    inputs = [np.array(expected.shape, float), weights(w, wf), data(g, fmt)]
    assert_allclose(execute(name, inputs, [3, 3, 2, 2, 0, 0, 1, 1, SAME, fmt, wf])[0], expected)


def test_same_padding_goes_negative_except_in_dilation():
    x, same = np.arange(8.0).reshape(1, 1, 1, 8), [1, 1, 1, 4, 0, 0, 1, 1, SAME]
    one = np.ones((1, 1, 1, 1))
    for name, inputs in [("maxpool2d", [x]), ("conv2d", [x, one]), ("im2col", [x])]:
        assert_array_equal(execute(name, inputs, same)[0].ravel(), [1, 5])
    assert_array_equal(execute("deconv2d", [x[..., 1:3], one], same)[0].ravel(), [0, 1, 0, 0, 0, 2, 0, 0])
    (y,) = execute("dilation2d", [x.reshape(1, 1, 8, 1), 0 * one[0]], [1, 1, 1, 1, 1, 1, 1, 4, 1])
    assert_array_equal(y.ravel(), [0, 4])


@pytest.mark.parametrize("fmt", [0, 1])
@pytest.mark.parametrize(("mode", "padding"), [(VALID, (1, 0)), (SAME, "same"), (CAUSAL, "same")])
def test_pools(mode, padding, fmt):
    x, window = normal(2, 3, 6, 7), {"stride": (2, 1), "padding": padding, "dilation": (1, 2)}
    counted = reference.avg_pool(x, (3, 2), count_include_pad=True, **window)
    for names, extra, expected in [
        (["maxpool2d", "maxpool", "MaxPool", "MaxPool2D"], 0, reference.max_pool(x, (3, 2), **window)),
        (["avgpool2d", "avgpool", "AvgPool", "AvgPool2D"], 0, reference.avg_pool(x, (3, 2), **window)),
        (["avgpool2d"], 1, counted),
        (["avgpool2d"], 2, 6 * counted),
        (["pnormpool2d", "pnormpool", "PnormPool", "PnormPool2D"], 3, reference.lp_pool(x, (3, 2), p=3, **window)),
    ]:
        iargs = [3, 2, 2, 1, 1, 0, 1, 2, mode, extra, fmt]
        for name in names:
            assert_allclose(execute(name, [data(x, fmt)], iargs)[0], data(expected, fmt))
        assert_gradients(names[0], [data(x, fmt)], iargs, [0.0])


@pytest.mark.parametrize("name", ["maxpool3dnew", "avgpool3dnew"])
def test_pools_in_three_dimensions(name):
    x, iargs = normal(1, 2, 4, 5, 3), [2, 3, 2, 1, 2, 1, 1, 1, 0, 1, 1, 1, VALID, 0, 1]
    pool = reference.max_pool if name.startswith("max") else reference.avg_pool
    assert_allclose(
        execute(name, [data(x, 1)], iargs)[0], data(pool(x, (2, 3, 2), stride=(1, 2, 1), padding=(1, 1, 0)), 1)
    )
    assert_gradients(name, [data(x, 1)], iargs)


def test_max_pool_gradient_on_every_pair_of_layouts_into_a_supplied_output():
    x, g = np.random.default_rng(0).integers(-3, 0, (1, 1, 4, 3)).astype(float), normal(1, 1, 4, 3)
    expected = np.zeros_like(x)
    for row, column in np.ndindex(4, 3):
        window = x[0, 0, row : row + 2, column : column + 2]
        down, right = np.unravel_index(window.argmax(), window.shape)
        expected[0, 0, row + down, column + right] += g[0, 0, row, column]
    outputs = itertools.cycle([view for view, _ in layouts(x) if view.flags.writeable])
    for (x_view, x_layout), (g_view, g_layout) in itertools.product(layouts(x), layouts(g)):
        out = next(outputs)
        out[...] = 77
        assert execute("maxpool2d_bp", [x_view, g_view], [2, 2, 1, 1, 0, 0, 1, 1, SAME, 0, 0], outputs=[out])[0] is out
        assert_allclose(out, expected, err_msg=f"x: {x_layout}; g: {g_layout}")


@pytest.mark.parametrize(("windows", "expected"), [(2, [0, 1, 1, 0]), (5, [0, 1, 1, 2])])
def test_a_pooling_gradient_has_as_many_windows_as_it_is_given(windows, expected):
    inputs = [np.arange(4.0).reshape(1, 1, 1, 4), np.ones((1, 1, 1, windows))]
    assert_array_equal(execute("maxpool2d_bp", inputs, [1, 2, 1, 1, 0, 0, 1, 1, VALID, 0])[0].ravel(), expected)


def test_a_norm_of_zeros_passes_no_gradient():
    (dx,) = execute(
        "pnormpool2d_bp", [np.zeros((1, 1, 2, 2)), np.ones((1, 1, 1, 1))], [2, 2, 1, 1, 0, 0, 1, 1, 0, 2], [0]
    )
    assert_array_equal(dx, np.zeros((1, 1, 2, 2)))


def test_argmax_is_an_offset_into_the_example():
    x, iargs = normal(2, 3, 4, 6), [2, 2, 2, 2, 0, 0, 1, 1, VALID]
    y, offsets = execute("max_pool_with_argmax", [x], iargs)
    assert offsets.dtype == np.int64
    assert_array_equal(y, reference.max_pool(x, 2))
    assert_array_equal(np.take_along_axis(x.reshape(2, -1), offsets.reshape(2, -1), 1), y.reshape(2, -1))
    narrow = execute("max_pool_with_argmax", [x], iargs, outputs=[y, np.empty(y.shape, np.int32)])[1]
    assert_array_equal(narrow, offsets)


def test_columns():
    x, iargs = np.array([1.0, 2, 3]).reshape(1, 1, 1, 3), [1, 3, 1, 1, 0, 0, 1, 1, SAME]
    (columns,) = execute("im2col", [x], iargs, [-9])
    assert_array_equal(columns, np.reshape([[-9, 1, 2], [1, 2, 3], [2, 3, -9]], (1, 1, 1, 3, 1, 3)))
    assert_array_equal(execute("col2im", [columns], [1, 1, 0, 1, 1, 3, 1, 1, 5])[0].ravel(), [2, 6, 6])
    assert_gradients("im2col", [normal(2, 2, 4, 5)], [2, 3, 2, 1, 0, 0, 1, 2, SAME])


@pytest.mark.parametrize("factors", [(2, 3), (1, 3, 2)])
@pytest.mark.parametrize("first", [0, 1])
def test_upsampling_has_channels_last_by_default(factors, first):
    name, x = f"upsampling{len(factors)}d", normal(2, 3, *(2, 4, 3)[: len(factors)])
    (y,) = execute(name, [data(x, not first)], [*factors, 1] if first else factors)
    assert_array_equal(y, data(np.kron(x, np.ones(factors)), not first))
    assert_gradients(name, [data(x, not first)], [*factors, first], bp_iargs=[first])


def test_dilation_takes_rates_before_strides():
    x, w = normal(1, 9, 8, 2), normal(2, 3, 2)
    structure = np.moveaxis(w, -1, 0)[:, ::-1, ::-1]
    expected = data(reference.grey_dilation(np.moveaxis(x, -1, 1), structure, stride=(3, 1), dilation=(1, 2)), 1)
    assert_allclose(execute("dilation2d", [x, w], [0, 1, 1, 2, 1, 1, 3, 1, 1])[0], expected)
    assert_allclose(execute("dilation2d", [x, w, [1, 1, 2, 1], [1, 3, 1, 1]], [0])[0], expected)


def test_lrn_has_a_radius_and_the_whole_gradient():
    (y,) = execute("lrn", [np.array([1.0, 2, 2]).reshape(1, 1, 1, 3)], [1], [4, 1, 0.5])
    assert_allclose(y.ravel(), [1 / 3, 2 / 13**0.5, 2 / 12**0.5])
    assert_gradients("lrn", [normal(1, 2, 2, 7)], [2], [1, 0.5, 0.75])


X, W, G2 = normal(1, 2, 4, 4), normal(2, 2, 2, 3), [2, 2, 1, 1, 0, 0, 1, 1, VALID]


@pytest.mark.parametrize(
    ("name", "inputs", "iargs", "message"),
    [
        ("conv2d", [X], G2, "needs the inputs x, w"),
        ("conv2d", [X, W], G2[:8], r"iargs\[8\], the padding mode, is required"),
        ("conv2d", [X, W], [3, *G2[1:]], "state a kernel"),
        ("conv2d", [X, W], [*G2, 1], "has 4 channels"),
        ("conv2d", [X, W], [*G2, 0, 3], "weight format"),
        ("conv2d", [X, W], [*G2[:8], 3], "padding mode"),
        ("conv2d", [X, W, normal(1, 1, 3)], G2, "at most 2 axes"),
        ("conv2d_bp", [X, W, X], G2, "the gradient has shape"),
        ("conv2d_bp", [X, W, X], [0, 0, *G2[2:]], "state a kernel"),
        ("conv3dnew", [X[None], normal(1, 1, 1, 1, 1)], [1] * 12 + [CAUSAL], "CAUSAL"),
        ("conv3dnew", [X[None], normal(1, 1, 1, 1, 1)], [1, 1, 1, 1, 1, -1, 0, 0, 0, 1, 1, -1, SAME], "stride"),
        ("deconv2d_tf", [[1, 2, 9, 9], W, normal(1, 3, 3, 3)], G2, "g has shape"),
        ("avgpool2d", [X], G2, "divisor"),
        ("pnormpool2d", [X], [*G2, 0], "power"),
        ("maxpool2d_bp", [X, X[:, :1]], [*G2, 0], "the gradient has shape"),
        ("upsampling2d_bp", [X, normal(1, 2, 6, 8)], [1], "whole factors"),
    ],
)
def test_refusals_name_the_cause(name, inputs, iargs, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        execute(name, inputs, iargs)
