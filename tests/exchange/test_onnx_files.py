"""Files that ONNX Runtime runs, and files that are wrong in ways that must show at load."""

import copy
import traceback

import numpy as np
import pytest

import stridewise as sw

from harness import assert_close
from onnx_models import normal, onnx, parsed, session

pytest.importorskip("onnx")

from stridewise.onnx import Backend, load, save

F = np.float32


def with_functions(calls, functions, opset=17):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(f"{header} m (float[1, 2, 2] x) => (float[] y) {{ {calls} }} {functions}")


LOCAL = '<domain: "local", opset_import: ["": 17, "local": 1]>'
LEAKY = f"""{LOCAL} Leaky <slope: float = 0.5> (a) => (b) {{ b = LeakyRelu <alpha: float = @slope> (a) }}
    {LOCAL} Outer <rate> (a) => (b) {{ h = Identity (a) b = local.Leaky <slope: float = @rate> (h) }}
    {LOCAL} Branch <slope: float = 0.25> (a) => (b) {{
        yes = Constant <value = bool {{1}}> ()
        b = If (yes) <then_branch = t () => (float[] h) {{ h = local.Leaky <slope: float = @slope> (a) }},
                      else_branch = e () => (float[] h) {{ h = Neg (a) }}>
    }}
    {LOCAL} Times <by: float = 3.0> (a) => (b) {{ k = Constant <value_float: float = @by> () b = Mul (a, k) }}
    {LOCAL} Bounded (a, low) => (b, spare) {{ b = Clip (a, low) spare = Neg (b) }}"""


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ("y = local.Leaky (x)", -0.5),
        ("y = local.Leaky <slope = 0.125> (x)", -0.125),
        ("y = local.Outer (x)", -0.5),
        ("h__1 = local.Outer <rate = 2.0> (x) y = local.Outer (h__1)", -1),
        ("y = local.Branch (x)", -0.25),
        ("h = local.Times (x) y = local.Times <by = 2.0> (h)", -6),
        ("y = local.Bounded (x)", -1),
    ],
)
def test_local_functions_keep_their_defaults(calls, expected):
    assert np.all(load(with_functions(calls, LEAKY)).run({"x": -np.ones((1, 2, 2))})["y"] == expected)


def test_a_local_function_has_its_own_opset():
    function = '<domain: "local", opset_import: ["": 11]> Old (a) => (b) { b = Softmax (a) }'
    assert np.all(load(with_functions("y = local.Old (x)", function)).run({"x": np.ones((1, 2, 2))})["y"] == 0.25)


def test_a_recursive_function_is_refused():
    with pytest.raises(ValueError, match="'Again' calls itself"):
        load(with_functions("y = local.Again (x)", f"{LOCAL} Again (a) => (b) {{ b = local.Again (a) }}"))


@pytest.mark.parametrize("opset", [7, 8])
@pytest.mark.parametrize(
    "body",
    [
        "y = Upsample <scales = [1.0, 1.0, 2.0, 1.5]> (x)",
        'y = Upsample <scales = [1.0, 1.0, 2.0, 2.0], mode = "linear"> (x)',
        "y = BatchNormalization <spatial = 1> (x, c, c, c, c)",
        "y = BatchNormalization <spatial = 0> (x, cell, cell, cell, cell)",
        "a = Dropout <ratio = 0.3> (x) b = PRelu (a, cell) f = Flatten (b) y = Softmax (f)",
        "a = MaxPool <kernel_shape = [2, 2]> (x) b = Sum (a, a) y = Slice <starts = [1], ends = [2], axes = [1]> (b)",
    ],
)
def test_old_opsets(body, opset):
    model = parsed(f"(float[2, 2, 3, 4] x) => (float[] y) {{ {body} }}", opset, c=F([1, 2]), cell=normal(2, 3, 4) ** 2)
    feeds = {"x": normal(2, 2, 3, 4)}
    assert_close(load(model).run(feeds)["y"], session(model).run(None, feeds)[0])


def test_batch_normalisation_of_a_vector():
    text = "(float[n] x) => (float[] y) { y = BatchNormalization <epsilon = 0.0> (x, a, b, a, c) }"
    assert load(parsed(text, a=F([2]), b=F([1]), c=F([16]))).run({"x": [2, 4, 10]})["y"].tolist() == [1, 2, 5]


