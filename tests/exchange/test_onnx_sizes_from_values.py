"""Models whose data decide sizes: one graph serves all values, and agrees with ONNX Runtime, as its export does."""

import numpy as np
import pytest

import stridewise as sw

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

X = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4)

# The body, the type of the input v, and some values of it.
MODELS = [
    ("y = Reshape (x, v)", "int64[2]", [[4, 6], [-1, 3], [0, -1]]),
    ("y = Expand (x, v)", "int64[4]", [[3, 1, 1, 1], [1, 2, 3, 4]]),
    ("y = Tile (x, v)", "int64[4]", [[1, 2, 1, 3], [1, 0, 1, 1]]),
    ("s, e = Split <num_outputs = 2> (v) y = Slice (x, s, e, last)", "int64[2]", [[1, 2**63 - 1], [-3, -1], [3, 1]]),
    ("y = Pad (x, v, , last)", "int64[2]", [[1, 2], [-1, 0]]),
    ("y, z = Split <axis = 3> (x, v)", "int64[2]", [[1, 3], [4, 0]]),
    ("y = ConstantOfShape (v)", "int64[2]", [[2, 3], [0, 1]]),
    ('y = Resize <mode = "linear"> (x, , v)', "float[4]", [[1, 1, 2, 1.5], [1, 1, 0.7, 3.3]]),
    ("y = Resize (x, , , v)", "int64[4]", [[1, 2, 5, 7], [1, 2, 2, 4]]),
    ("y, i = TopK (x, v)", "int64[1]", [[1], [3]]),
    *(
        (f"a = Gather (v, zero) b = Gather (v, one) c = Gather (v, two) r = Range (a, b, c) {tail}", declared, values)
        for tail, declared, values in [
            ("y = Identity (r)", "float[3]", [[0.5, 3, 0.25], [2, -1, -0.75], [1, 0, 1]]),
            ("y = Cast <to = 1> (r)", "int32[3]", [[1, 8, 3], [5, -2, -2], [1, 1, 1]]),
        ]
    ),
]


def parsed(body, declared):
    return onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 19]> model (float[1, 2, 3, 4] x, {declared} v) => (float[] y)
        <int64[1] last = {{-1}}, int64 zero = {{0}}, int64 one = {{1}}, int64 two = {{2}}> {{ {body} }}"""
    )


@pytest.mark.parametrize(("body", "declared", "values"), MODELS)
def test_values_decide_sizes(body, declared, values, tmp_path):
    model, dtype = parsed(body, declared), declared.partition("[")[0].replace("float", "float32")
    graph = sw.onnx.load(model)
    sw.onnx.save(graph, tmp_path / "copy.onnx")
    original, copy = map(onnxruntime.InferenceSession, (model.SerializeToString(), tmp_path / "copy.onnx"))
    for value in values:
        feeds = {"x": X, "v": np.array(value, dtype)}
        (want,) = original.run(None, feeds)
        np.testing.assert_allclose(graph.run(feeds)["y"], want, atol=1e-4, strict=True)
        np.testing.assert_allclose(copy.run(None, feeds)[0], want, atol=1e-4, strict=True)


def test_the_entries_of_a_shape_that_no_value_decides_stay_known():
    body = "s = Shape <start = 1> (x) n = Cast <to = 7> (v) t = Concat <axis = 0> (n, s) y = Expand (x, t)"
    assert sw.onnx.load(parsed(body, "float[1]"))["y"].shape[1:] == (2, 3, 4)


def test_the_back_end_builds_one_graph():
    prepared = sw.onnx.Backend.prepare(parsed("y = Reshape (x, v)", "int64[2]"))
    assert [prepared.run([X, [n, -1]]).y.shape for n in (1, 2, 3)] == [(1, 24), (2, 12), (3, 8)]
    assert prepared._graph.cache_info().misses == 1


@pytest.mark.parametrize("scale", [np.nan, -1, 1e30])
def test_an_impossible_scale_is_refused(scale):
    graph = sw.onnx.load(parsed("y = Resize (x, , v)", "float[4]"))
    with pytest.raises(ValueError, match="'v', which must also be below"):
        graph.run({"x": X, "v": [1, 1, 1, scale]})
