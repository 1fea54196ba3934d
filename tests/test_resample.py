"""The conventions of `Resample` that `upsample` does not reach."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from stridewise.ops.window.resample import Resample
from stridewise.testing import check_gradients

X = np.random.default_rng(0).standard_normal((2, 3, 7, 8))
ONNX_COORDINATES = {
    "half_pixel": "half_pixel",
    "half_pixel_symmetric": "half_pixel_symmetric",
    "half_pixel_or_first": "pytorch_half_pixel",
    "align_corners": "align_corners",
    "asymmetric": "asymmetric",
}
ONNX_ROUNDINGS = {"half_down": "round_prefer_floor", "half_up": "round_prefer_ceil", "floor": "floor", "ceil": "ceil"}
FILTERS = [{"mode": "nearest", "rounding": rounding} for rounding in ONNX_ROUNDINGS] + [
    {"mode": mode, "antialias": antialias, "exclude_outside": exclude}
    for mode, antialias, exclude in itertools.product(["linear", "cubic"], [False, True], [False, True])
]


@pytest.mark.parametrize("coordinates", ONNX_COORDINATES)
@pytest.mark.parametrize("options", FILTERS, ids=lambda options: "-".join(map(str, options.values())))
def test_conventions_match_the_reference_of_onnx(coordinates, options):
    onnx = pytest.importorskip("onnx")
    from onnx.reference import ReferenceEvaluator

    op = Resample((2, 3), (4, 14), coordinates=coordinates, scale=(0.625, 1.75), **options)
    node = onnx.helper.make_node(
        "Resize",
        ["x", "", "scales"],
        ["y"],
        mode=op.mode,
        coordinate_transformation_mode=ONNX_COORDINATES[coordinates],
        nearest_mode=ONNX_ROUNDINGS[op.rounding],
        antialias=int(op.antialias),
        exclude_outside=int(op.exclude_outside),
    )
    x = X[:1, :1]
    (expected,) = ReferenceEvaluator(node).run(None, {"x": x, "scales": np.array([1, 1, *op.scale])})
    assert_allclose(op(x), expected, atol=1e-5)


@pytest.mark.parametrize("options", FILTERS)
@pytest.mark.parametrize(("axes", "size"), [((2, 3), (3, 13)), ((3, 0), (1, 5)), ((0, 2), (4, 21))])
def test_the_adjoint(options, axes, size):
    assert check_gradients(Resample(axes, size, **options), X, order=2).kinks == 0


def test_unshifted_half_pixels_fall_half_a_cell_later():
    y = Resample((0,), (2,), "linear", "half_pixel_unshifted")(np.arange(6.0))
    assert y.tolist() == [1.5, 4.5]


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (Resample((4,), (3,)), "cannot give axes"),
        (Resample((2, 2), (3, 3)), "cannot give axes"),
        (Resample((2,), (3,), coordinates="centre"), "coordinates must be one of"),
    ],
)
def test_bad_attributes_are_refused(op, message):
    with pytest.raises(ValueError, match=message):
        op(X)


def test_a_region_crops_and_gives_zero_outside():
    op = Resample((0,), (4,), "linear", region=((0.25, 1.375),))
    assert op(np.arange(5.0)).tolist() == [1, 2.5, 4, 0]
    assert Resample((0,), (1,), "linear", region=((0.25, 0.5),))(np.arange(5.0)).tolist() == [1.5]
    assert check_gradients(op, X[0, 0], order=2).kinks == 0


def test_an_axis_that_shrinks_to_one_cell_makes_the_next_the_innermost():
    x = np.arange(16 * 275.0).reshape(1, 16, 5, 5, 11)
    y = Resample((2, 3, 4), (2, 1, 1), "nearest", "asymmetric", "floor")(x)
    np.testing.assert_array_equal(y, x[:, :, :3:2, :1, :1])