def test_inputs_with_an_initialiser_may_be_fed(tmp_path):
    text = """(float[2] x, float[2] w, float power, int64[1] shift) => (float[2] y) {
        negative = Neg (shift) offset = Cast <to = 1> (negative) a = Mul (x, w) b = Pow (a, power) y = Add (b, offset)
    }"""
    model = parsed(text, w=F([2, 3]), power=F(2), shift=[1])
    graph, x = load(model), F([1, 2])
    assert (list(graph.placeholders), list(graph.variables)) == (["x"], ["w"])
    save(graph, tmp_path / "saved.onnx")
    for feeds, expected in [
        ({"x": x}, [3, 35]),
        ({"x": x, "w": F([1, 1])}, [0, 3]),
        ({"x": x, "power": np.array(1, F), "shift": np.array([-2])}, [4, 8]),
        ({"x": x}, [3, 35]),
    ]:
        assert graph.run(feeds)["y"].tolist() == expected
        assert copy.deepcopy(graph).run(feeds)["y"].tolist() == expected
        assert Backend.prepare(model).run(feeds).y.tolist() == expected
        assert session(tmp_path / "saved.onnx").run(None, feeds)[0].tolist() == expected
    assert list(load(model, shapes={"w": (2,)}).placeholders) == ["x", "w"]
    with pytest.raises(ValueError, match=r"fit: .*'w'.* cannot be fed"):
        graph.fit(graph["y"].sum(), {"x": x, "w": x}, optimizer=sw.optim.SGD(0.1), progress=False)


def test_a_default_that_decides_a_shape_is_fed_only_to_the_back_end():
    model = parsed("(float[6] x, int64[2] shape) => (float[] y) { y = Reshape (x, shape) }", shape=[2, 3])
    feeds = {"x": normal(6), "shape": np.array([3, 2])}
    assert (Backend.run_model(model, [feeds["x"]]).y.shape, Backend.run_model(model, feeds).y.shape) == ((2, 3), (3, 2))
    with pytest.raises(ValueError, match="'shape'"):
        load(model).run(feeds)


def test_an_array_with_an_infinity_is_no_weight():
    text = "(float[n, 2] x) => (float[n, 2] y) { a = Mul (x, w) b = Add (a, mask) y = Softmax (b) }"
    graph = load(parsed(text, w=F([1, 2]), mask=F([0, -np.inf])))
    assert list(graph.variables) == ["w"]
    optimizer = sw.optim.SGD(0.1, weight_decay=0.1)
    graph.fit(graph["y"][:, 0].sum(), {"x": normal(4, 2)}, optimizer=optimizer, progress=False)
    assert graph["mask"].value.tolist() == [0, -np.inf]


@pytest.fixture
def cache(tmp_path):
    """A model as the Hugging Face cache holds it: both files are links into one other folder."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    for folder in (blobs, snapshot):
        folder.mkdir()
    model = parsed("(float[2] x) => (float[2] y) { a = Mul (x, w) y = Add (a, b) }", w=F([2, 3]), b=F([10, 20]))
    onnx.save(model, snapshot / "model.onnx", save_as_external_data=True, location="model.data", size_threshold=0)
    for name, blob in (("model.onnx", "1a"), ("model.data", "2b")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../blobs/{blob}")
    return snapshot / "model.onnx"


def test_external_data_behind_links(cache):
    assert load(cache).run({"x": [1, 1]})["y"].tolist() == [12, 23]


@pytest.mark.parametrize("way", ["link", "relative", "absolute"])
def test_external_data_is_never_read_from_another_folder(cache, tmp_path, way):
    (outside := tmp_path / "blobs.other").write_bytes(bytes(16))
    (cache.parent / "link").symlink_to(outside)
    model = onnx.load(cache, load_external_data=False)
    locations = {"link": "link", "relative": "../blobs.other", "absolute": str(outside)}
    model.graph.initializer[0].external_data[0].value = locations[way]
    cache.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="the model's folder"):
        load(cache)


@pytest.mark.parametrize(
    "node",
    [
        'LeakyRelu <alpha = "big"> (x)',
        "LeakyRelu <alpha = [0.5, 1.0]> (x)",
        'ReduceSum <keepdims = "no"> (x)',
        "Softmax <axis = 1.0> (x)",
        'LayerNormalization <epsilon = "small"> (x, x)',
        "Constant <value_int = 1.5> ()",
    ],
)
def test_a_mistyped_attribute_fails_at_load(node):
    with pytest.raises(ValueError, match=r"node 'y': its attribute '\w+' must be of type"):
        load(parsed(f"(float[2, 2] x) => (float[] y) {{ y = {node} }}"))


def test_messages_are_bounded():
    long = "n" * 100_000
    models = [
        parsed("(float[2] x) => (float[] y) { y = Mul (x, w) }", w=normal(100_000)).SerializeToString(),
        long,
        parsed(f"(float[2] x) => (float[] y) {{ y = {long} (x) }}"),
        parsed(f"(float[2] x) => (float[] y) {{ y = Transpose <perm = {[0] * 100_000}> (x) }}"),
        parsed(f'(float[2] x) => (float[] y) {{ y = Einsum <equation = "{long}"> (x) }}'),
    ]
    for model in models:
        with pytest.raises(ValueError, match="cannot load") as caught:
            load(model)
        assert len("".join(traceback.format_exception(caught.value))) < 5000
