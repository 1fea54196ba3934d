"""Where arrays live: graphs, jit and fit on a device, and what is refused."""

from dataclasses import dataclass

import numpy as np
import pytest

import stridewise as sw
from stridewise.core.op import Op
from stridewise.core.spec import Spec

from harness import assert_close

RNG = np.random.default_rng(0)
X = RNG.standard_normal((12, 2, 6, 6), np.float32)
W = RNG.standard_normal((3, 2, 3, 3), np.float32)
LABELS = RNG.integers(3, size=12)


@pytest.fixture
def second_gpu(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is only one GPU")
    return cupy.cuda.Device(1)


def loss_of(w, x, labels):
    hidden = sw.max_pool(sw.relu(sw.conv(x, w, padding=1, padding_mode="reflect")), 2)
    return sw.softmax_cross_entropy(0.5 * sw.dropout(hidden, 0.2, seed=3).mean(axis=(2, 3)), labels)


def network():
    """A graph with variables, constants, running statistics and dropout, all on the host."""
    graph = sw.Graph()
    x, labels = graph.placeholder("x", (None, 2, 6, 6)), graph.placeholder("labels", (None,), "int64")
    hidden = sw.layers.batch_norm(sw.conv(x * graph.constant("gain", X[0]), graph.variable("w", W), padding=1))
    logits = sw.avg_pool(sw.layers.dropout(sw.relu(hidden), 0.1), 6).reshape(x.shape[0], -1).named("logits")
    return graph, sw.softmax_cross_entropy(logits, labels).named("loss")


def data(xp):
    return {"x": xp.asarray(X), "labels": xp.asarray(LABELS)}


@pytest.mark.parametrize("wrap", [lambda f: f, sw.jit], ids=["eager", "jit"])
def test_cuda_value_and_grad_never_waits(cupy, waits, wrap):
    step, arrays = wrap(sw.value_and_grad(loss_of)), [cupy.asarray(array) for array in (W, X, LABELS)]
    with waits() as found:
        results = [*step(*arrays), *step(*arrays)]
    assert not found
    for result, reference in zip(results, 2 * step(W, X, LABELS), strict=True):
        assert_close(result.get(), reference)


def test_cuda_waits_are_noticed(cupy, waits):
    x = cupy.asarray(X)
    with waits() as found:
        float(x.sum())
        x[x < 0] = 0
    assert len(found) == 2


def test_cuda_numbers_follow_the_arrays(cupy):
    x = cupy.asarray(X)
    _, pullback = sw.vjp(lambda x, unused: (x * np.float32(2)).sum(), x, x)
    dx, unused = pullback(3.0)
    assert_close(dx.get(), np.full(X.shape, 6))
    assert_close(unused.get(), np.zeros(X.shape))
    assert_close(sw.grad(lambda scale: (x * scale).sum())(np.float32(2)).get(), X.sum())


def test_cuda_indices_may_come_from_the_host(cupy):
    def picked(x):
        return x[[0, 2, 0], :, np.array([1, 1, 1])].sum() + sw.embedding(x, [3, 3]).sum()

    assert_close(sw.grad(picked)(cupy.asarray(X)).get(), sw.grad(picked)(X))


@pytest.mark.parametrize("optimize", [True, False])
def test_cuda_graph_runs_where_its_feeds_are(cupy, waits, optimize):
    graph, loss = network()
    outputs, feeds = ["logits", *graph.gradients(loss, ["w"])], data(cupy)
    for w in (W, 2 * W):
        graph["w"].value = w
        with sw.config(optimize=optimize), waits() as found:
            results = graph.run(feeds, outputs)
        assert not found
        for name, reference in graph.run(data(np), outputs).items():
            assert_close(results[name].get(), reference)


def test_cuda_results_of_a_graph_belong_to_the_caller(cupy):
    graph = sw.Graph()
    x, w = graph.placeholder("x", (3,)), graph.variable("w", np.ones(3, np.float32))
    feeds, outputs = {"x": cupy.zeros(3, np.float32)}, [x, w, w.reshape(3, 1)]
    for result in graph.run(feeds, outputs).values():
        result[...] = 7
    assert [result.get().sum() for result in graph.run(feeds, outputs).values()] == [0, 3, 3]


OPTIMIZERS = ["SGD", "Nesterov", "Adam", "AdamW", "AMSGrad", "AdaMax", "Nadam", "AdaGrad", "AdaDelta", "RMSProp"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_cuda_fit_matches_the_cpu_and_reads_only_each_steps_report(cupy, waits, name):
    def fit(xp):
        graph, loss = network()
        optimizer = getattr(sw.optim, name)(0.01, clip_norm=0.05, clip_value=0.5, l1=1e-3, weight_decay=1e-3)
        return graph, graph.fit(loss, data(xp), optimizer=optimizer, epochs=2, batch_size=5, seed=1, progress=False)

    with waits() as found:
        graph, history = fit(cupy)
    assert len(found) == 6 and max(found) < 100  # Six steps.
    cpu_graph, cpu_history = fit(np)
    np.testing.assert_allclose(history["loss"], cpu_history["loss"], rtol=1e-4)
    for variable in graph.variables.values():
        np.testing.assert_allclose(variable.value.get(), cpu_graph[variable.name].value, atol=1e-4)


def test_cuda_fit_validates_saves_and_resumes(cupy, tmp_path):
    def fit(epochs, **options):
        graph, loss = network()
        options |= {"optimizer": sw.optim.Nadam(0.01), "validation": data(cupy), "batch_size": 5, "progress": False}
        return graph, graph.fit(loss, data(cupy), epochs=epochs, seed=1, **options)

    class Save(sw.callbacks.Callback):
        def on_epoch(self, training):
            training.save(tmp_path / "checkpoint")

    fit(1, callbacks=[Save()])
    (whole, history), (resumed, resumed_history) = fit(2), fit(2, resume=tmp_path / "checkpoint")
    assert history == resumed_history and len(history) == 2
    resumed.save(tmp_path / "model")
    np.testing.assert_array_equal(sw.load(tmp_path / "model")["w"].value, whole["w"].value.get())


def test_cuda_fit_stops_at_a_bad_label_and_keeps_the_variables(cupy):
    graph, loss = network()
    with pytest.raises(FloatingPointError, match="the loss became NaN"):
        graph.fit(loss, data(cupy) | {"labels": cupy.asarray(LABELS + 1)}, optimizer=sw.optim.SGD(), progress=False)
    np.testing.assert_array_equal(graph["w"].value, W)


def test_cuda_indices_out_of_range_give_nan(cupy):
    table = cupy.asarray(np.arange(6.0).reshape(3, 2))
    rows, pullback = sw.vjp(lambda table: sw.embedding(table, cupy.asarray([2, 3, -1])), table)
    np.testing.assert_array_equal(rows.get(), [[4, 5], [np.nan] * 2, [np.nan] * 2])
    assert not pullback(np.ones_like(rows))[0].get()[:2].any()
    losses = sw.softmax_cross_entropy(table, cupy.asarray([2, 1, -1]), reduction="none")
    assert np.isnan(losses.get()).tolist() == [True, False, True]
    for bad in (4, -2, 2**32, np.uint64(2**64 - 1)):
        indices = cupy.asarray(np.array([[[0, 3], [1, bad], [2, 2]]], np.asarray(bad).dtype))
        x = sw.max_unpool(table[None], indices, 4)
        np.testing.assert_array_equal(x.get(), [[[0, 0, 0, 1], [np.nan] * 4, [0, 0, 5, 0]]])
    with pytest.raises(ValueError, match="index 3 is out of range"):
        sw.embedding(table.astype(np.int32), cupy.asarray([3]))


def test_cuda_host_and_device_arrays_do_not_mix(cupy):
    x, w = cupy.asarray(X), cupy.asarray(W)
    graph, _ = network()
    calls = [
        lambda: sw.conv(x, W),
        lambda: sw.conv(X, w),
        lambda: sw.conv(x, w, out=np.empty((12, 3, 4, 4), np.float32)),
        lambda: sw.conv(X, W, out=cupy.empty((12, 3, 4, 4), np.float32)),
        lambda: sw.grad(loss_of)(w, x, LABELS),
        lambda: sw.vjp(lambda x: sw.avg_pool(x, 1), x)[1](X),
        lambda: sw.vjp(lambda x: x * x, x)[1](X),
        lambda: sw.vjp(lambda x: x + 1, X)[1](x),
        lambda: sw.jit(sw.conv)(x, W),
        lambda: graph.run({"x": x, "labels": LABELS}, ["loss"]),
        lambda: sw.optim.SGD().step(W, w),
    ]
    for call in calls:
        with pytest.raises(TypeError, match="on cpu and cuda:0"):
            call()


def test_cuda_variables_do_not_leave_the_device_unasked(cupy):
    graph, _ = network()
    graph.run(data(np), ["loss"])
    graph["w"].value = cupy.asarray(W)
    with pytest.raises(TypeError, match="run: got arrays on cpu and cuda:0"):
        graph.run(data(np), ["loss"])


def test_cuda_two_gpus_do_not_mix_even_when_the_kernel_is_cached(cupy, second_gpu):
    x, w = cupy.asarray(X), cupy.asarray(W)
    y = sw.conv(x, w)
    with second_gpu:
        other_x, other_w = cupy.asarray(X), cupy.asarray(W)
        other_y = sw.conv(other_x, other_w)
        assert other_y.device.id == 1
        np.testing.assert_array_equal(other_y.get(), y.get())
    for call in (lambda: sw.conv(x, other_w), lambda: sw.conv(x, w, out=other_y)):
        with pytest.raises(TypeError, match="conv: got arrays on cuda:0 and cuda:1"):
            call()
    with pytest.raises(ValueError, match="conv: got arrays on cuda:1, but the current device is cuda:0"):
        sw.conv(other_x, other_w)


def test_cuda_graph_keeps_each_gpus_copies_apart(cupy, second_gpu):
    graph, _ = network()
    with second_gpu:
        feeds = data(cupy)
    first = graph.run(data(cupy), ["logits"])["logits"]
    for _ in range(2):  # Before there is a plan for the second, and after.
        with pytest.raises(ValueError, match="run: got arrays on cuda:1, but the current device is cuda:0"):
            graph.run(feeds, ["logits"])
        with second_gpu:
            np.testing.assert_array_equal(graph.run(feeds, ["logits"])["logits"].get(), first.get())


@pytest.mark.parametrize(
    "compute",
    [
        lambda xp, x: np.asarray(x),
        lambda xp, x: xp.einsum_path(x),
        lambda xp, x: np.einsum_path("i", x),
        lambda xp, x: x + np.ones(3),
        lambda xp, x: np.ones(3),
    ],
)
def test_cuda_an_op_with_no_gpu_path_is_refused_by_name(cupy, compute):
    @dataclass(frozen=True)
    class HostOnly(Op):
        name = "host_only"

        def infer(self, x):
            return Spec(x.shape, x.dtype)

        def compute(self, xp, x):
            return compute(xp, x)

    with pytest.raises(TypeError, match="host_only: has no GPU path"):
        HostOnly()(cupy.zeros(3))
