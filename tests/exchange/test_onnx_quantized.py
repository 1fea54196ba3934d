"""Quantised models in each form that ONNX Runtime's quantiser writes, and our own, against ONNX Runtime."""

import functools

import numpy as np
import pytest

import stridewise as sw
from stridewise.cli.profile import profile

from onnx_models import normal, onnx, parsed

onnxruntime = pytest.importorskip("onnxruntime")
quantization = pytest.importorskip("onnxruntime.quantization")

X = normal(4, 3, 12, 12)


def network():
    text = """(float[N, 3, 12, 12] x) => (float[N, 10] y, float[N, 16, 16] z) {
        c1 = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  r1 = Relu(c1)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r1)
        c2 = Conv<pads = [1, 1, 1, 1], group = 16>(p, w2)  s = Sigmoid(c2)  m = Mul(c2, s)
        c3 = Conv(m, w3, b1)  a = Add(c3, p)  l = LeakyRelu(a)
        j = Concat<axis = 1>(l, p)  v = AveragePool<kernel_shape = [3, 3]>(j)
        g = GlobalAveragePool(v)  f = Flatten(g)  o = Gemm<transB = 1>(f, w4, b4)  y = Softmax(o)
        t = Reshape(v, shape)  z = MatMul(t, w5)
    }"""
    shapes = {"w1": (16, 3, 3, 3), "w2": (16, 1, 3, 3), "w3": (16, 16, 1, 1), "w4": (10, 32), "w5": (32, 16)}
    weights = {name: normal(*shape) / 4 for name, shape in (shapes | {"b1": (16,), "b4": (10,)}).items()}
    return parsed(text, shape=np.array([0, 16, 32]), **weights)


