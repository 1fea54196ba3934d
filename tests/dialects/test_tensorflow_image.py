"""`tf.image`: answers worked out by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.dialects.tensorflow import image

ROW = np.array([0, 8, 4, 12], np.uint8).reshape(1, 1, 4, 1)


@pytest.mark.parametrize(
    ("width", "options", "expected"),
    [
        (8, {}, [0, 2, 6, 7, 5, 6, 10, 12]),
        (2, {}, [4, 8]),
        (2, {"antialias": True}, [4, 8]),
        (3, {"method": "area"}, [2, 6, 10]),
        (2, {"method": "bicubic"}, [4, 8]),
        (1, {"method": "bicubic"}, [6]),
    ],
)
def test_resize_gives_float32(width, options, expected):
    y = image.resize(ROW[0], [1, width], **options)
    assert_allclose(y, np.float32(expected).reshape(1, width, 1), rtol=1e-6, strict=True)


def test_nearest_keeps_the_type_and_every_digit():
    x = ROW.astype(np.int64) + 2**60
    assert_array_equal(image.resize(x, [1, 3], "nearest"), x[:, :, [0, 2, 3]], strict=True)


def test_the_aspect_ratio_rounds_a_tie_to_even():
    assert image.resize(np.ones((10, 4, 1)), [100, 1], preserve_aspect_ratio=True).shape == (2, 1, 1)


def test_patches_have_the_channels_innermost():
    x = np.arange(1, 7, dtype=np.int32).reshape(1, 1, 3, 2)
    patches = image.extract_patches(x, [1, 1, 2, 1], [1, 1, 2, 1], [1, 1, 1, 1], "SAME")
    assert_array_equal(patches, np.int32([[[[1, 2, 3, 4], [5, 6, 0, 0]]]]), strict=True)


def test_crops_stay_within_their_own_image():
    x = np.concatenate([ROW, np.full(ROW.shape, np.nan), 2 * ROW])
    boxes = np.array([[0, 0, 1, 1], [1, 1.5, 1, 0.5]])
    crops = image.crop_and_resize(x, boxes, [0, 2], [1, 3], extrapolation_value=-1)
    assert_array_equal(crops, np.float32([[0, 6, 12], [-1, 24, 12]]).reshape(2, 1, 3, 1), strict=True)
    assert image.crop_and_resize(x, boxes[:1], [0], [1, 3], "nearest").ravel().tolist() == [0, 4, 12]
    by_boxes = sw.grad(lambda boxes: image.crop_and_resize(x, boxes, [0], [1, 1]).sum())(boxes[:1])
    assert by_boxes.tolist() == [[0, -6, 0, -6]]
    with pytest.raises(IndexError, match="3"):
        image.crop_and_resize(x, boxes, [0, 3], [1, 3])


def test_suppression():
    boxes, scores = np.array([[0, 0, 1, 2.0], [0, 0, 1, 1.5], [0, 1, 1, 3], [5, 5, 6, 6]]), np.array([3, 4, 2, 1.0])
    assert_array_equal(image.non_max_suppression(boxes, scores, 9), np.int32([1, 2, 3]), strict=True)
    assert image.non_max_suppression(boxes, scores, 9, 0.75, 1).tolist() == [1, 0, 2]
    assert image.non_max_suppression(boxes, scores, 1).tolist() == [1]
