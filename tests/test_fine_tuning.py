"""Choosing what trains and how fast, the forms that data comes in, and running over a whole data set."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.core.settings import current_settings

RNG = np.random.default_rng(0)
DATA = {"x": RNG.standard_normal((50, 6), np.float32), "labels": RNG.integers(0, 3, 50)}


def network():
    graph = sw.Graph()
    x, labels = graph.placeholder("x", ("n", 6)), graph.placeholder("labels", ("n",), "int64")
    features = sw.relu(sw.layers.dense(sw.layers.dense(x, 8, name="body/first"), 8, name="body/second")).named(
        "features"
    )
    graph.outputs = sw.layers.dense(features, 3, name="head")
    sw.softmax_cross_entropy(graph["head"], labels).named("loss")
    (graph["head"].argmax(1) == labels).named("right")
    return graph


def trained(data=DATA, optimizer=None, graph=None, **options):
    graph = graph or network()
    graph.fit("loss", data, optimizer=optimizer or sw.optim.SGD(0.1), **{"progress": False} | options)
    return {name: node.value for name, node in graph.nodes.items() if name.endswith(("weight", "bias"))}


def test_freezing_before_a_node_leaves_only_what_follows_to_train(capsys):
    graph, start = network(), network()
    assert [node.name[:5] for node in graph.freeze_before("features")] == ["body/"] * 4
    for name, value in trained(graph=graph, progress=True).items():
        assert np.array_equal(value, start[name].value) == name.startswith("body")
    assert (
        "Training 27 parameters:\n  head/matmul: head/weight (8, 3)\n  head: head/bias (3,)\n"
        in capsys.readouterr().err
    )


def test_the_summary_lists_weights_under_their_readers():
    names = [row[0] for row in network().summary().rows]
    assert names[names.index("head") :][:2] == ["head", "  head/bias"]


def test_groups_have_their_own_rates():
    graph, start = network(), network()
    groups = [("body", 0.0), ("body/second/bias", lambda step: 0.3), ([graph["head/bias"]], 0.2)]
    got = trained(optimizer=sw.optim.SGD(0.1, group_lr=groups), graph=graph, batch_size=50)
    for name, value in trained(optimizer=sw.optim.SGD(1.0), batch_size=50).items():
        rate = {"body/second/bias": 0.3, "head/bias": 0.2, "head/weight": 0.1}.get(name, 0)
        assert_allclose(got[name] - start[name].value, rate * (value - start[name].value), atol=1e-6)
    with pytest.raises(ValueError, match="group_lr names 'bod'"):
        trained(optimizer=sw.optim.SGD(group_lr={"bod": 1}))
    params = {"a": [np.zeros(2), np.zeros(1)], "b": np.zeros(1)}
    moved = sw.optim.SGD(1, group_lr={"a": 2}).step(params, {"a": [np.ones(2), np.ones(1)], "b": np.ones(1)})
    assert np.concatenate([*moved["a"], moved["b"]]).tolist() == [-2, -2, -2, -1]


def test_predict_and_evaluate_agree_with_one_run():
    graph = network()
    whole = graph.run(DATA, ["head", "loss", "right"])
    batches = [(DATA["x"][:7], DATA["labels"][:7]), (DATA["x"][7:], DATA["labels"][7:])]
    for data in DATA, DATA["x"], batches, [x for x, _ in batches], iter(batches):
        assert_allclose(graph.predict(data, batch_size=16, progress=False)["head"], whole["head"], atol=1e-6)
    for data in DATA, batches:
        figures = graph.evaluate("loss", data, metrics="right", batch_size=16, progress=False)
        assert figures == pytest.approx({"loss": float(whole["loss"]), "right": whole["right"].mean()})
    with pytest.raises(ValueError, match="predict: 'loss' has shape"):
        graph.predict(DATA, "loss", progress=False)
    with pytest.raises(ValueError, match="evaluate: data holds no examples"):
        graph.evaluate("loss", [], progress=False)


def test_a_data_loader_gives_the_result_of_the_arrays():
    torch = pytest.importorskip("torch")
    wanted = trained(batch_size=16, shuffle=False, epochs=2)
    for keys, inputs in (["x", "labels"], None), (["labels", "x", "x"], ["labels", None, "x"]):
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*[torch.tensor(DATA[k]) for k in keys]), 16)
        np.testing.assert_equal(trained(loader, inputs=inputs, epochs=2), wanted)
    with pytest.raises(ValueError, match="a batch holds 3 arrays, but the inputs are 'x', 'labels'"):
        trained(loader)


@pytest.mark.parametrize("library", ["zarr", "h5py"])
def test_arrays_on_disk_are_read_a_batch_at_a_time(tmp_path, monkeypatch, library):
    module = pytest.importorskip(library)
    if library == "zarr":
        data = {name: module.array(array, chunks=(8, *array.shape[1:])) for name, array in DATA.items()}
    else:
        data = module.File(tmp_path / "data.h5", "w")
        data.update(DATA)
    kind, rows = type(data["x"]), []
    read = kind.__getitem__
    monkeypatch.setattr(kind, "__getitem__", lambda *key: rows.append(len(part := read(*key))) or part)
    monkeypatch.setattr(kind, "__array__", lambda *_, **__: pytest.fail("the whole array was converted"))
    np.testing.assert_equal(trained(data, batch_size=16, validation=data), trained(batch_size=16))
    assert max(rows) == 16


@pytest.mark.parametrize("smoothing", [0, 0.1, 1])
@pytest.mark.parametrize(("reduction", "theirs"), [("mean_by_nonzero_weight_count", "mean"), ("none", "none")])
def test_ignored_and_smoothed_labels_are_pytorchs(smoothing, reduction, theirs):
    torch = pytest.importorskip("torch")
    logits, labels = RNG.standard_normal((4, 5, 3)), RNG.choice([0, 1, 4, -100], (4, 3))
    tensor = torch.tensor(logits, requires_grad=True)
    wanted = torch.nn.functional.cross_entropy(
        tensor, torch.tensor(labels), label_smoothing=smoothing, reduction=theirs
    )
    wanted.sum().backward()

    def loss(x):
        return sw.softmax_cross_entropy(x, labels, ignore_label=-100, label_smoothing=smoothing, reduction=reduction)

    assert_allclose(sw.jit(loss)(logits), wanted.detach(), atol=1e-12)
    assert_allclose(sw.grad(lambda x: loss(x).sum())(logits), tensor.grad, atol=1e-12)


def test_a_batch_of_ignored_labels_has_no_loss():
    logits = np.full((2, 3), np.nan, np.float32)
    assert_array_equal(
        sw.softmax_cross_entropy(logits, np.uint8([255, 255]), ignore_label=255), np.float32(0), strict=True
    )


def test_run_says_that_its_arguments_are_swapped():
    for outputs in None, ["head"]:
        with pytest.raises(TypeError, match="arguments are swapped"):
            network().run(outputs, DATA)


def test_config_outside_a_block_warns_and_set_config_reaches_every_thread():
    with pytest.warns(RuntimeWarning, match="did nothing"):
        sw.config(threads=1)
    assert sw.config(threads=3)(current_settings)().threads == 3
    seen = []
    try:
        sw.set_config(threads=1, exact=True)
        thread = threading.Thread(target=lambda: seen.append(current_settings()))
        thread.start(), thread.join()
        with sw.config(threads=2):
            seen.append(current_settings())
    finally:
        sw.set_config(threads=0, exact=False)
    assert [settings[:2] for settings in (*seen, current_settings())] == [(1, True), (2, True), (None, False)]
