"""Caches are bounded by bytes, memory goes back, and a fork inherits no lock."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_process import on_linux, run_python

import stridewise as sw
from stridewise.backends.cpu.lowerings.convolution import Packer
from stridewise.core.caching import Budget

UPSAMPLERS = {
    "eager": "up",
    "jit": "sw.jit(up)",
    "graph": "lambda array, y=up(sw.Graph().placeholder('x', (1, 1, None))): y.eval({'x': array})",
}


@on_linux
@pytest.mark.parametrize("way", UPSAMPLERS)
def test_the_tables_of_many_lengths_are_bounded_by_bytes(way):
    grown_kib = run_python(f"""
        from stridewise.core.caching import TABLES
        TABLES.__init__(4 << 20, 4 << 20)
        up = lambda x: sw.upsample(x, 2, mode="linear")
        run = {UPSAMPLERS[way]}
        for n in range(25):
            assert np.all(run(np.ones((1, 1, 25_000 + n), np.float32)) == 1)
            before = status("VmRSS") if n == 4 else before if n > 4 else 0
        print(status("VmRSS") - before)
    """)
    assert int(grown_kib) < 12 << 10  # Twenty tables take 40 MB.


def test_a_budget_holds_a_loop_but_not_a_stream():
    budget, cache, made = Budget(3 << 20, 100 << 20), set(), []

    def use(keys):
        for key in (key for key in keys if key not in cache):
            cache.add(key), made.append(key)
            budget.admit(key, 1 << 20, lambda key=key: cache.discard(key))

    use([*range(7)] * 10)
    assert len(made) <= 14
    use(range(100, 120))
    assert cache == {117, 118, 119}


LARGE_RUNS = """
    import gc
    gc.disable()
    def network(x):
        y = sw.conv(x, np.ones((64, 1, 1), np.float32))
        return np.cumsum(sw.conv(y, np.ones((1, 64, 3), np.float32)), 2)[..., :1], sw.max_pool(y, 2)
    def graph_function():
        g = sw.Graph()
        g.outputs = network(g.placeholder("x", (1, 1, None)))
        return lambda x: list(g.run({"x": x}).values())
    small, large = np.ones((1, 1, 10), np.float32), np.ones((1, 1, 400_000), np.float32)
    def held():
        return (status("VmRSS") - before) >> 10
    for make in graph_function, lambda: sw.jit(network):
        run = make()
        run(small)
        before = status("VmRSS")
        assert run(large)[0].item() == 192
        after_one = held()
        for _ in range(3):
            run(large)
        while_wanted = held()
        for _ in range(8):
            run(small)
        after_small = held()
        for _ in range(3):
            run(large)
        del run
        print(while_wanted, max(after_one, after_small, held()))
"""


@on_linux
def test_the_memory_of_large_runs_goes_back_without_a_collection():
    for line in run_python(LARGE_RUNS).splitlines():
        while_wanted, afterwards = map(int, line.split())
        assert while_wanted > 90 and afterwards < 25


def test_nodes_outlive_the_graph_object_and_its_plans_do_not():
    g = sw.Graph()
    x = g.placeholder("x", (None,))
    y = np.cumsum(x * g.variable("w", np.float32(2)))
    feeds = {x: np.ones(3, np.float32)}
    plan = weakref.ref(g.runner.executable([y], feeds, False))
    assert y.graph is g and plan()
    gc.disable()
    try:
        del g
        assert plan() is None
    finally:
        gc.enable()
    assert y.graph is x.graph and isinstance(y.graph, sw.Graph) and x in y.graph
    y.graph["w"].value = 3
    assert_array_equal((y + 1).eval(feeds), [4, 7, 10])


@pytest.mark.parametrize(
    ("conv", "channels", "stride"),
    [(sw.conv, 256, 1), (sw.conv, 512, 1), (sw.conv, 256, 2), (sw.conv_transpose, 256, 1), (sw.conv_transpose, 192, 2)],
)
def test_heavy_weights_have_one_packed_form_for_all_sizes(monkeypatch, conv, channels, stride):
    kept, pack = [], Packer.pack
    monkeypatch.setattr(Packer, "pack", lambda packer, w: kept.append(pack(packer, w)) or kept[-1])
    rng = np.random.default_rng(0)
    w = rng.standard_normal((channels, channels, 3, 3), np.float32) / channels
    y = sw.relu(conv(sw.Graph().placeholder("x", (None, channels, None, None)), w, stride=stride, padding=1))
    for batch, height, width in (1, 1, 1), (1, 2, 2), (1, 4, 4), (1, 7, 7), (2, 7, 9), (1, 26, 25), (1, 49, 49):
        x = rng.standard_normal((batch, channels, height, width), np.float32)
        with sw.config(exact=True):
            expected = sw.relu(conv(x, w, stride=stride, padding=1))
        assert_allclose(y.eval({"x": x}), expected, atol=1e-4)
    assert sum(packed.size > 0 for packed in kept) == 1


@on_linux
@pytest.mark.parametrize(
    ("place", "optimize"), [("compilation.finish_products", True), ("function.dead_after", False), ("dims.hash", True)]
)
def test_a_child_forked_while_another_thread_plans_can_plan(place, optimize):
    assert (
        "0"
        in run_python(f"""
        import signal, threading
        from stridewise.core import dims
        from stridewise.ir import function
        from stridewise.backends.cpu import compilation
        dims.hash = hash
        def works(name):
            with sw.config(optimize={optimize}):
                return (sw.Graph().placeholder("x", (name,))[1:] * 2).eval({{"x": [1, 2]}}).tolist() == [4]
        inside, forked, original = threading.Event(), threading.Event(), {place}
        def paused(*arguments):
            if threading.current_thread() is other and (original is not hash or type(arguments[0]) is tuple):
                inside.set(), forked.wait()
            return original(*arguments)
        {place} = paused
        (other := threading.Thread(target=works, args=["n"])).start()
        assert inside.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if works("m") else 1)
        forked.set()
        print(os.waitpid(child, 0)[1])
    """).split()
    )


@on_linux
def test_a_child_forked_while_another_thread_first_uses_graphs_can_use_them():
    code = """
        import signal, sys, threading, time
        inside = threading.Event()
        class Slow:
            def find_spec(self, name, *_):
                if name == "stridewise.compiler.runner" and not inside.is_set():
                    inside.set(), time.sleep(0.2)
        sys.meta_path.insert(0, Slow())
        threading.Thread(target=lambda: sw.Graph()).start()
        assert inside.wait(60)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if sw.jit(lambda x: 2 * x)(np.ones(1)) == 2 else 1)
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(code) == "0"
