"""The training loop, its callbacks and its checkpoints."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stridewise as sw
from stridewise.builder.nodes import GraphNode
from stridewise.callbacks import Callback, Checkpoint, EarlyStopping

RNG = np.random.default_rng(0)
X = RNG.standard_normal((22, 3))
DATA = {"x": X, "t": X @ [1.0, -2.0, 3.0] + 0.5}


def linear(batch=None):
    g = sw.Graph()
    x, t = g.placeholder("x", (batch, 3), "float64"), g.placeholder("t", (batch,), "float64")
    error = (x @ g.variable("w", np.zeros(3)) + g.variable("b", 0.0) - t).named("error")
    (error**2).mean().named("loss")
    return g


def network(seed=0):
    g = sw.Graph()
    x, t = g.placeholder("x", (None, 3)), g.placeholder("t", (None,))
    hidden = sw.layers.dropout(sw.relu(sw.layers.batch_norm(sw.layers.dense(x, 8, seed=seed))), 0.3)
    ((sw.layers.dense(hidden, 1)[:, 0] - t) ** 2).mean().named("loss")
    return g


def fit(g, data=DATA, **options):
    return g.fit("loss", data, **{"optimizer": sw.optim.SGD(0.1), "batch_size": 8, "progress": False, **options})


def values(g):
    return {name: node.value.tobytes() for name, node in g.nodes.items() if node.kind in ("variable", "state")}


def cut(size, data=DATA):
    return [{name: array[start : start + size] for name, array in data.items()} for start in range(0, 22, size)]


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, training):
        if training.step == self.step:
            self.action(training)


def interrupt(_):
    raise KeyboardInterrupt


def test_fit_takes_the_steps_of_a_plain_loop():
    g, w, b, losses = linear(), np.zeros(3), 0.0, []
    names = list(g)
    history = fit(g, epochs=2, shuffle=False, validation=DATA, metrics={"gap": abs(g["error"])})
    for batch in cut(8) * 2:
        error = batch["x"] @ w + b - batch["t"]
        w, b = w - 0.2 * error @ batch["x"] / len(error), b - 0.2 * error.mean()
        losses += list(error**2)
    assert_allclose([*g["w"].value, g["b"].value], [*w, b])
    assert_allclose(history["loss"], [np.mean(losses[:22]), np.mean(losses[22:])])
    assert_allclose(history["val_gap"][-1], np.abs(X @ w + b - DATA["t"]).mean())
    assert list(history) == ["loss", "gap", "val_loss", "val_gap"]
    assert list(g) == [*names, "absolute"] and not g.training


def test_arrays_memory_maps_and_batches_train_alike(tmp_path):
    np.save(tmp_path / "x.npy", X.astype(">f8"))
    mapped = DATA | {"x": np.load(tmp_path / "x.npy", mmap_mode="r")}
    results = []
    for data in (DATA, mapped, cut(8), lambda epoch: iter(cut(8))):
        fit(g := linear(), data, epochs=2, shuffle=False)
        results.append(values(g))
    assert all(result == results[0] for result in results)


def test_shuffling_visits_each_example_once_in_an_order_set_by_the_seed():
    def orders(seed):
        g, seen = sw.Graph(), []
        x, last = g.placeholder("x", (None,)), g.state("last", np.float32(0))
        g.update(last, x[0], after=(x.sum() * g.variable("w", 1.0)).named("loss"))
        record = AtStep(0, None)
        record.on_step = lambda training: seen.append(int(last.value))
        fit(g, {"x": np.arange(9)}, epochs=2, batch_size=1, seed=seed, callbacks=[record])
        return seen[:9], seen[9:]

    first, second = orders(1)
    assert sorted(first) == sorted(second) == list(range(9)) and first != second
    assert orders(1) == (first, second) != orders(2)


def test_feeds_without_a_batch_axis_go_whole_into_every_batch():
    g = linear()
    g["loss"].named("plain")
    (g["plain"] * g.placeholder("scale", ()) * g.placeholder("parts", (2,)).sum()).named("loss")
    fit(g, DATA | {"scale": 0.5, "parts": [0.5, 1.5]})
    fit(plain := linear())
    assert_allclose(g["w"].value, plain["w"].value)


def test_frozen_variables_stay_even_when_frozen_midway():
    g, kept = linear(), []
    g["b"].freeze()
    freeze = AtStep(2, lambda training: kept.append(g["w"].freeze().value) or g["b"].unfreeze())
    fit(g, callbacks=[AtStep(2, lambda training: assert_array_equal(g["b"].value, 0)), freeze])
    assert_array_equal(g["w"].value, kept[0])
    assert g["b"].value != 0


def test_a_convolutional_network_learns():
    rng = np.random.default_rng(1)
    labels, images = rng.integers(2, size=96), rng.standard_normal((96, 1, 6, 6))
    images[:, 0, 2] += 2 * labels[:, None]
    g = sw.Graph()
    h = sw.layers.batch_norm(sw.layers.conv(g.placeholder("x", (None, 1, 6, 6)), 4, 3))
    h = sw.max_pool(sw.relu(h), 2)
    logits, y = sw.layers.dense(h.reshape(h.shape[0], -1), 2), g.placeholder("y", (None,), "int64")
    sw.softmax_cross_entropy(logits, y).named("loss")
    data, accuracy = {"x": images, "y": labels}, (logits.argmax(axis=1) == y).named("accuracy")
    history = fit(g, data, optimizer=sw.optim.Adam(0.02), epochs=6, validation=data, metrics=[accuracy])
    assert history["val_accuracy"][-1] > 0.95


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_nan_stops_training_before_anything_is_spoiled(fault):
    g, optimizer, before, bad = network(), sw.optim.Adam(), [], cut(8)
    if fault == "loss":
        bad[2]["x"] = bad[2]["x"] * np.nan
    else:
        g["loss"].named("plain")
        (g["plain"] + np.sqrt(g["x"] ** 2 * g["dense/bias"][0] ** 2 + g["x"] ** 2).sum()).named("loss")
        bad[2]["x"] = bad[2]["x"] * 0
    with pytest.raises(FloatingPointError, match=r"NaN.*epoch 1, batch 3"):
        fit(g, bad, optimizer=optimizer, callbacks=[AtStep(2, lambda training: before.append(values(g)))])
    assert values(g) == before[0] and optimizer.state.steps == 2


@pytest.mark.parametrize("size", [2, 1 << 16])
@pytest.mark.parametrize(
    ("rule", "options", "survives"),
    [
        (sw.optim.SGD, {"weight_decay": 0.1}, False),
        (sw.optim.Adam, {"l2": 0.1}, False),
        (sw.optim.AdamW, {"weight_decay": 20}, False),  # It would turn -inf into inf.
        (sw.optim.AdamW, {}, True),
        (sw.optim.SGD, {}, True),
    ],
)
def test_a_masks_infinity_never_becomes_nan(rule, options, survives, size):
    g, data = sw.Graph(), {"x": np.ones((1, size))}
    mask = g.variable("mask", np.resize(np.float32([0, -np.inf]), size))
    sw.logsumexp(g.placeholder("x", (None, size)) * g.variable("w", np.float32(1)) + mask).named("loss")
    if not survives:
        with pytest.raises(FloatingPointError, match=r"'mask' would have become NaN.*freeze\(\) it"):
            fit(g, data, optimizer=rule(0.1, **options))
        mask.freeze()
    fit(g, data, optimizer=rule(0.1, **options))
    assert np.isfinite(mask.value[::2]).all() and (mask.value[1::2] == -np.inf).all() and g["w"].value != 1


def test_ctrl_c_in_the_middle_of_a_step_leaves_that_step_whole(monkeypatch):
    fit(expected := network(), cut(8)[:1])
    take_over, calls = GraphNode.take_over, []

    def interrupted(node, array):
        calls.append(node)
        return interrupt(node) if len(calls) == 2 else take_over(node, array)

    monkeypatch.setattr(GraphNode, "take_over", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(g := network(), cut(8))
    assert values(g) == values(expected)
    assert np.isfinite(fit(g)["loss"]).all()


@pytest.mark.parametrize("step", [2, 3, 4, 7])
@pytest.mark.parametrize("source", ["rebuilt", "loaded", "batches"])
def test_a_resumed_run_ends_on_the_same_bits(tmp_path, step, source):
    path, data = tmp_path / "checkpoint", cut(8) if source == "batches" else DATA

    def train(g, **options):
        optimizer = sw.optim.Nadam(sw.optim.cosine_decay(0.05, 9), weight_decay=0.01)
        return fit(g, data, optimizer=optimizer, epochs=3, validation=DATA, **options)

    expected = train(unbroken := network(), seed=5)
    with pytest.raises(KeyboardInterrupt):
        train(network(), seed=5, callbacks=[Checkpoint(path, every_steps=2), AtStep(step, interrupt)])
    g = sw.load(path) if source == "loaded" else network(seed=9)
    assert train(g, resume=path) == expected
    assert values(g) == values(unbroken)


def test_resuming_refuses_what_does_not_match(tmp_path):
    path, plain = tmp_path / "checkpoint", tmp_path / "plain"
    fit(linear(), callbacks=[AtStep(1, lambda training: training.save(path))])
    (g := linear()).save(plain)
    for graph, options, message in [
        (g, {"resume": plain}, "no optimiser state"),
        (g, {"optimizer": sw.optim.Adam()}, "state of SGD.*is Adam"),
        (g, {"batch_size": 4}, "same data and batch_size"),
        (network(), {}, "no value for 'dense/weight'"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(graph, **{"resume": path, **options})
    assert values(g) == values(linear())


def test_early_stopping_restores_the_best_epoch_also_after_resuming(tmp_path):
    # Training passes the validation set's solution, and then leaves it behind.
    options = {"optimizer": sw.optim.SGD(0.02), "epochs": 50, "validation": DATA | {"t": DATA["t"] / 3}}
    g, by_epoch = linear(), []
    callbacks = [lambda training: by_epoch.append(values(g)), Checkpoint(tmp_path / "best", best="val_loss")]
    history = fit(g, callbacks=[*callbacks, EarlyStopping(patience=2, restore_best=True)], **options)
    best = int(np.argmin(history["val_loss"]))
    assert best > 0 and len(history["loss"]) == best + 3
    assert values(g) == by_epoch[best] == values(sw.load(tmp_path / "best"))
    stopper = EarlyStopping(patience=2, restore_best=True)
    assert fit(resumed := linear(), callbacks=[stopper], resume=tmp_path / "best", **options) == history
    assert values(resumed) == values(g)


def test_a_callback_can_stop_an_endless_stream():
    def endless():
        while True:
            yield DATA

    optimizer = sw.optim.SGD()
    fit(linear(), endless(), optimizer=optimizer, callbacks=[AtStep(5, lambda training: training.stop())])
    assert optimizer.state.steps == 5


def test_progress_is_shown_unless_turned_off(capsys):
    fit(linear(), epochs=2)
    assert capsys.readouterr().err == ""
    fit(linear(), epochs=2, validation=DATA, progress=True)
    shown = capsys.readouterr().err
    assert "epoch 2/2" in shown and "6/6" in shown and "val_loss=" in shown


def test_a_history_plots_itself(tmp_path):
    pytest.importorskip("matplotlib")
    history = fit(linear(), epochs=3, validation=DATA, metrics={r"$\odd$": "error"})
    loss, metric = history.plot(tmp_path / "curves.png").axes
    assert [list(line.get_ydata()) for line in loss.lines] == [history["loss"], history["val_loss"]]
    assert metric.get_ylabel() == r"$\odd$" and (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_fixed_batch_size_is_followed():
    with pytest.raises(ValueError, match=r"'x'.*exactly 4.*drop_last"):
        fit(linear(4), batch_size=None)
    fit(linear(4), batch_size=None, drop_last=True, optimizer=(optimizer := sw.optim.SGD()))
    assert optimizer.state.steps == 5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": {"x": X}}, ValueError, "no feed for placeholder 't'"),
        ({"data": DATA | {"t": X[:5, 0]}}, ValueError, "lengths differ.*'x': 22, 't': 5"),
        ({"data": DATA | {"t": X[:, :1]}}, ValueError, r"'t' has shape \(22, 1\)"),
        ({"data": {"x": X[:0], "t": X[:0, 0]}}, ValueError, "0 examples"),
        ({"data": X}, TypeError, "data must be a dict"),
        ({"data": [(X, X)]}, ValueError, "the feed for 't' has shape"),
        ({"data": []}, ValueError, "no examples"),
        ({"data": iter(cut(8)), "epochs": 2}, ValueError, "iterator.*use up"),
        ({"validation": {"x": X}}, ValueError, "no feed for placeholder 't'"),
        ({"optimizer": "adam"}, TypeError, "sw.optim.Adam"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"metrics": ["loss"]}, ValueError, "metric as 'loss'"),
        ({"callbacks": [EarlyStopping]}, TypeError, "instance"),
        ({"callbacks": [Checkpoint("no/such/folder/file")]}, FileNotFoundError, "no folder"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(options, error, message):
    with pytest.raises(error, match=message):
        fit(g := linear(), **options)
    assert values(g) == values(linear())


def test_a_loss_without_variables_is_refused():
    g = linear()
    g["w"].freeze(), g["b"].freeze()
    with pytest.raises(ValueError, match="nothing to train"):
        fit(g)


def test_none_stands_for_no_metrics_and_no_callbacks():
    g = sw.Graph()
    loss = np.square(g.placeholder("x", (None,)) * g.variable("w", np.float32(1))).mean()
    history = g.fit(loss, {"x": [2.0]}, optimizer=sw.optim.SGD(), metrics=None, callbacks=None, progress=False)
    assert history == {"loss": [4]}


@pytest.mark.parametrize(("batch", "count", "judged"), [(None, 22, 22), (None, 3, 3), (8, 22, 16)])
def test_drop_last_keeps_the_validation_examples_that_the_graph_can_take(batch, count, judged):
    g = linear(batch)
    history = fit(g, drop_last=True, validation={name: array[:count] for name, array in DATA.items()})
    errors = X @ g["w"].value + g["b"].value - DATA["t"]
    assert_allclose(history["val_loss"], [np.mean(errors[:judged] ** 2)])


def test_a_callback_may_keep_its_own_figures_and_numbers(tmp_path):
    class Notes(Callback):
        def on_start(self, training):
            training.history.setdefault("steps", [])

        def on_epoch(self, training):
            training.history["steps"].append(training.step)
            training.kept["seen"] = [*training.kept.get("seen", []), training.epoch]

    callbacks, kept = [Notes(), EarlyStopping(), Checkpoint(tmp_path / "run")], {}
    assert fit(linear(), epochs=2, callbacks=callbacks)["steps"] == [3, 6]
    callbacks.append(lambda training: kept.update(training.kept))
    assert fit(linear(), epochs=3, callbacks=callbacks, resume=tmp_path / "run")["steps"] == [3, 6, 9]
    assert kept["seen"] == [1, 2, 3]


def test_a_schedule_may_give_an_array_of_one_number():
    g, twin = linear(), linear()
    fit(g, optimizer=sw.optim.SGD(lambda step: np.where(step < 1, 0.1, 0.01)))
    fit(twin, optimizer=sw.optim.SGD(lambda step: 0.1 if step < 1 else 0.01))
    assert values(g) == values(twin)


def test_mistaken_data_is_described_in_the_users_terms():
    with pytest.raises(ValueError, match=r"placeholder 't' .*which 'loss' cannot do without"):
        fit(linear(), {"x": X})
    with pytest.raises(TypeError, match=r"must return an epoch's batches.* returned a dict"):
        fit(linear(), lambda epoch: DATA)
