"""What a model is loaded from, what is saved with it, and what a saved one looks like."""

import copy
import io
import os
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw

from onnx_models import normal, onnx, parsed, session

from stridewise.onnx import load, save, saving  # isort: skip

X = {"x": normal(2, 3, 8, 8)}


def classifier():
    model = parsed(
        """(float[n, 3, side, side] x) => (float[rows, 5] y) {
            [first] c = Conv(x, w)
            [act] r = Relu(c)
            p = ReduceMean <axes = [2, 3], keepdims = 0> (r)
            y = MatMul(p, head)
        }""",
        w=normal(64, 3, 3, 3),
        head=normal(64, 5),
    )
    model.doc_string, model.graph.doc_string, model.domain, model.model_version = "About", "Inside", "org.test", 7
    onnx.helper.set_model_props(model, {"classes": "cat\n犬"})
    return model


def saved(graph, **options):
    save(graph, buffer := io.BytesIO(), **options)
    return onnx.load_model_from_string(buffer.getvalue())


def test_a_model_loads_from_wherever_it_is(tmp_path):
    data, path = classifier().SerializeToString(), tmp_path / "model.onnx"
    onnx.save(classifier(), path, save_as_external_data=True, location="weights")
    (wanted,) = session(classifier()).run(None, X)
    with open(path, "rb") as file:
        for source in data, bytearray(data), memoryview(data), io.BytesIO(data), file, os.fsencode(path):
            assert_allclose(load(source).run(X)["y"], wanted, atol=1e-4)
    with open(path) as file, pytest.raises(ValueError, match="mode 'rb'"):
        load(file)
    with pytest.raises(ValueError, match="damaged"):
        load(data[:200])


def test_an_ort_file_is_called_that(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 4
    onnxruntime.InferenceSession(classifier().SerializeToString(), options)
    with pytest.raises(ValueError, match=r"own \.ort format"):
        load(tmp_path / "model.ort")


def test_the_parts_of_a_model_make_the_whole():
    model = classifier()
    body, head = load(model, outputs="r"), load(model, inputs=["r"])
    assert (list(body.variables), list(head.variables), list(head.placeholders)) == (["w"], ["head"], ["r"])
    assert head.metadata == {"classes": "cat\n犬"}
    assert_allclose(head.run(body.run(X))["y"], session(model).run(None, X)[0], atol=1e-4)
    assert model == classifier()
    with pytest.raises(ValueError, match="that is a node, which gives 'r'"):
        load(model, outputs=["act"])


def test_an_unsupported_operator_can_be_cut_away():
    model = parsed("(float[n, 4] x) => (float[n, 2] z) { a = Neg(x) y = other.Magic(a) u, v = Split(y) z = Add(u, v) }")
    model.opset_import.add(domain="other", version=1)
    with pytest.raises(ValueError, match=r"Magic.*inputs= and outputs="):
        load(model)
    assert load(model, outputs=["a"]).run({"x": np.ones((1, 4))})["a"].tolist() == [[-1] * 4]
    with pytest.raises(ValueError, match="the type of 'y' is unknown"):
        load(model, inputs=["y"])
    tail = load(model, inputs={"y": "float32", "u": "float32"}, shapes={"y": (2, 2), "u": (1, 2)})
    assert tail.run({"y": [[0, 0], [1, 2]], "u": [[10, 10]]})["z"].tolist() == [[11, 12]]


def test_names_and_metadata_survive_every_kind_of_copy(tmp_path):
    graph = load(classifier())
    graph.metadata["added"] = "later"
    graph.save(tmp_path / "own.safetensors")
    for other in (
        graph,
        graph.copy(),
        copy.deepcopy(graph),
        pickle.loads(pickle.dumps(graph)),
        sw.load(tmp_path / "own.safetensors"),
    ):
        model = saved(other)
        assert {entry.key: entry.value for entry in model.metadata_props} == {"classes": "cat\n犬", "added": "later"}
        assert (model.doc_string, model.domain, model.model_version) == ("About", "org.test", 7)
        assert (model.graph.name, model.graph.doc_string) == ("model", "Inside")
        assert [node.name for node in model.graph.node][:2] == ["first", "act"]
        assert (model.graph.input, model.graph.output) == (classifier().graph.input, classifier().graph.output)
    assert graph.copy().metadata is not graph.metadata
    graph.metadata["count"] = 3
    for write in saved, lambda graph: graph.save(tmp_path / "own.safetensors"):
        with pytest.raises(TypeError, match="only strings"):
            write(graph)


@pytest.mark.parametrize("opset", range(13, 23))
def test_each_opset_gives_the_same_results(opset):
    graph = sw.Graph()
    x = graph.placeholder("x", ("n", 3, None, 8))
    y = sw.avg_pool(sw.layers.conv(np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 0)], "reflect"), 40, 3), 2)
    sw.softmax(y.max(3).reshape(x.shape[0], -1) * y.mean((1, 2, 3))[:, None] / y.shape[2]).named("y")
    model = saved(graph, opset=opset)
    assert model.opset_import[0].version == opset
    assert_allclose(session(model).run(None, X)[0], graph.run(X)["y"], atol=1e-6)