def unfused(model, **feeds):
    """Without VNNI, ONNX Runtime's fused kernels saturate."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options).run(None, feeds)


def assert_near(results, expected, bound):
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == wanted.dtype and np.linalg.norm(result - wanted) <= bound * np.linalg.norm(wanted)


def assert_loads_and_saves(path, integer_steps, bound=0.01):
    graph, expected = sw.onnx.load(path), unfused(path, x=X)
    assert_near(graph.run({"x": X}).values(), expected, bound)
    steps = profile(graph.outputs, {graph["x"]: X}, runs=1).steps
    assert sum(step.algorithm.startswith("int8") for step in steps) >= integer_steps
    sw.onnx.save(graph, copy := path.with_name("copy.onnx"))
    assert_near(unfused(copy, x=X), expected, bound)
    assert {node.domain for node in onnx.load(copy).graph.node} == {""}
    graph.save(path.with_name("own"))
    assert_near(sw.load(path.with_name("own")).run({"x": X}).values(), expected, bound)
    return graph


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(
    ("values", "weights", "per_channel"),
    [("QUInt8", "QInt8", True), ("QInt8", "QInt8", False), ("QUInt8", "QUInt8", False)],
)
def test_a_statically_quantised_model(form, values, weights, per_channel, tmp_path):
    class Reader(quantization.CalibrationDataReader):
        get_next = staticmethod(functools.partial(next, iter([{"x": X}]), None))

    onnx.save(network(), path := tmp_path / "model.onnx")
    types = {"activation_type": quantization.QuantType[values], "weight_type": quantization.QuantType[weights]}
    quantization.quantize_static(
        path, path, Reader(), quantization.QuantFormat[form], per_channel=per_channel, reduce_range=True, **types
    )
    assert_loads_and_saves(path, 5, bound=0.02)


def test_a_dynamically_quantised_model_runs_and_has_gradients(tmp_path):
    quantization.quantize_dynamic(network(), path := tmp_path / "model.onnx", weight_type=quantization.QuantType.QUInt8)
    graphs = assert_loads_and_saves(path, 5), sw.onnx.load(network())
    ours, exact = (graph.gradients(graph["z"] ** 2, "x")[0].eval({"x": X}) for graph in graphs)
    assert_near([ours], [exact], 0.25)  # Rounding moves some maxima to other cells.


def test_a_quantised_transformer_with_fused_operators(tmp_path):
    text = """(int32[2, 5] tokens, int32[2, 5] segments, int32[2, 5] mask) => (float[2, 5, 8] y) {
        h, lengths = com.microsoft.EmbedLayerNormalization(tokens, segments, words, places, kinds, gain, shift, mask)
        y = com.microsoft.Attention<num_heads = 2>(h, w, b, lengths)
    }"""
    shapes = {"words": (9, 8), "places": (5, 8), "kinds": (2, 8), "gain": (8,), "shift": (8,), "w": (8, 24), "b": (24,)}
    model = parsed(text, **{name: normal(*shape) / 2 for name, shape in shapes.items()})
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    float32 = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantization.quantize_dynamic(model, path := tmp_path / "model.onnx", extra_options=float32, per_channel=True)
    assert {node.op_type for node in onnx.load(path).graph.node} >= {"QAttention", "QEmbedLayerNormalization"}
    tokens = np.arange(10, dtype=np.int32).reshape(2, 5) % 9
    feeds = {"tokens": tokens, "segments": tokens % 2, "mask": np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])}
    graph = sw.onnx.load(path)
    sw.onnx.save(graph, copy := tmp_path / "copy.onnx")
    # ONNX Runtime's only kernel for QAttention saturates without VNNI, so the float model is the reference.
    for results in graph.run(feeds).values(), unfused(copy, **feeds):
        assert_near(results, unfused(model, **feeds), 0.04)


@pytest.mark.parametrize("dynamic", [None, False])
def test_our_quantised_model_is_standard_and_small(dynamic, tmp_path):
    graph = sw.quantize(sw.onnx.load(network()), {"x": X}, dynamic=dynamic, progress=False)
    sw.onnx.save(graph, path := tmp_path / "model.onnx")
    assert_near(graph.run({"x": X}).values(), unfused(network(), x=X), 0.04)
    assert_near(graph.run({"x": X}).values(), unfused(path, x=X), 0.01)
    assert_loads_and_saves(path, 5)
    large = [tensor for tensor in onnx.load(path).graph.initializer if np.prod(tensor.dims) > 32]
    assert [tensor.data_type for tensor in large] == [onnx.TensorProto.INT8] * 5


@pytest.mark.parametrize("rows", [8, 7])
def test_four_bit_codes_in_blocks(rows, tmp_path):
    model = parsed(
        f"""(float[{rows}, 3] x) => (float[{rows}, 3] y) {{
            q = QuantizeLinear<axis = 0, block_size = 4>(x, scale, zero)
            y = DequantizeLinear<axis = 0, block_size = 4>(q, scale, zero)
        }}""",
        opset=21,
        scale=(scale := np.float32([[1, 2, 3], [4, 5, 6]]) / 10),
    )
    zero = np.array([[0, 1, -2], [3, -8, 7]])
    model.graph.initializer.append(onnx.helper.make_tensor("zero", onnx.TensorProto.INT4, (2, 3), zero.ravel()))
    x, (scale, zero) = 3 * normal(rows, 3), (np.repeat(grid, 4, axis=0)[:rows] for grid in (scale, zero))
    expected = (np.clip(np.rint(x / scale) + zero, -8, 7) - zero) * scale
    sw.onnx.save(graph := sw.onnx.load(model), tmp_path / "copy.onnx")
    for result in graph.run({"x": x})["y"], *unfused(tmp_path / "copy.onnx", x=x):
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def microsoft(name, inputs, outputs=1, **attributes):
    """A model of one node, whose first input is fed."""
    names = [f"i{n}" if array is not None else "" for n, array in enumerate(inputs)]
    node = onnx.helper.make_node(name, names, ["y", "h", "c"][:outputs], domain="com.microsoft", **attributes)
    fed = onnx.helper.make_tensor_value_info("i0", onnx.TensorProto.FLOAT, inputs[0].shape)
    stored = [onnx.numpy_helper.from_array(a, n) for n, a in zip(names[1:], inputs[1:], strict=True) if n]
    results = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in node.output]
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    body = onnx.helper.make_graph([node], "model", [fed], results, stored)
    return onnx.helper.make_model(body, opset_imports=opsets, ir_version=9)


def unsigned(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def scales(*shape):
    return np.float32(1 + abs(normal(*shape))) / 500


@pytest.mark.parametrize(
    ("name", "inputs", "options", "bound"),
    [
        ("DynamicQuantizeMatMul", [normal(2, 3, 20), unsigned(20, 6), scales(6), unsigned(6), normal(6)], {}, 1e-5),
        ("MatMulNBits", [normal(3, 40), unsigned(5, 3, 8), scales(15)], {"K": 40, "N": 5, "block_size": 16}, 1e-5),
        (
            "MatMulNBits",
            [normal(3, 48), unsigned(5, 3, 8), scales(5, 3), unsigned(5, 2)],
            {"K": 48, "N": 5, "block_size": 16, "bits": 4},
            1e-5,
        ),
        (
            "DynamicQuantizeLSTM",
            [normal(6, 2, 7), unsigned(2, 7, 20), unsigned(2, 5, 20), normal(2, 40), *[None] * 4]
            + [scales(2), unsigned(2)] * 2,
            {"outputs": 3, "hidden_size": 5, "direction": "bidirectional"},
            0.02,  # ONNX Runtime also rounds the inputs and the state.
        ),
    ],
)
def test_products_with_small_weights(name, inputs, options, bound):
    model = microsoft(name, inputs, **options)
    assert_near(sw.onnx.load(model).run({"i0": inputs[0]}).values(), unfused(model, i0=inputs[0]), bound)
