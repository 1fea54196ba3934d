"""The sampling ops against PyTorch. `exchange/test_onnx_sampling.py` has those that PyTorch lacks."""

import itertools

import numpy as np
import pytest

import stridewise as sw
from stridewise.ops.sampling.grids import padding_mode_named

from harness import assert_close

torch = pytest.importorskip("torch")
F = torch.nn.functional
RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 12, 9, 11))


def assert_same(ours, theirs, *arrays):
    """Values and gradients."""
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    (y, pullback), expected = sw.vjp(ours, *arrays), theirs(*tensors)
    assert_close(y, expected.detach())
    dy = RNG.standard_normal(y.shape)
    for gradient, right in zip(pullback(dy), torch.autograd.grad(expected, tensors, torch.tensor(dy)), strict=True):
        assert_close(gradient, right)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [*itertools.product(["nearest", "bilinear"], [2, 3]), ("bicubic", 2)])
def test_grid_sample(mode, rank, padding, align_corners):
    options = {"mode": mode.removeprefix("bi"), "padding_mode": padding_mode_named("test", padding, align_corners)}
    assert_same(
        lambda x, grid: sw.grid_sample(x, grid, align_corners=align_corners, **options),
        lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners),
        X.reshape(2, 3, *[4] * (rank - 2), -1, 11),
        RNG.standard_normal((2, *[5] * rank, rank)) * 1.5,
    )


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(3, 5), (2, 1, 4)])
def test_affine_grid(size, align_corners):
    assert_same(
        lambda theta: sw.affine_grid(theta, size, align_corners=align_corners),
        lambda theta: F.affine_grid(theta, (2, 1, *size), align_corners),
        RNG.standard_normal((2, len(size), len(size) + 1)),
    )


@pytest.mark.parametrize("size", [(4, 5), (20, 17), (9, 3)])
def test_lanczos_is_pillow_s(size):
    image = pytest.importorskip("PIL.Image")
    x = X[0, 0].astype(np.float32)
    expected = image.fromarray(x).resize(size[::-1], image.Resampling.LANCZOS)
    assert_close(sw.resize(x, size, axes=(0, 1), mode="lanczos3", antialias=True, exclude_outside=True), expected)


@pytest.mark.parametrize("size", [(4, 5), (20, 17), (9, 1)])
def test_an_area_is_a_mean_of_repeated_cells(size):
    fine = X.repeat(size[0], 2).repeat(size[1], 3).reshape(2, 12, size[0], 9, size[1], 11)
    assert_close(sw.resize(X, size, mode="area"), fine.mean(axis=(3, 5)))


@pytest.mark.parametrize(("mode", "side"), [("mitchell", 1 / 16), ("gaussian", np.exp(-2))])
def test_a_smoothing_filter_blurs_at_the_same_size(mode, side):
    y = sw.resize(np.eye(5)[2], 5, axes=0, mode=mode)
    assert_close(y, np.array([0, side, 1, side, 0]) / (1 + 2 * side))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"scale": (0.6, 1.7)}, {"scale_factor": (0.6, 1.7), "mode": "bilinear"}),
        ({"size": (4, 17), "mode": "nearest"}, {"size": (4, 17), "mode": "nearest-exact"}),
        (
            {"size": (4, 5), "mode": "cubic", "antialias": True, "cubic_coefficient": -0.5, "exclude_outside": True},
            {"size": (4, 5), "mode": "bicubic", "antialias": True},
        ),
    ],
)
def test_resize(ours, theirs):
    assert_same(lambda x: sw.resize(x, **ours), lambda x: F.interpolate(x, **theirs), X)