def test_an_opset_that_is_too_old_is_refused_by_name():
    graph = sw.Graph()
    sw.avg_pool(graph.placeholder("x", (1, 1, 9)), 2, dilation=2).named("pooled")
    with pytest.raises(ValueError, match="opset 17 lacks AveragePool's attribute 'dilations', which 'pooled' needs"):
        saved(graph, opset=17)
    with pytest.raises(ValueError, match="opset"):
        saved(graph, opset=12)


@pytest.mark.parametrize("asked", [True, None])
def test_large_weights_go_to_a_second_file(tmp_path, monkeypatch, asked):
    graph, path = load(classifier()), tmp_path / "model.onnx"
    if not asked:
        monkeypatch.setattr(saving, "_MOST_INLINE_BYTES", 4000)
        for options in {"path": io.BytesIO()}, {"path": path, "external_data": False}:
            with pytest.raises(ValueError, match="2 GiB"):
                save(graph, **options)
    save(graph, path, external_data=asked)
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < 1000
    assert_allclose(session(path).run(None, X)[0], graph.run(X)["y"], atol=1e-4)
    assert_array_equal(load(path)["w"].value, graph["w"].value)


def tables():
    cells, places = np.arange(64), np.arange(20)[:, None]
    return {
        "mel": np.maximum(0, 1 - abs(cells - 2.9 * places - 3.3) / 3.7).T,
        "fourier": np.cos(2 * np.pi * places * cells / 64).T * np.hanning(65)[:-1, None],
        "positions": np.sin(cells[:, None] / 10000 ** (places.T / 20)),
        "anchors": np.random.default_rng(0).integers(0, 80, (64, 20)) + 0.5,
    }


@pytest.mark.parametrize("name", tables())
def test_fit_names_a_fixed_table_and_load_can_freeze_it(name):
    steps = f"a = MatMul(x, {name}) b = Mul(a, s) c = MatMul(b, w) y = Add(c, fc_bias)"
    text = f"(float[n, 64] x) => (float[n, 20] y) {{ {steps} }}"
    arrays = {name: tables()[name].astype("f"), "s": np.float32([32**-0.25]), "w": normal(20, 20)}
    model = parsed(text, **arrays, fc_bias=np.zeros(20, "f"))

    def fit(graph):
        graph.fit(graph["y"].mean(), {"x": normal(4, 64)}, optimizer=sw.optim.Adam(), progress=False)

    graph = load(model)
    assert f"probably fixed tables: '{name}', 's'" in graph.summary()
    with pytest.warns(UserWarning, match=f"will be trained: '{name}', 's'. ") as caught:
        fit(graph.copy())
    assert caught[0].filename == __file__
    frozen = load(model, freeze_tables=True)
    assert list(frozen.variables) == ["w", "fc_bias"]
    graph[name].unfreeze(), graph["s"].freeze()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit(frozen), fit(graph)
    assert_array_equal(frozen[name].value, arrays[name])


def test_the_ones_and_zeros_of_an_exported_group_norm_are_fixed():
    text = "(float[n, 4, 9] x) => (float[n, 4, 9] y) { a = InstanceNormalization(x, u, v) y = Mul(a, g) }"
    model = parsed(text, u=np.ones(4, "f"), v=np.zeros(4, "f"), g=normal(4, 1))
    assert list(load(model, freeze_tables=True).variables) == ["g"]


def test_learnt_weights_are_not_taken_for_tables():
    from stridewise.builder.tables import is_fixed_table

    rng = np.random.default_rng(0)
    for shape in [(3,), (4,), (16,), (256,), (8, 1, 3, 3), (16, 3, 7, 7), (2, 64), (64, 64, 1, 1)] * 12:
        w = rng.standard_normal(shape, np.float32) * 0.1
        pruned = w * (rng.random(shape) < 0.2) if w.size > 100 else w
        assert not any(map(is_fixed_table, (w, w + 1, w.astype(np.float16), pruned))), shape
