"""Models of half-width floats compute in float32 between their inputs, outputs and casts."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.testing import validate

from onnx_models import normal, parsed, session

pytest.importorskip("onnx")

from stridewise.onnx import load, save

H = np.float16
X = H([[300, -300, 0, 0]])


def layer_norm(kind="float16", dtype=H):
    text = f"""({kind}[n, 4] x) => ({kind}[n, 4] y) {{
        mean = ReduceMean <axes = [1]> (x)
        centred = Sub (x, mean)
        squares = Pow (centred, two)
        row = Identity (squares)
        variance = ReduceMean <axes = [1]> (row)
        deviation = Sqrt (variance)
        normed = Div (centred, deviation)
        y = Mul (normed, gain)
    }}"""
    return parsed(text, two=np.array(2, dtype), gain=np.ones(4, dtype))


@pytest.mark.parametrize("optimize", [True, False])
def test_values_between_nodes_neither_overflow_nor_change_type(optimize):
    graph = load(layer_norm())
    with sw.config(optimize=optimize):
        results = graph.run({"x": X}, ["y", "squares", "variance"])
    np.testing.assert_array_equal(results["y"], H([[2**0.5, -(2**0.5), 0, 0]]), strict=True)
    np.testing.assert_array_equal(results["squares"], H([[np.inf, np.inf, 0, 0]]), strict=True)
    np.testing.assert_array_equal(results["variance"], H([[45000]]), strict=True)
    assert {node.dtype for node in graph.nodes.values() if node.is_named} == {np.dtype(H)}
    assert list(graph.variables) == ["gain"]


def test_gradients_reach_every_named_node_in_float32():
    def gradients(model, dtype):
        graph = load(model)
        nodes = graph.gradients("y", ["x", "gain", "centred", "normed"], np.array([[1, 2, -3, 5]], dtype))
        return graph.run({"x": 10 * X}, nodes).values()

    for got, expected in zip(gradients(layer_norm(), H), gradients(layer_norm("double", float), float), strict=True):
        assert got.dtype == H
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-6)
    validate(load(layer_norm()), {"x": H(normal(3, 4))})


def test_it_trains_and_is_saved(tmp_path):
    graph = load(layer_norm())
    save(graph, tmp_path / "saved.onnx")
    graph.save(tmp_path / "saved.safetensors")
    expected = graph.run({"x": X})["y"]
    np.testing.assert_array_equal(session(tmp_path / "saved.onnx").run(None, {"x": X})[0], expected, strict=True)
    for copy in (load(tmp_path / "saved.onnx"), sw.load(tmp_path / "saved.safetensors")):
        np.testing.assert_array_equal(copy.run({"x": X})["y"], expected, strict=True)
    graph.fit(np.square(graph["y"]).sum(), {"x": X}, optimizer=sw.optim.SGD(0.125), epochs=1, progress=False)
    np.testing.assert_allclose(graph["gain"].value, [0.5, 0.5, 1, 1], atol=1e-3)


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y = Mean (x, x, x)", 30000, 30000),
        ("a = Add (x, x) b = Concat <axis = 0> (a, a) y = ReduceMean (b) ", 40000, np.inf),
        ("a = Add (x, x) y = Sub (a, x)", 40000, 40000),
        ("a = Add (x, x) b = Cast <to = 10> (a) y = Sub (b, x)", 40000, np.inf),
        ("a = Add (x, x) b = CastLike (a, a) y = Sub (b, x)", 40000, np.inf),
        ("a = Cast <to = 1> (x) b = Add (a, a) c = Cast <to = 10> (b) y = Sub (c, x)", 40000, np.inf),
        ("a = Mul (large, large) y = Div (a, x)", 1000, 1000),
        ("a = Mul (large, large) b = Add (x, x) c = CastLike (b, a) y = Sub (c, x)", 40000, np.inf),
        ("y = Pow (x, odd)", -1, -1),
    ],
)
def test_only_casts_and_outputs_round(body, x, expected):
    model = parsed(f"(float16[1] x) => (float16[1] y) {{ {body} }}", large=H([1000]), odd=[2049])
    np.testing.assert_array_equal(load(model).run({"x": H([x])})["y"], H([expected]), strict=True)


def test_each_output_has_the_type_that_onnx_gives_it():
    text = """(float16[2, 3] x) => (float16[] y, float[] mean, bool[] less, float16[] z, float[] p) {
        y, mean = LayerNormalization (x, ones)
        less = Less (x, y)
        z = BatchNormalization (x, wide, wide, wide, wide)
        p = Pow (wide, x)
    }"""
    graph = load(parsed(text, ones=np.ones(3, H), wide=np.ones(3, np.float32)))
    assert [node.dtype.name for node in graph.outputs] == ["float16", "float32", "bool", "float16", "float32"]


def test_bfloat16_keeps_its_digits_between_nodes():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    model = parsed("(bfloat16[1] x) => (bfloat16[1] y) { a = Add (x, k) y = Sub (a, k) }", k=np.array(1024, bfloat16))
    y = load(model).run({"x": np.ones(1, bfloat16)})["y"]
    assert (y.dtype, float(y[0])) == (bfloat16, 1)
