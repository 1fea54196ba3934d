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
        *('Einsum <equation = "bij,i->bji"> (x, v)', "LayerNormalization(x, row, row)", "LayerNormalization(x, row)"),
        *('Gelu <approximate = "tanh"> (x)', "RMSNormalization(x, row)", "LpNormalization <axis = 1> (x)", "Trilu(x)"),
        *("Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 1> (x, x, x)", "GatherElements(x, places)"),
        *("ScatterND(x, places, block)", "GatherND(x, places)", "com.microsoft.BiasGelu(x, row)"),
        *("ReduceL2 <keepdims = 0> (x, axes)", "ReduceLogSumExp(x)", "Tile(x, repeats)"),
        'Pad <mode = "reflect"> (x, pads)',
        'com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x, "", keys)',
    ],
)
def test_an_operator_is_saved_as_it_was_read(call, tmp_path):
    arrays = {"column": normal(3, 1), "v": normal(3), "low": np.float32(-0.5), "high": np.float32(1)}
    arrays |= {"row": normal(4), "places": np.array([[[1]], [[0]]]), "block": normal(2, 1, 3, 4)}
    arrays |= {"keys": np.int32([3, 2]), "axes": np.array([-1]), "repeats": np.array([2, 1, 2])}
    arrays |= {"pads": np.array([1, 0, 2, 0, 1, 0])}
    model = parsed(f"(float[n, 3, 4] x) => (float[] y) {{ y = {call} }}", 23, **arrays)
    load(model).save(tmp_path / "graph.safetensors")
    graph, feeds = sw.load(tmp_path / "graph.safetensors"), {"x": normal(2, 3, 4)}
    again = saved(graph, tmp_path)
    assert [node.op_type for node in again.graph.node] == [model.graph.node[0].op_type]
    (expected,) = session(model).run(None, feeds)
    assert_close(session(again).run(None, feeds)[0], expected)
    validate(graph, feeds, {"y": lambda y: assert_close(y, expected)})
    save(graph, tmp_path / "old.onnx", opset=13)
    assert [entry.domain for entry in onnx.load(tmp_path / "old.onnx").opset_import] == [""]
    assert_close(session(tmp_path / "old.onnx").run(None, feeds)[0], expected)


@pytest.mark.parametrize(("outputs", "operators"), [(["y"], ["Gemm"]), (["y", "product"], ["Gemm", "Add"])])
def test_a_product_takes_its_bias_unless_it_is_read_without(outputs, operators, tmp_path):
    text = "(float[n, 4] x) => (float[n, 3] y) { product = Gemm <transB = 1> (x, w) y = Add(b, product) }"
    graph, feeds = load(parsed(text, w=normal(3, 4), b=normal(3))), {"x": normal(2, 4)}
    graph.outputs = [graph[name] for name in outputs]
    model = saved(graph, tmp_path)
    assert [node.op_type for node in model.graph.node] == operators
    assert_close(session(model).run(["y"], feeds)[0], graph.run(feeds)["y"])


@pytest.mark.parametrize("call", ["Squeeze(x, one)", "Unsqueeze(x, one)", "Reshape(x, heads)"])
def test_unknown_sizes_that_only_move_are_not_computed(call, tmp_path):
    text = f"(float[n, 1, m, 4] x) => (float[] y) {{ y = {call} }}"
    graph = load(parsed(text, one=np.array([1]), heads=np.array([0, 0, 0, 2, 2])))
    model = saved(graph, tmp_path)
    assert "Shape" not in {node.op_type for node in model.graph.node}
    for feeds in ({"x": normal(rows, 1, 3, 4)} for rows in (0, 1, 2)):
        assert_close(session(model).run(None, feeds)[0], graph.run(feeds)["y"])


def test_a_runtime_can_fuse_a_residual_block_of_unknown_size(tmp_path):
    graph, feeds = sw.Graph(), {"x": normal(1, 2, 7, 6)}
    x = sw.relu(sw.layers.conv(graph.placeholder("x", (1, 2, None, None)), 2, 3, stride=2)).named("a")
    y = sw.relu(sw.layers.conv(x, 2, 1).named("b") + x).named("c")
    sw.resize(y, (x.shape[2], 4)).named("y")
    model = saved(graph, tmp_path)
    assert {node.input[0] for node in model.graph.node if node.op_type == "Shape"} == {"c"}
    types = {value.name: value.type for value in model.graph.value_info}
    assert types["a"] == types["b"] and all(axis.dim_param for axis in types["a"].tensor_type.shape.dim[2:])
    assert_close(session(model).run(None, feeds)[0], graph.run(feeds)["y"])


def test_operators_are_kept_inside_a_branch(tmp_path):
    text = """(float[3] x, bool flag) => (float[3] y) { y = If(flag) <
        then_branch = first () => (float[3] a) { a = LeakyRelu(x) },
        else_branch = second () => (float[3] b) { b = HardSigmoid(x) }> }"""
    graph, feeds = load(parsed(text)), {"x": normal(3), "flag": np.array(True)}
    (node,) = saved(graph, tmp_path).graph.node
    assert {branch.g.node[0].op_type for branch in node.attribute} == {"LeakyRelu", "HardSigmoid"}
    validate(graph, feeds, {"y": lambda y: assert_close(y, session(parsed(text)).run(None, feeds)[0])})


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
