"""`sw.quantize`, its report, and training through what it makes."""

import numpy as np
import pytest

import stridewise as sw
from stridewise.cli.profile import profile
from stridewise.testing import validate

RNG = np.random.default_rng(0)
IMAGES = RNG.standard_normal((40, 3, 12, 12), np.float32)
DATA = {"x": IMAGES, "labels": (IMAGES[:, 0].mean((1, 2)) > 0).astype(np.int64)}


def image_network():
    graph = sw.Graph()
    x, labels = graph.placeholder("x", (None, 3, None, None)), graph.placeholder("labels", (None,), "int64")
    h = sw.max_pool(sw.relu(sw.layers.batch_norm(sw.layers.conv(x, 16, 3, padding=1, name="stem"))), 2)
    inner = np.clip(sw.layers.conv(h, 16, 3, padding=1, groups=16), 0, 6)
    h = sw.relu(sw.layers.conv(inner, 16, 1) + h)
    h = sw.layers.conv(np.concatenate([h, inner], axis=1), 24, 3, stride=2)
    logits = sw.layers.dense(sw.silu(h).mean((2, 3)), 2, name="logits")
    sw.softmax_cross_entropy(logits, labels).named("loss")
    graph.outputs = [logits]
    return graph


def text_network():
    graph = sw.Graph()
    table = graph.variable("table", RNG.standard_normal((600, 32), np.float32))
    h = sw.embedding(table, graph.placeholder("tokens", (None, None), "int64"))
    h = h + sw.layers.dense(sw.gelu(sw.layers.dense(sw.layer_norm(h), 48)), 32)
    graph.outputs = [h.named("states")]
    return graph


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def algorithms(graph, **feeds):
    steps = profile(graph.outputs, {graph[name]: array for name, array in feeds.items()}, runs=1).steps
    return [step.algorithm.partition("-")[0] for step in steps]


@pytest.fixture(scope="module")
def pair():
    graph = image_network()
    return graph, sw.quantize(graph, DATA, progress=False)


def test_every_layer_runs_in_integers_and_stays_close(pair):
    graph, quantized = pair
    assert set(graph) <= set(quantized) and len(graph.nodes) == len(image_network().nodes)
    x = RNG.standard_normal((5, 3, 14, 10), np.float32)
    results = quantized.run({"x": x})["logits"]
    assert 0 < error(results, graph.run({"x": x})["logits"]) < 0.03
    with sw.config(optimize=False):
        assert error(results, quantized.run({"x": x})["logits"]) < 0.01
    used = algorithms(quantized, x=x)
    assert used.count("int8") == 6 and "dequantize" not in used  # Five layers and a pool.


def test_it_is_saved_whole(pair, tmp_path):
    pair[1].save(tmp_path / "model")
    np.testing.assert_array_equal(sw.load(tmp_path / "model").run(DATA)["logits"], pair[1].run(DATA)["logits"])


def test_an_empty_batch_gives_an_empty_result(pair):
    assert pair[1].run({"x": IMAGES[:0]})["logits"].shape == (0, 2)


def test_the_report_gives_each_layer_and_the_saving(pair):
    report = sw.quantization_report(*pair, {"x": IMAGES}, progress=False)
    assert report.errors["logits"] == pytest.approx(error(*(g.run(DATA)["logits"] for g in pair[::-1])), rel=1e-4)
    assert len(report.errors) == 6 and all(name in report for name in report.errors)
    assert 0.25 < report.quantized_bytes / report.float_bytes < 0.35


def test_named_layers_stay_in_float():
    quantized = sw.quantize(image_network(), [DATA], keep_float=["stem", "logits"], progress=False)
    assert algorithms(quantized, x=IMAGES).count("int8") == 4
    np.testing.assert_array_equal(quantized["stem"].eval(DATA), image_network()["stem"].eval(DATA))


@pytest.mark.parametrize("dynamic", [None, False])
def test_products_on_sequences_find_their_range_in_each_run(dynamic):
    graph, tokens = text_network(), RNG.integers(600, size=(8, 9))
    quantized = sw.quantize(graph, {"tokens": tokens}, dynamic=dynamic, progress=False)
    assert error(*(g.run({"tokens": tokens})["states"] for g in (quantized, graph))) < 0.02
    assert algorithms(quantized, tokens=tokens).count("int8") == 2
    assert ("dynamic_quantize" in quantized.summary()) == (dynamic is None)
    report = sw.quantization_report(graph, quantized, {"tokens": tokens}, progress=False)
    assert report.quantized_bytes < 0.3 * report.float_bytes
    gradients = [g.gradients(g["states"] ** 2, "table")[0].eval({"tokens": tokens}) for g in (quantized, graph)]
    assert error(*gradients) < 0.03


def test_fit_trains_every_weight_through_the_codes():
    quantized = sw.quantize(image_network(), DATA, progress=False)
    before = {name: node.value for name, node in quantized.variables.items()}
    history = quantized.fit("loss", DATA, optimizer=sw.optim.Adam(0.01), epochs=25, batch_size=40, progress=False)
    assert history["loss"][-1] < 0.5 * history["loss"][0]
    assert all((node.value != before[name]).any() for name, node in quantized.variables.items() if node.ndim > 1)
    with sw.config(optimize=False):
        expected = quantized.run(DATA)["logits"]
    assert error(quantized.run(DATA)["logits"], expected) < 0.02


def test_the_gradient_passes_straight_through_within_the_range():
    x, graph = np.float32([-0.9, -0.3, 0.2, 125.1, 127]), sw.Graph()
    node = graph.placeholder("x", (5,))
    codes = sw.quantize_linear(node, 0.5, np.uint8(1))
    same, doubled = sw.dequantize_linear(codes, 0.5, 1), sw.dequantize_linear(codes, 1.0, 1)
    validate(graph, {node: x}, {same: np.float32([-0.5, -0.5, 0, 125, 127])}, False)
    assert graph.gradients(same, node)[0].eval({node: x}).tolist() == [0, 1, 1, 1, 1]
    assert graph.gradients(doubled, node)[0].eval({node: x}).tolist() == [0, 2, 2, 2, 2]


def test_values_that_are_all_zero_have_a_range():
    quantized = sw.quantize(image_network(), {"x": np.zeros_like(IMAGES)}, progress=False)
    assert np.isfinite(quantized.run(DATA)["logits"]).all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "holds no examples"),
        ({"x": IMAGES[:0]}, "quantize: data has 0 examples"),
        ({"x": np.where(IMAGES > 3, np.nan, IMAGES)}, "of 'x' holds NaN or an infinity"),
        ({"x": np.full_like(IMAGES, 3e38)}, "so it has no range"),
    ],
)
def test_unusable_data_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        sw.quantize(image_network(), data, progress=False)


def test_a_graph_with_nothing_to_quantise_is_refused(pair):
    with pytest.raises(ValueError, match="no convolution or matrix product"):
        sw.quantize(pair[1], DATA, progress=False)
