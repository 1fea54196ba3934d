"""What `load` makes of a model: names, weights, unknown sizes, and refusals."""

import gc
import tracemalloc

import numpy as np
import pytest

import stridewise as sw
from stridewise.testing import validate

from harness import assert_close
from onnx_models import normal, onnx, parsed, session

pytest.importorskip("onnx")

from stridewise.onnx import Backend, load, save

F = np.float32


def network():
    """Weights and settings, as initialisers and as Constant nodes."""
    return parsed(
        """(float[batch, 2, height, width] x, float[1] unused) => (float[batch, 3] y) {
            bias = Constant <value = float[4] {1, 2, 3, 4}> ()
            column = Constant <value = int64[4] {1, 4, 1, 1}> ()
            gain = Constant <value = float[1] {0.7312794}> ()
            sixth = Constant <value = float[1] {0.16666667}> ()
            zoom = Constant <value = float[4] {1, 1, 2, 2}> ()
            conv = Conv <pads = [1, 1, 1, 1]> (x, w)
            spread = Reshape (bias, column)
            shifted = Add (conv, spread)
            variance = Identity (ones)
            normed = BatchNormalization (shifted, ones, beta, mean, variance)
            clipped = Clip (normed, low, high)
            scaled = Mul (clipped, gain)
            smaller = Mul (scaled, sixth)
            large = Resize (smaller, "", zoom)
            pooled = GlobalAveragePool (large)
            flat = Flatten (pooled)
            y = Gemm <transB = 1> (flat, dense)
        }""",
        w=normal(4, 2, 3, 3),
        ones=np.ones(4, F),
        beta=normal(4),
        mean=normal(4, seed=1),
        low=F(-1),
        high=F(6),
        dense=normal(3, 4),
    )


FEEDS = {"x": normal(2, 2, 5, 6), "unused": normal(1)}


def test_weights_train_and_settings_do_not():
    graph = load(network())
    assert set(graph.variables) == {"w", "bias", "ones", "beta", "gain", "dense"}
    assert {"mean", "variance", "low", "high", "sixth"} <= set(graph.constants)
    assert list(graph.placeholders) == ["x", "unused"]
    assert [node.name for node in graph.outputs] == ["y"]
    assert repr(graph["conv"].shape) == "(batch, 4, height, width)"
    validate(graph, FEEDS, {"y": session(network()).run(None, FEEDS)[0]})


def test_a_fine_tuned_model_is_saved_as_it_came(tmp_path):
    model = network()
    onnx.helper.set_model_props(model, {"classes": "a b c"})
    graph = load(model)
    loss = sw.softmax_cross_entropy(graph["y"], graph.placeholder("labels", ("batch",), "int64"))
    data = {"x": FEEDS["x"], "labels": np.array([0, 2])}
    before = loss.eval(data)
    graph.fit(loss, data, optimizer=sw.optim.Adam(0.05), epochs=10, progress=False)
    assert loss.eval(data) < before
    assert not np.allclose(graph["ones"].value, 1)
    assert graph["variance"].value.tolist() == [1] * 4  # It shared its array with that weight.

    save(graph, tmp_path / "tuned.onnx")
    saved = onnx.load(tmp_path / "tuned.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert [[value.name for value in side] for side in (saved.graph.input, saved.graph.output)] == [
        ["x", "unused"],
        ["y"],
    ]
    assert [(entry.key, entry.value) for entry in saved.metadata_props] == [("classes", "a b c")]
    assert_close(session(saved).run(None, FEEDS)[0], graph.run(FEEDS)["y"])
    assert set(load(saved).variables) == set(graph.variables)

    graph.save(tmp_path / "tuned.safetensors")
    assert_close(sw.load(tmp_path / "tuned.safetensors").run(FEEDS)["y"], graph.run(FEEDS)["y"], exact=True)


