"""The sampling operators in the forms that ONNX's node tests leave out, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import stridewise as sw

from harness import assert_close
from onnx_models import normal, session

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from stridewise.onnx import load, save  # noqa: E402

X = normal(2, 4, 7, 9)
BOXES, IMAGES = np.float32([[0, 1, 9, 7], [-5, 2.5, 3, 20], [4, 4, 4.5, 4.2]]), np.int64([1, 0, 1])


@pytest.fixture
def check(tmp_path):
    """Loads one node with its first sizes unknown, and saves it again."""

    def run(operator, opset, *arrays, **attributes):
        feeds, helper = {f"in{number}": array for number, array in enumerate(arrays)}, onnx.helper
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), (None, *x.shape[1:]))
            for name, x in feeds.items()
        ]
        y = helper.make_tensor_value_info("y", inputs[0].type.tensor_type.elem_type, None)
        graph = helper.make_graph([helper.make_node(operator, list(feeds), ["y"], **attributes)], "one", inputs, [y])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
        onnx.save(model, tmp_path / "in.onnx")
        (expected,), loaded = session(tmp_path / "in.onnx").run(None, feeds), load(tmp_path / "in.onnx")
        assert_close(loaded.run(feeds)["y"], expected)
        save(loaded, tmp_path / "out.onnx")
        assert_close(session(tmp_path / "out.onnx").run(None, feeds)[0], expected)

    return run


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("opset", "mode", "rank"), [(16, "bilinear", 2), (16, "bicubic", 2), (20, "nearest", 3)])
def test_grid_sample(check, opset, mode, rank, padding_mode):
    x, grid = X.reshape(2, *[2] * (rank - 2), -1, 7, 9), normal(2, *[4] * rank, rank)
    for align_corners in 0, 1:
        check("GridSample", opset, x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@pytest.mark.parametrize(("opset", "mode", "samples"), list(itertools.product([10, 16], ["avg", "max"], [0, 2])))
def test_roi_align(check, opset, mode, samples):
    bins = {"output_height": 2, "output_width": 3, "spatial_scale": 0.7}
    check("RoiAlign", opset, X, BOXES, IMAGES, mode=mode, sampling_ratio=samples, **bins)


def test_deform_conv(check):
    window = {"strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2], "group": 2, "offset_group": 4}
    check("DeformConv", 19, X, normal(6, 2, 3, 2), normal(2, 48, 4, 8), normal(6), normal(2, 24, 4, 8), **window)


def test_max_roi_pool(check):
    check("MaxRoiPool", 13, X, np.c_[IMAGES, BOXES].astype("f"), pooled_shape=[2, 3], spatial_scale=0.7)


@pytest.mark.parametrize(
    ("options", "attributes", "extra"),
    [
        ({"size": (5, 5), "fit": "not_larger"}, {"keep_aspect_ratio_policy": "not_larger"}, None),
        (
            {"size": (5, 5), "region": [(0.25, 1.25), (0.125, 0.75)], "fill": 7},
            {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0},
            np.float32([0.25, 0.125, 1.25, 0.75]),
        ),
    ],
)
def test_the_public_resize_has_the_operator_s_options(options, attributes, extra):
    from onnx.reference import ReferenceEvaluator

    feeds = {"x": X, "sizes": np.int64(options["size"])} | ({} if extra is None else {"roi": extra})
    names = ["x", "roi" * ("roi" in feeds), "", "sizes"]
    node = onnx.helper.make_node("Resize", names, ["y"], mode="linear", axes=[2, 3], **attributes)
    assert_close(sw.resize(X, **options), ReferenceEvaluator(node).run(None, feeds)[0])
