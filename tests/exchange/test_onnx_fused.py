"""ONNX Runtime's own operators, against ONNX Runtime."""

import numpy as np
import pytest

from harness import assert_close
from onnx_models import normal, onnx, parsed, session

onnxruntime = pytest.importorskip("onnxruntime")

from stridewise.onnx import load  # noqa: E402


def one_node(operator, inputs, outputs=("y",), **attributes):
    """The model and its feeds. The first input is fed, and the others are stored."""
    names = ["" if array is None else f"in{number}" for number, array in enumerate(inputs)]
    domain = "" if operator.startswith("Simplified") else "com.microsoft"
    node = onnx.helper.make_node(operator, names, outputs, domain=domain, **attributes)
    kind = onnx.helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    graph = onnx.helper.make_graph(
        [node],
        "one",
        [onnx.helper.make_tensor_value_info("in0", kind, [None, *inputs[0].shape[1:]])],
        [onnx.helper.make_empty_tensor_value_info(name) for name in outputs if name],
        [onnx.numpy_helper.from_array(array, name) for name, array in zip(names[1:], inputs[1:], strict=True) if name],
    )
    opsets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), {"in0": inputs[0]}


def assert_runs_alike(model, feeds):
    results = load(model).run(feeds).values()
    for got, want in zip(results, session(model).run(None, feeds), strict=True):
        assert got.dtype == want.dtype
        assert_close(got, want)


IMAGE, FILTERS, ROWS = normal(2, 3, 5, 5), normal(4, 3, 3, 3), normal(2, 3, 8)
A, B, C, SKIP = *(normal(8, seed=seed) for seed in range(3)), normal(2, 3, 8, seed=1)
TOKENS, MASK = np.int32([[1, 4, 2], [0, 3, 3]]), np.int32([[1, 1, 1], [1, 1, 0]])
TABLES = normal(5, 8), normal(6, 8), normal(2, 8)
PROJECTION, PAST = (normal(8, 24) / 3, normal(24)), normal(2, 2, 2, 5, 4)
MASKS = None, MASK, np.int32([3, 1]), np.tril(np.ones((2, 3, 3), np.int32))
SUM = ("y", "", "", "sum")

NODES = [
    one_node("FusedConv", [IMAGE, FILTERS], activation="Relu", strides=[2, 2], pads=[1, 0, 1, 0]),
    one_node("FusedConv", [IMAGE, FILTERS, normal(4), normal(2, 4, 3, 3)], activation="Tanh"),
    one_node("FusedConv", [IMAGE, FILTERS], activation="Clip", activation_params=[-1.0, 2.0]),
    one_node("FusedConv", [IMAGE, FILTERS], activation="HardSigmoid", activation_params=[0.1, 0.4]),
    one_node("FusedConv", [IMAGE, FILTERS], activation="LeakyRelu", activation_params=[0.3]),
    one_node(
        "FusedGemm", [ROWS[0], normal(8, 8), A], activation="LeakyRelu", activation_alpha=0.2, transB=1, alpha=2.0
    ),
    one_node("FusedGemm", [ROWS[0], normal(8, 8)], activation="Selu", activation_alpha=1.5, activation_gamma=2.0),
    one_node("FusedMatMul", [ROWS, SKIP], transB=1, alpha=0.5),
    one_node("FusedMatMul", [normal(3, 2, 4), normal(3, 2, 5)], transA=1, transBatchA=1, transBatchB=1),
    one_node("FusedMatMul", [ROWS, A], transB=1),
    one_node("TransposeMatMul", [ROWS, SKIP], transA=1),
    one_node("Gelu", [ROWS]),
    one_node("BiasGelu", [ROWS, A]),
    one_node("FastGelu", [ROWS, A]),
    one_node("QuickGelu", [ROWS]),
    one_node("SimplifiedLayerNormalization", [ROWS, A], ("y", "inverse"), epsilon=0.1),
    one_node("SkipLayerNormalization", [ROWS, SKIP[0], A]),
    one_node("SkipLayerNormalization", [ROWS, SKIP, A, B, C], SUM, epsilon=0.1),
    one_node("SkipSimplifiedLayerNormalization", [ROWS, SKIP, A, B], SUM, epsilon=0.1),
    one_node("EmbedLayerNormalization", [TOKENS, MASK, *TABLES, A, B, MASK], ("y", "lengths", "sum")),
    one_node("EmbedLayerNormalization", [TOKENS, None, *TABLES[:2], None, A, B, None, TOKENS[:1]], ("y", "lengths")),
    *(one_node("Attention", [ROWS, *PROJECTION, mask], num_heads=2) for mask in MASKS),
    one_node("Attention", [ROWS, *PROJECTION], num_heads=2, qkv_hidden_sizes=[6, 6, 12], scale=0.1),
    one_node("Attention", [ROWS, *PROJECTION, MASK, None, normal(1, 2, 3, 3)], num_heads=2, mask_filter_value=-2.0),
    one_node("Attention", [ROWS, *PROJECTION, None, np.stack(PAST)], ("y", "present"), num_heads=2, unidirectional=1),
    one_node("MultiHeadAttention", [ROWS, SKIP, ROWS, PROJECTION[1], MASK], num_heads=4),
    one_node("MultiHeadAttention", [ROWS, *PAST, PROJECTION[1]], num_heads=2),
    one_node("MultiHeadAttention", [ROWS, SKIP, ROWS, None, None, None, *PAST], "ykv", num_heads=2, unidirectional=1),
    one_node("RotaryEmbedding", [ROWS, TOKENS.astype(np.int64), *normal(2, 6, 2)], interleaved=1),
    one_node("RotaryEmbedding", [PAST[0], np.int64([1]), *normal(2, 6, 1)], num_heads=2, rotary_embedding_dim=2),
]