def test_our_own_layers_are_saved_in_inference_mode(tmp_path):
    graph = sw.Graph()
    x = graph.placeholder("x", (None, None, None, 3))
    hidden = sw.layers.conv(x, 4, 3, stride=2, padding="same", channels_last=True)
    hidden = sw.layers.dropout(sw.relu(sw.layers.batch_norm(hidden, channels_last=True)))
    y = sw.layers.dense(sw.adaptive_max_pool(hidden, 2, channels_last=True).reshape(x.shape[0], -1), 5).named("y")
    graph.run({"x": normal(4, 8, 8, 3)}, [y], training=True)
    save(graph, tmp_path / "own.onnx", [y, x])
    for feeds in ({"x": normal(1, 9, 6, 3)}, {"x": normal(3, 4, 13, 3)}):
        assert_close(session(tmp_path / "own.onnx").run(["y"], feeds)[0], y.eval(feeds))


def test_saving_names_every_node_that_onnx_lacks(tmp_path):
    graph = sw.Graph()
    x = graph.placeholder("x", (1, 1, 6))
    sw.relu(sw.grey_erosion(sw.grey_dilation(x, normal(1, 2)).named("first"), normal(1, 2)).named("second"))
    (path := tmp_path / "old.onnx").write_bytes(b"old")
    with pytest.raises(ValueError, match=r"'first' \(.*grey_dilation\); 'second' \(.*grey_erosion\)$"):
        save(graph, path)
    assert path.read_bytes() == b"old"


SHAPE_ARITHMETIC = {
    "flatten": "n = Gather (shape, zero) m = Unsqueeze (n, first) t = Concat <axis = 0> (m, last) y = Reshape (x, t)",
    "product": "p = ReduceProd (shape) y = Reshape (x, p)",
    "halve": "half = Div (shape, two) y = Slice (x, half, shape)",
    "float scale": """f = Cast <to = 1> (shape) g = Mul (f, zoom) h = Floor (g) t = Cast <to = 7> (h)
        y = Resize <mode = "linear"> (x, "", "", t)""",
    "ratio": """f = Cast <to = 1> (shape) g = Add (f, f) r = Div (g, f) y = Resize (x, "", r)""",
    "expand": """t = Concat <axis = 0> (last, shape) e = Equal (t, last) s = Where (e, one, t) y = Expand (x, s)""",
    "pad to even": """odd = Mod (shape, two) none = Sub (odd, odd) p = Concat <axis = 0> (none, odd) y = Pad (x, p)""",
    "negative quotient": """a = Sub (two, shape) b = Div (a, two) c = Abs (b) y = Slice (x, c, shape)""",
    "clamp": """a = Sub (shape, two) b = Clip (a, one) c = Clip (b, "", two) y = Tile (x, c)""",
    "branch": """rank = Size (shape) big = Greater (rank, two)
        y = If (big) <then_branch = a () => (float[] p) { p = Tanh (x) },
                      else_branch = b () => (float[] q) { q = Neg (x) }>""",
}


def shape_model(body, result="float[] y"):
    arrays = {"zero": 0, "one": 1, "two": 2, "first": [0], "last": [-1], "zoom": F([1, 0.7, 1.5])}
    return parsed(f"(float[a, b, c] x) => ({result}) {{ shape = Shape (x) {body} }}", **arrays)


@pytest.mark.parametrize("body", SHAPE_ARITHMETIC.values(), ids=SHAPE_ARITHMETIC)
def test_shape_arithmetic_leaves_no_nodes(body, tmp_path):
    model = shape_model(body)
    graph = load(model)
    assert not any(node.dtype.kind == "i" for node in graph.nodes.values())
    save(graph, tmp_path / "saved.onnx")
    for x in (normal(2, 10, 3), normal(1, 5, 8)):
        (expected,) = session(model).run(None, {"x": x})
        validate(graph, {"x": x}, {"y": expected})
        assert_close(session(tmp_path / "saved.onnx").run(None, {"x": x})[0], expected)


def test_sizes_become_nodes_where_they_are_data():
    body = "f = Cast <to = 1> (shape) n = Gather (f, one) root = Sqrt (n) y = Div (x, root) z = Div (f, n)"
    x = normal(2, 4, 3)
    results = load(shape_model(body, "float[] y, float[3] z, int64[3] shape")).run({"x": x})
    assert_close(results["y"], x / 2)
    assert (results["z"].tolist(), results["shape"].tolist()) == ([0.5, 1, 0.75], [2, 4, 3])


