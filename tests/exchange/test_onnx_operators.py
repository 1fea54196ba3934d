"""What ONNX's node tests leave out: function bodies in a larger model, draws, and saving what was read."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.testing import validate

from harness import assert_close
from onnx_models import normal, onnx, parsed, session

pytest.importorskip("onnxruntime")

from stridewise.onnx import load, save


def saved(graph, tmp_path):
    save(graph, tmp_path / "saved.onnx")
    return onnx.load(tmp_path / "saved.onnx")


@pytest.mark.parametrize(
    "call",
    [
        *("LeakyRelu <alpha = 0.25> (x)", "PRelu(x, column)", "Elu <alpha = 0.5> (x)", "Softplus(x)", "Softsign(x)"),
        *("Selu <gamma = 2.0> (x)", "Celu <alpha = 2.0> (x)", "HardSigmoid <beta = 0.25> (x)", "HardSwish(x)"),
        *("Mish(x)", "ThresholdedRelu <alpha = 0.5> (x)", "Clip(x, low, high)", "InstanceNormalization(x, v, v)"),
        'Einsum <equation = "bij,i->bji"> (x, v)',
    ],
)
def test_an_operator_is_saved_as_it_was_read(call, tmp_path):
    arrays = {"column": normal(3, 1), "v": normal(3), "low": np.float32(-0.5), "high": np.float32(1)}
    model = parsed(f"(float[n, 3, 4] x) => (float[n, a, b] y) {{ y = {call} }}", 18, **arrays)
    load(model).save(tmp_path / "graph.safetensors")
    graph, feeds = sw.load(tmp_path / "graph.safetensors"), {"x": normal(2, 3, 4)}
    again = saved(graph, tmp_path)
    assert [node.op_type for node in again.graph.node] == [model.graph.node[0].op_type]
    (expected,) = session(model).run(None, feeds)
    assert_close(session(again).run(None, feeds)[0], expected)
    validate(graph, feeds, {"y": lambda y: assert_close(y, expected)})


def test_function_bodies_are_inlined_with_unknown_sizes_and_trained_weights():
    model = parsed(
        """(float[n, 4] x, int64[n] labels) => (float loss) {
            h = MatMul(x, w) s = Shrink <lambd = 0.25> (h) t = Shrink <bias = 0.5> (h) z = Add(s, t)
            loss = SoftmaxCrossEntropyLoss <ignore_index = 1> (z, labels)
        }""",
        w=normal(4, 3),
    )
    graph, feeds = load(model), {"x": normal(5, 4), "labels": np.array([0, 1, 2, 2, 0])}
    assert list(graph.variables) == ["w"] and "s" in graph
    validate(graph, feeds, {"loss": lambda loss: assert_close(loss, session(model).run(None, feeds)[0])})


def test_a_bad_node_with_a_function_body_is_named():
    with pytest.raises(ValueError, match=r"Shrink node 'y'.*gain"):
        load(parsed("(float[2] x) => (float[2] y) { y = Shrink <gain = 1.0> (x) }"))


@pytest.mark.parametrize(
    ("call", "mean", "std"),
    [
        ("RandomNormalLike <mean = 2.0, scale = 3.0, seed = 0.5> (x)", 2, 3),
        ("RandomNormal <shape = [20000, 2]> ()", 0, 1),
        ("RandomUniformLike <low = -1.0, high = 5.0> (x)", 2, 3**0.5),
        ("RandomUniform <shape = [20000, 2]> ()", 0.5, 12**-0.5),
        ("Bernoulli(x)", 0.2, 0.4),
        ("Multinomial <sample_size = 2> (logits)", 0.75, 0.1875**0.5),
    ],
)
def test_draws_have_their_distribution_here_and_once_saved(call, mean, std, tmp_path):
    kind, feeds = "int32" if "Multinomial" in call else "float", {"x": np.full((20000, 2), 0.2, np.float32)}
    text = f"(float[n, 2] x) => ({kind}[m, 2] y) {{ logits = Mul(x, gains) y = {call} }}"
    graph = load(parsed(text, gains=np.float32([0, 5 * np.log(3)])))
    first, again, second = (graph.run(feeds, training=mode)["y"] for mode in (False, True, False))
    assert np.array_equal(first, again) and not np.array_equal(first, second)
    model = saved(graph, tmp_path)
    assert any(node.op_type.startswith("Random") for node in model.graph.node)
    for y in (first, second, session(model).run(None, feeds)[0]):
        assert y.shape == (20000, 2) and y.dtype == first.dtype
        np.testing.assert_allclose([y.mean(), y.std()], [mean, std], rtol=0, atol=0.04 * std)


def test_bit_cast_validates():
    graph = load(parsed("(float[2] x) => (uint32[2] y) { y = BitCast <to = 12> (x) }", 26))
    validate(graph, {"x": np.float32([1, -2])}, {"y": np.uint32([0x3F800000, 0xC0000000])}, False)


@pytest.mark.parametrize(
    "text",
    [
        "(string[2] x) => (string[2] y) { y = Identity(x) }",
        "(float[2] x) => (string[2] y) { y = Cast <to = 8> (x) }",
        '(float[2] x) => (string y) { y = Constant <value_string = "a"> () }',
        "(uint8[n] x) => (uint8[h, w, 3] y) { y = ImageDecoder(x) }",
    ],
)
def test_strings_and_images_are_refused_with_the_remedy(text):
    with pytest.raises(ValueError, match="strings and encoded images are not supported; tokenise"):
        load(parsed(text, 20))
