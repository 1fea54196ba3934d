"""Long chains and long runs, at sizes that suit a test. benchmarks/graph_scale.py measures them at full size."""

import cProfile
import gc
import pstats
import tracemalloc

import numpy as np
from numpy.testing import assert_allclose

import stridewise as sw


def chain(x, length):
    for _ in range(length):
        x = x * 1.0001
    return x


def life_of_a_chain(length, path):
    g = sw.Graph()
    y = chain(g.placeholder("x", (None,), "float64"), length)
    g.outputs = [y, *g.gradients(y, "x")]
    g.save(path)
    value, gradient = sw.load(path).run({"x": [2.0]}).values()
    assert_allclose([*value, *gradient], [2 * 1.0001**length, 1.0001**length])


def test_a_chain_far_deeper_than_the_stack(tmp_path):
    life_of_a_chain(2500, tmp_path / "chain")
    assert_allclose(sw.grad(chain)(2.0, 20_000), 1.0001**20_000)


def test_work_grows_linearly_with_a_chain(tmp_path):
    def calls(length):
        with cProfile.Profile() as profile:
            life_of_a_chain(length, tmp_path / "chain")
        return pstats.Stats(profile).total_calls

    calls(1)  # Imports happen here.
    assert calls(800) < 4.2 * calls(200)


def test_memory_is_flat_over_training():
    g, held = sw.Graph(), []
    x = g.placeholder("x", (None, 4))
    loss = (sw.layers.dropout(sw.layers.batch_norm(x)) ** 2).mean()

    def note(training):
        gc.collect()  # This also empties the interpreter's lists of spare objects.
        held.append(tracemalloc.get_traced_memory()[0])

    data = {"x": np.random.default_rng(0).standard_normal((500, 4))}
    tracemalloc.start()
    g.fit(loss, data, optimizer=sw.optim.Adam(), epochs=5, batch_size=2, callbacks=[note], progress=False)
    tracemalloc.stop()
    assert held[-1] - held[2] < 16 * 500  # Less than one small object per step.
