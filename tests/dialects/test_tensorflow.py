"""The tensorflow dialect, against answers worked out by hand and the plain reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.dialects import tensorflow as nn

import reference

ROW = np.arange(1.0, 7).reshape(1, 6, 1)
IMAGE = np.random.default_rng(0).standard_normal((2, 6, 7, 4))
ONES = [1, 1, 1, 1]


def filters(*shape):
    return np.random.default_rng(1).standard_normal(shape)


def test_same_padding_is_all_after_when_it_is_one_cell():
    assert_array_equal(nn.conv1d(ROW, np.ones((3, 1, 1)), 2, "SAME").ravel(), [6, 12, 11])
    assert_array_equal(nn.avg_pool(ROW, 3, 2, "SAME").ravel(), [2, 4, 5.5])


def test_same_padding_is_never_negative():
    assert_array_equal(nn.max_pool(np.arange(8.0).reshape(1, 8, 1), 1, 4, "SAME").ravel(), [0, 4])


def test_lists_and_pairs_follow_the_data_format_and_shapes_decide_the_groups():
    w, x = filters(3, 2, 2, 6), np.moveaxis(IMAGE, -1, 1)
    expected = reference.conv(x, w.transpose(3, 2, 0, 1), stride=(2, 1), padding=((0, 2), (1, 0)), groups=2)
    assert_allclose(nn.conv2d(x, w, [1, 1, 2, 1], [[0, 0], [0, 0], [0, 2], [1, 0]], "NCHW"), expected)
    y = nn.conv2d(IMAGE[:, None], w, [1, 2, 1, 1], [[0, 0], [0, 2], [1, 0], [0, 0]], name="ignored")
    assert_allclose(y, np.moveaxis(expected, 1, -1)[:, None])


def test_depthwise_channels_are_c_times_m_plus_m():
    x, w = np.array([1.0, 10]).reshape(1, 1, 1, 2), np.array([[1.0, 2], [3, 4]]).reshape(1, 1, 2, 2)
    assert_array_equal(nn.depthwise_conv2d(x, w, ONES, "VALID").ravel(), [1, 2, 30, 40])
    assert nn.separable_conv2d(x, w, np.ones((1, 1, 4, 1)), ONES, "VALID").item() == 73


@pytest.mark.parametrize("padding", ["SAME", "VALID", [[0, 0], [2, 1], [0, 1], [0, 0]]])
def test_the_transpose_is_the_input_gradient(padding):
    w = filters(3, 2, 4, 5)
    y, pullback = sw.vjp(lambda x: nn.conv2d(x, w, 2, padding), IMAGE)
    assert_allclose(nn.conv2d_transpose(y, w, np.array(IMAGE.shape), 2, padding), pullback(y)[0])


def test_dilation_is_not_flipped_and_erosion_is():
    x, w = np.array([0.0, 0, 5]).reshape(1, 1, 3, 1), np.array([1.0, 2]).reshape(1, 2, 1)
    assert_array_equal(nn.dilation2d(x, w, ONES, "VALID", "NHWC", ONES).ravel(), [2, 7])
    assert_array_equal(nn.erosion2d(x, w, ONES, "SAME", "NHWC", ONES).ravel(), [-2, -2, 3])


def test_response_normalisation_does_not_divide_alpha():
    y = nn.local_response_normalization(np.array([1.0, 2, 2]).reshape(1, 1, 1, 3), 1, 4, 1, 0.5)
    assert_allclose(y.ravel(), [1 / 3, 2 / 13**0.5, 2 / 12**0.5])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.conv2d(IMAGE, filters(1, 1, 4, 1), 1, "same"), "'VALID', 'SAME'"),
        (lambda: nn.conv2d(IMAGE, filters(1, 1, 3, 1), 1, "SAME"), "4 channels"),
        (lambda: nn.conv2d(IMAGE, filters(1, 1, 4, 1), [1, 1, 2, 2], "SAME"), "1 for the batch and the channels"),
        (lambda: nn.conv2d(IMAGE, filters(1, 1, 4, 1), [1, 1, 1], "SAME"), "1, 2 or 4 entries"),
        (lambda: nn.conv2d(IMAGE, filters(1, 1, 4, 1), 1, 1), "pairs"),
        (lambda: nn.conv2d(IMAGE, filters(1, 1, 4, 1), 1, [[0, 0], [0, 0], [0, 0], [0, 1]]), "0 for the batch"),
        (lambda: nn.conv2d(IMAGE, filters(1, 1, 4, 1), 1, "SAME", "NWC"), "data_format"),
        (lambda: nn.conv1d(ROW, filters(1, 1, 1), 1, [[0, 0], [1, 1], [0, 0]]), "'VALID' or 'SAME'"),
        (lambda: nn.conv3d(IMAGE[None], filters(1, 1, 1, 4, 1), 1, "SAME"), "list of 5"),
        (lambda: nn.depthwise_conv2d(IMAGE, filters(1, 1, 2, 1), ONES, "SAME"), "filter has shape"),
        (lambda: nn.separable_conv2d(IMAGE, filters(1, 1, 4, 2), filters(1, 1, 4, 2), ONES, "SAME"), "pointwise"),
        (lambda: nn.conv2d_transpose(IMAGE, filters(1, 1, 1, 4), [2, 13, 14, 1], 2), "input has shape"),
        (lambda: nn.max_pool(ROW, 2, 1, [[0, 0], [2, 0], [0, 0]]), "below ksize"),
        (lambda: nn.avg_pool(ROW[0], 2, 1, "SAME"), "3, 4 or 5"),
        (lambda: nn.dilation2d(IMAGE, filters(1, 1, 4), ONES, "SAME", "NCHW", ONES), "'NHWC'"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(("data_format", "shape"), [("NHWC", (1, 3, 1)), ("NCHW", (1, 1, 3))])
def test_conv1d_takes_the_two_dimensional_spellings(data_format, shape):
    y = nn.conv1d(np.arange(3.0).reshape(shape), np.ones((2, 1, 1)), 1, "SAME", data_format)
    assert_array_equal(y, np.reshape([1, 3, 2], shape))
