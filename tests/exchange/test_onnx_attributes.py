"""Random attributes, and the meanings that changed between opsets, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import stridewise as sw
from stridewise.testing import validate

from harness import assert_close
from onnx_models import normal, onnx, parsed, session

pytest.importorskip("onnxruntime")

from stridewise.onnx import load, save

few = settings(max_examples=25)


def one_node(operator, x, *arrays, opset=19, outputs=("y",), **attributes):
    """A model of one node, whose input `x` has unknown sizes but for its channels. An array of None is left out."""
    names = ["" if array is None else f"a{number}" for number, array in enumerate(arrays)]
    shape = [x.shape[1] if axis == 1 else f"n{axis}" for axis in range(x.ndim)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(operator, ["x", *names], outputs, **attributes)],
        operator,
        [onnx.helper.make_tensor_value_info("x", onnx.helper.np_dtype_to_tensor_dtype(x.dtype), shape)],
        [onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(np.asarray(a), name) for a, name in zip(arrays, names, strict=True) if name],
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=9)


@pytest.fixture(scope="module")
def agree(tmp_path_factory):
    """Checks a model with unknown and with fixed sizes, and again after saving."""
    path = tmp_path_factory.mktemp("onnx") / "saved.onnx"

    def check(model, x):
        expected = session(model).run(None, {"x": x})
        for graph in (load(model), load(model, shapes={"x": x.shape})):
            save(graph, path)
            for results in (graph.run({"x": x}).values(), session(path).run(None, {"x": x})):
                for got, want in zip(results, expected, strict=True):
                    assert got.dtype == want.dtype
                    assert_close(got, want)

    return check


@st.composite
def windows(draw):
    """An input with four channels, and the attributes of a window that fits it."""
    rank = draw(st.integers(1, 3))

    def per_axis(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel = per_axis(1, 3)
    attributes = {"kernel_shape": kernel, "strides": per_axis(1, 3)}
    word = draw(st.sampled_from(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if word == "NOTSET":
        attributes["pads"] = [draw(st.integers(0, size - 1)) for size in kernel * 2]
    if not word.startswith("SAME"):  # ONNX Runtime has no dilation with these.
        attributes["dilations"] = per_axis(1, 2)
    return normal(2, 4, *per_axis(5, 8)), {**attributes, "auto_pad": word}


def reaches_every_cell(attributes):
    return all(k >= s for k, s in zip(attributes["kernel_shape"], attributes["strides"], strict=True))


@few
@given(windows(), st.sampled_from([1, 2, 4]))
def test_conv(agree, window, group):
    x, attributes = window
    w = normal(8, 4 // group, *attributes["kernel_shape"])
    agree(one_node("Conv", x, w, normal(8), group=group, **attributes), x)


@few
@given(windows(), st.sampled_from([1, 2]), st.data())
def test_conv_transpose(agree, window, group, data):
    x, attributes = window
    attributes["output_padding"] = [data.draw(st.integers(0, stride - 1)) for stride in attributes["strides"]]
    if attributes["auto_pad"].startswith("SAME"):
        assume(reaches_every_cell(attributes))  # Otherwise ONNX Runtime's result is shorter than the spec's.
    if attributes["auto_pad"] != "VALID" and data.draw(st.booleans()):
        axes = zip(x.shape[2:], attributes["strides"], strict=True)
        attributes["output_shape"] = [(size - 1) * stride + data.draw(st.integers(-1, 1)) for size, stride in axes]
    w = normal(4, 3, *attributes["kernel_shape"])
    agree(one_node("ConvTranspose", x, w, normal(3 * group), group=group, **attributes), x)


@few
@given(windows(), st.integers(0, 1), st.integers(0, 1))
@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool", "LpPool"])
def test_pools(agree, operator, window, ceil_mode, choice):
    x, attributes = window
    if attributes["auto_pad"].startswith("SAME"):
        assume(reaches_every_cell(attributes))  # Otherwise ONNX Runtime pads by a negative amount.
    own = {
        "MaxPool": {"storage_order": choice, "outputs": ("y", "indices")},
        "AveragePool": {"count_include_pad": choice},
        "LpPool": {"p": 1 + 2 * choice},
    }
    agree(one_node(operator, x, opset=22, ceil_mode=ceil_mode, **own[operator], **attributes), x)


@few
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric"]),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    st.lists(st.sampled_from([0.25, 0.5, 1, 1.25, 2, 4]), min_size=2, max_size=2),
    st.booleans(),
)
@example("cubic", "half_pixel", "floor", [2, 0.5], True)
def test_resize(agree, mode, coordinates, rounding, scales, by_size):
    x = normal(2, 3, 8, 16 if by_size else 9)
    target = np.array([1, 1, *scales], np.float32)
    arrays = (None, None, (target * x.shape).astype(np.int64)) if by_size else (None, target)
    agree(
        one_node("Resize", x, *arrays, mode=mode, coordinate_transformation_mode=coordinates, nearest_mode=rounding), x
    )


@pytest.mark.parametrize("scales", [(1 / 3, 0.8), (0.1, 1.4), (1.2, 0.7)])
@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel"])
def test_nearest_cells_under_scales_that_float32_rounds(agree, coordinates, rounding, scales):
    x, target = normal(1, 1, 30, 40), np.array([1, 1, *scales], np.float32)
    agree(one_node("Resize", x, None, target, coordinate_transformation_mode=coordinates, nearest_mode=rounding), x)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_a_scale_that_gives_a_whole_size_only_in_float32(agree, mode):
    x = normal(1, 2, 9, 40)
    agree(one_node("Resize", x, None, np.array([1, 1, 1.5, 0.7], np.float32), mode=mode), x)


X = normal(2, 4, 5, 6)
F = np.float32

VERSIONED = [
    ("Softmax", 11, (), {}),
    ("Softmax", 12, (), {"axis": -2}),
    ("Softmax", 13, (), {"axis": 1}),
    ("LogSoftmax", 9, (), {"axis": 2}),
    ("Upsample", 9, (F([1, 1, 2, 1.5]),), {}),
    ("Upsample", 9, (F([1, 1, 2, 1.5]),), {"mode": "linear"}),
    ("Resize", 10, (F([1, 1, 0.6, 1.5]),), {}),
    ("Resize", 10, (F([1, 1, 0.6, 0.7]),), {}),
    ("Resize", 10, (F([1, 1, 0.6, 2]),), {"mode": "linear"}),
    ("Resize", 11, (F([]), F([]), [2, 4, 7, 3]), {"mode": "linear"}),
    (
        "Resize",
        13,
        (F([0, 0, 0.2, -0.5, 1, 1, 0.8, 1]), None, [2, 4, 3, 5]),
        {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0},
    ),
    ("Resize", 18, (None, F([0.5, 0.7])), {"mode": "linear", "antialias": 1, "axes": [2, 3]}),
    ("Pad", 9, (), {"pads": [0, 0, 1, 2, 0, 1, 0, 3], "value": 1.5}),
    ("Pad", 11, ([0, 0, -1, 2, 0, 0, 2, -3], F(2)), {}),
    ("Pad", 13, ([0, 0, -1, 2, 0, 0, 2, -1],), {"mode": "reflect"}),
    ("Pad", 19, ([1, 2, 3, 0], None, [-1, 2]), {"mode": "wrap"}),
    ("Clip", 9, (), {"min": -0.5}),
    ("Clip", 11, (None, F(0.5)), {}),
    ("Slice", 9, (), {"starts": [1, -3], "ends": [1000, -1], "axes": [3, 2]}),
    ("Slice", 10, ([-1, -9], [-(2**63), -20], [2, 3], [-2, -1]), {}),
    ("ReduceSum", 11, (), {"axes": [1, -1], "keepdims": 0}),
    ("ReduceSum", 13, (), {"noop_with_empty_axes": 1}),
    ("ReduceMean", 17, (), {}),
    ("ReduceMax", 18, ([0, 2],), {}),
    ("Unsqueeze", 11, (), {"axes": [-1, 0]}),
    ("Split", 11, (), {"axis": 1, "split": [1, 3], "outputs": ("y", "z")}),
    ("Split", 13, (), {"axis": 3, "outputs": ("y", "z")}),
    ("Dropout", 9, (), {"ratio": 0.3}),
    ("GlobalLpPool", 9, (), {"p": 3}),
    ("LRN", 9, (), {"size": 3, "alpha": 0.5}),
    ("GroupNormalization", 21, (normal(4), normal(4, seed=1)), {"num_groups": 2}),
    ("InstanceNormalization", 9, (normal(4), normal(4, seed=1)), {}),
    ("PRelu", 9, (normal(4, 1, 1),), {}),
    ("DepthToSpace", 11, (), {"blocksize": 2, "mode": "CRD"}),
    *((name, 20, (), {}) for name in ("Elu", "Selu", "Celu", "Mish", "Softplus", "HardSigmoid", "HardSwish", "Gelu")),
]


@pytest.mark.parametrize(
    ("operator", "opset", "arrays", "attributes"), VERSIONED, ids=[f"{c[0]}-{c[1]}" for c in VERSIONED]
)
def test_each_opset_has_its_own_meaning_and_a_gradient(agree, operator, opset, arrays, attributes):
    model = one_node(operator, X, *arrays, opset=opset, **attributes)
    agree(model, X)
    validate(load(model), {"x": X})


def test_unpooling_undoes_pooling_in_every_channel(agree):
    model = parsed(
        """(float[n, 4, h, w] x) => (float[n, 4, h, w] y) {
            pooled, indices = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
            shape = Shape (x)
            y = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (pooled, indices, shape)
        }"""
    )
    agree(model, X)
    assert_close(load(model).run({"x": X})["y"], sw.max_unpool(*sw.max_pool(X, 2, return_indices=True), X.shape[2:]))
    validate(load(model), {"x": X})
