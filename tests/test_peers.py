"""The window ops against PyTorch and SciPy, whose meanings they borrow. This also checks the reference's reading."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

import stridewise as sw

X = np.random.default_rng(0).standard_normal((2, 6, 9, 11))
W = np.random.default_rng(1).standard_normal((6, 3, 3, 2))
WINDOW = {"stride": (2, 3), "padding": 1}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            lambda x: sw.conv(x, W, dilation=2, groups=2, **WINDOW),
            lambda nn, x: nn.conv2d(x, x.new_tensor(W), dilation=2, groups=2, **WINDOW),
        ),
        (
            lambda x: sw.conv_transpose(x, W, output_padding=(1, 2), groups=3, **WINDOW),
            lambda nn, x: nn.conv_transpose2d(x, x.new_tensor(W), output_padding=(1, 2), groups=3, **WINDOW),
        ),
        (
            lambda x: sw.max_pool(x, 3, ceil_mode=True, **WINDOW),
            lambda nn, x: nn.max_pool2d(x, 3, ceil_mode=True, **WINDOW),
        ),
        (
            lambda x: sw.avg_pool(x, 4, ceil_mode=True, count_include_pad=True, **WINDOW),
            lambda nn, x: nn.avg_pool2d(x, 4, ceil_mode=True, **WINDOW),
        ),
        (lambda x: sw.lp_pool(x, 2), lambda nn, x: nn.lp_pool2d(x, 2, 2)),
        (lambda x: sw.adaptive_avg_pool(x, (4, 13)), lambda nn, x: nn.adaptive_avg_pool2d(x, (4, 13))),
        (lambda x: sw.adaptive_max_pool(x, (4, 13)), lambda nn, x: nn.adaptive_max_pool2d(x, (4, 13))),
        (lambda x: sw.upsample(x, (2, 3)), lambda nn, x: nn.interpolate(x, (18, 33))),
        (lambda x: sw.upsample(x, (2, 3), mode="linear"), lambda nn, x: nn.interpolate(x, (18, 33), mode="bilinear")),
        (lambda x: sw.im2col(x, (2, 3), **WINDOW).reshape(2, 36, -1), lambda nn, x: nn.unfold(x, (2, 3), **WINDOW)),
        (lambda x: sw.local_response_norm(x, 3, alpha=2), lambda nn, x: nn.local_response_norm(x, 3, alpha=2)),
    ],
)
def test_values_and_gradients_match_pytorch(ours, theirs):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    expected = theirs(torch.nn.functional, x)
    y, pullback = sw.vjp(ours, X)
    dy = np.random.default_rng(2).standard_normal(y.shape)
    assert_allclose(y, expected.detach(), atol=1e-12)
    assert_allclose(pullback(dy)[0], torch.autograd.grad(expected, x, torch.tensor(dy))[0], atol=1e-12)


@pytest.mark.parametrize(
    ("ours", "theirs", "outside"),
    [(sw.grey_dilation, ndimage.grey_dilation, -np.inf), (sw.grey_erosion, ndimage.grey_erosion, np.inf)],
)
def test_morphology_matches_scipy(ours, theirs, outside):
    structure = np.random.default_rng(3).standard_normal((6, 3, 5))
    y = ours(X, structure, padding="same")
    for channel in range(6):
        expected = theirs(X[1, channel], structure=structure[channel], mode="constant", cval=outside)
        assert_allclose(y[1, channel], expected)
