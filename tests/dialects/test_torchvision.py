"""The torchvision dialect, against the plain references."""

import numpy as np
import pytest
import sampling_reference as reference
from numpy.testing import assert_allclose

from stridewise.dialects import torchvision

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 4, 7, 9))
ROIS = np.array([[0, 1.2, 0.3, 12.1, 9.6], [0, -3, 2.2, 4.4, 20], [1, 4.1, 4.2, 4.6, 8.7]])


@pytest.mark.parametrize("boxes", [ROIS, [ROIS[:2, 1:], ROIS[2:, 1:]]], ids=["rows", "a list"])
def test_regions(boxes):
    assert_allclose(torchvision.roi_pool(X, boxes, (2, 4), 0.5), reference.roi_pool(X, ROIS, (2, 4), 0.5))
    assert_allclose(torchvision.roi_align(X, boxes, (2, 3), 0.5), reference.roi_align(X, ROIS, (2, 3), 0.5))
    expected = reference.roi_align(X, ROIS, (2, 2), sampling_ratio=2, aligned=True)
    assert_allclose(torchvision.roi_align(X, boxes, 2, 1.0, 2, True), expected)


def test_the_shapes_decide_the_groups_of_a_deformable_convolution():
    *arrays, mask = map(RNG.standard_normal, [(2, 24, 4, 5), (6, 2, 2, 3), 6, (2, 12, 4, 5)])
    window = {"stride": (2, 2), "padding": (1, 2), "dilation": (2, 2)}
    expected = reference.deform_conv(X, *arrays, mask, **window, groups=2, channels_last=False)
    assert_allclose(torchvision.deform_conv2d(X, *arrays, *window.values(), mask), expected)


def test_suppression_keeps_an_overlap_at_the_threshold():
    boxes, scores = np.array([[0, 0, 1, 2.0], [0, 0, 1, 1.5], [5, 5, 6, 6]]), np.array([3, 4, 1.0])
    assert torchvision.nms(boxes, scores, 0.7).tolist() == [1, 2]
    assert torchvision.nms(boxes, scores, 0.75).tolist() == [1, 0, 2]