@pytest.mark.parametrize(("model", "feeds"), NODES, ids=[model.graph.node[0].op_type for model, _ in NODES])
def test_an_operator_gives_what_onnx_runtime_gives(model, feeds):
    assert_runs_alike(model, feeds)


def test_attention_between_ends_and_starts():
    model, feeds = one_node("Attention", [ROWS, *PROJECTION, np.int32([3, 2, 1, 0])], num_heads=2)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    assert_runs_alike(model, feeds)


def test_half_width_floats_keep_their_type():
    model, feeds = one_node("BiasGelu", [ROWS.astype(np.float16), A.astype(np.float16)])
    assert_runs_alike(model, feeds)


def optimised(tmp_path, level):
    model = parsed(
        """(float[1, 16, 6, 6] x) => (float[1, 4] y) {
            c = Conv(x, w) r = Relu(c) s = Sigmoid(r) m = Mul(r, s) f = Flatten(m) g = Gemm(f, v) y = Tanh(g)
        }""",
        w=normal(16, 16, 3, 3) / 12,
        v=normal(256, 4) / 16,
    )
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 4
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    return onnx.load(tmp_path / "fused.onnx")


def test_an_optimised_model_runs_and_has_its_weights(tmp_path):
    model = optimised(tmp_path, "ORT_ENABLE_EXTENDED")
    assert {"FusedConv", "FusedGemm"} <= {node.op_type for node in model.graph.node}
    assert_runs_alike(model, {"x": normal(1, 16, 6, 6)})
    assert set(load(model).variables) == {"w", "v"}


def test_a_model_laid_out_for_one_processor_is_refused_with_the_remedy(tmp_path):
    model = optimised(tmp_path, "ORT_ENABLE_ALL")
    if not any(node.domain.endswith("nchwc") for node in model.graph.node):
        pytest.skip("ONNX Runtime has no blocked layout for this processor")
    with pytest.raises(ValueError, match="ORT_ENABLE_EXTENDED"):
        load(model)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "match"),
    [
        ("QuickGelu", [ROWS], {"beta": 1.0}, "has no attribute 'beta'"),
        ("QuickGelu", [ROWS], {"alpha": "1"}, "must be of type FLOAT"),
        ("FusedConv", [IMAGE, FILTERS], {"activation": "Exp"}, "activation is 'Exp'"),
        ("FusedConv", [IMAGE, FILTERS], {"activation": "Clip"}, "needs min and max"),
    ],
)
def test_bad_attributes_are_named(operator, inputs, attributes, match):
    with pytest.raises(ValueError, match=match):
        load(one_node(operator, inputs, **attributes)[0])