@pytest.mark.parametrize("name", ["?", "", "side", "None"])
def test_a_reused_dimension_name_binds_nothing(name):
    model = parsed("(float[n, h, w] a, float[n, h, w] b) => (float[] y, float[] z) { y = Relu (a) z = Relu (b) }")
    for source in model.graph.input:
        for axis in source.type.tensor_type.shape.dim[1:]:
            axis.dim_param = name
    results = load(model).run({"a": normal(2, 3, 4), "b": normal(2, 5, 6)})
    assert (results["y"].shape, results["z"].shape) == ((2, 3, 4), (2, 5, 6))


def test_unsorted_nodes_and_local_functions_load():
    model = parsed("(float[2] x) => (float[2] y) { y = Neg (h) h = Relu (x) }")
    assert load(model).run({"x": [1, -2]})["y"].tolist() == [-1, 0]
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["": 17, "local": 1]> m (float[2] x) => (float[2] y) { y = local.Twice (x) }
        <domain: "local", opset_import: ["": 17]> Twice (a) => (b) { b = Add (a, a) }"""
    )
    assert load(model).run({"x": [1, -2]})["y"].tolist() == [2, -4]


def test_the_weights_are_held_once(tmp_path):
    weights = np.ones((1000, 1000), F)
    onnx.save(parsed("(float[n, 1000] x) => (float[] y) { y = MatMul (x, w) }", w=weights), tmp_path / "big.onnx")
    load(network())
    tracemalloc.start()
    graph = load(tmp_path / "big.onnx")
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert graph["w"].value.nbytes <= held < 1.1 * weights.nbytes


def test_external_data_is_read_from_the_models_folder(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(network(), path, save_as_external_data=True, location="weights.bin", size_threshold=64)
    assert_close(load(path).run(FEEDS)["y"], load(network()).run(FEEDS)["y"], exact=True)
    (tmp_path / "weights.bin").write_bytes(b"short")
    with pytest.raises(ValueError, match=r"external data file 'weights.bin', which is damaged"):
        load(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(FileNotFoundError, match=r"external data file 'weights.bin', which is missing"):
        load(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "damaged"),
        (network().SerializeToString()[:500], "truncated"),
        (network().SerializeToString().replace(b"height", b"he\xffght"), "not text"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "Git LFS pointer"),
    ],
    ids=["empty", "page", "truncated", "garbled", "pointer"],
)
def test_bad_files_are_explained(contents, message, tmp_path):
    (tmp_path / "bad.onnx").write_bytes(contents)
    with pytest.raises(ValueError, match=f"cannot load .*bad.onnx: .*{message}"):
        load(tmp_path / "bad.onnx")


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("a = own.Two (x) b = own.Two (x) y = own.Op (a, b)", 17, r"own.Op \(1 node\), own.Two \(2 nodes\)"),
        ("a = Add (x, y) y = Relu (a)", 17, "cyclic"),
        ("y = Add (x, ghost)", 17, "nothing defines 'ghost'"),
        ("y = Relu (x) y = Neg (x)", 17, "defines 'y' twice"),
        ("y = Relu <slope = 2> (x)", 17, "Relu node 'y'.*slope"),
        ("y = Relu (x, x)", 17, "Relu node 'y'"),
        ("y = MaxPool <kernel_shape = [1], shift = 1> (x)", 17, "MaxPool node 'y'.*shift"),
        ("y = Transpose <perm = [0, 0, 1]> (x)", 17, "Transpose node 'y'.*twice"),
        ("y = Cast <to = 8> (x)", 17, "STRING: strings .* are not supported"),
        ("s = Cast <to = 7> (x) y = Unsqueeze (x, s)", 17, "values of the input 'x' decide axes"),
        ("s = Cast <to = 7> (x) y = Reshape (x, s)", 17, "its own must be known and small"),
        ("y = Squeeze (x)", 17, "fix them with shapes="),
        ("y = Add (x, x)", 6, "opset is 6"),
        ("y = Relu (x)", 999, "opset is 999"),
    ],
)
def test_bad_models_are_explained(body, opset, message):
    with pytest.raises(ValueError, match=message):
        load(parsed(f"(float[n, 2, 3] x) => (float[] y) {{ {body} }}", opset))


def test_shapes_replace_the_declared_ones():
    model = parsed("(float[] x) => (float[] y) { y = Squeeze (x) }")
    assert load(model, shapes={"x": (1, 3)})["y"].shape == (3,)
    with pytest.raises(ValueError, match="no declared rank"):
        load(model)
    with pytest.raises(ValueError, match="shapes names 'z'"):
        load(model, shapes={"z": (1,)})


def test_the_back_end_follows_values_that_decide_shapes():
    model = parsed("(float[] x, int64[2] shape) => (float[] y) { y = Reshape (x, shape) }")
    prepared = Backend.prepare(model)
    assert prepared.run([normal(6), np.array([2, 3])]).y.shape == (2, 3)
    assert prepared.run({"x": normal(2, 3), "shape": np.array([-1, 1])})["y"].shape == (6, 1)
    with pytest.raises(ValueError, match="got 1 inputs"):
        prepared.run(normal(6))
    assert Backend.run_node(onnx.helper.make_node("Neg", ["a"], ["b"]), [F([2])])[0].tolist() == [-2]
    assert Backend.is_compatible(model)
    assert not Backend.is_compatible(parsed("(float[2] x) => (int64[] y) { y = ImageDecoder (x) }"))
    assert not Backend.supports_device("CUDA")


def test_dropout_in_training_mode_draws_new_masks():
    graph = load(parsed("(float[1000] x) => (float[] y) { y = Dropout (x, rate, on) }", rate=F(0.75), on=True))
    first, second = (graph.run({"x": np.ones(1000)}, training=True)["y"] for _ in range(2))
    assert set(first) == {0, 4}
    assert 200 < np.count_nonzero(first) < 300
    assert (first != second).any()


def test_resizing_to_a_third_takes_every_third_cell():
    text = """(float[1, n] x) => (float[] y) {
        y = Resize <nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"> (x, "", third)
    }"""
    graph = load(parsed(text, third=F([1, 1 / 3])))
    assert graph.run({"x": np.arange(12)[None]})["y"].tolist() == [[0, 3, 6, 9]]


def test_branches_may_reuse_names():
    def times(factor, source):
        return f"""If (yes) <
            then_branch = a () => (float[] y) {{ k = Constant <value = float {{{factor}}}> () y = Mul ({source}, k) }},
            else_branch = b () => (float[] y) {{ y = Neg ({source}) }}>"""

    nested = f"<then_branch = c () => (float[] z) {{ z = {times(5, 'v')} }}, else_branch = d () => (float[] v) {{}}>"
    text = f"(float[n] x) => (float[] y) {{ u = {times(2, 'x')} v = {times(3, 'u')} y = If (yes) {nested} }}"
    assert load(parsed(text, yes=True)).run({"x": [1, 2]})["y"].tolist() == [30, 60]


@pytest.mark.parametrize(("operator", "indices"), [("ScatterND", [[2], [0]]), ("ScatterElements", [-1, 0])])
def test_scattering_keeps_large_integers(operator, indices):
    model = parsed(f"(int64[n] x) => (int64[] y) {{ y = {operator} (x, i, u) }}", i=indices, u=[2**63 - 1, 2**53 + 1])
    assert load(model).run({"x": [1, 2**62 + 1, 3]})["y"].tolist() == [2**53 + 1, 2**62 + 1, 2**63 - 1]


def test_einsum_broadcasts_the_axes_that_it_sums():
    model = parsed('(float[2, 1] x) => (float[] y) { y = Einsum <equation = "ij,ij->"> (x, w) }', w=F([[1, 10]]))
    assert load(model).run({"x": [[2], [3]]})["y"] == 55


def test_a_model_that_resizes_bytes_still_runs_once_saved(tmp_path):
    model = parsed('(uint8[1, 1, h, w] x) => (uint8[] y) { y = Resize (x, "", zoom) }', zoom=F([1, 1, 1, 2]))
    save(load(model), tmp_path / "bytes.onnx")
    (y,) = session(tmp_path / "bytes.onnx").run(None, {"x": np.uint8([[[[7, 255]]]])})
    np.testing.assert_array_equal(y, np.uint8([[[[7, 7, 255, 255]]]]), strict=True)
