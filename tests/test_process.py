"""Threads, forks, memory and very large sizes. What could hang or crash runs in a process of its own."""

import importlib
import os
import pkgutil
import subprocess
import sys
import sysconfig
import textwrap
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stridewise as sw
from stridewise.backends.cpu import builds

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, /proc and CPU affinity")

PRELUDE = """
import os, resource
import numpy as np
import stridewise as sw
def status(name):
    return int(next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1])
"""


def run_python(code, **environment):
    """What `code` prints in a fresh interpreter."""
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, env=inherited | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def training_step(channels_last=False, seed=0):
    """The bytes of a small network's result and gradients, large enough to be split between threads."""
    rng, layout = np.random.default_rng(seed), {"channels_last": channels_last}
    shapes = (4, 32, 32, 32), (32, 32, 3, 3), (32,), (32, 1, 3, 3), (32, 8, 2, 2)

    def network(x, w, b, depthwise, up):
        x = sw.max_pool(sw.conv(x, w, b, padding=1, **layout), 3, stride=2, padding=1, **layout)
        x = sw.avg_pool(sw.conv(x, depthwise, groups=32, **layout), 3, stride=1, **layout)
        return sw.lp_pool(sw.conv_transpose(x, up, stride=2, **layout), 2, **layout)

    y, pullback = sw.vjp(network, *(rng.standard_normal(shape, np.float32) for shape in shapes))
    return [array.tobytes() for array in (y, *pullback(y))]


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_thread_count_never_changes_the_bits(channels_last):
    expected = training_step(channels_last)
    for threads in (1, 2, 3, 7):
        with sw.config(threads=threads):
            assert training_step(channels_last) == expected


def test_calls_from_several_threads_do_not_disturb_each_other():
    expected = [training_step(seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda seed: training_step(seed=seed % 4), range(16))) == expected * 4


def test_a_system_without_fork_or_affinity_can_run_it():
    code = """
        import os, random, threading  # The standard library knows that this system can fork.
        vars(os).pop("register_at_fork", None), vars(os).pop("sched_getaffinity", None)
        import stridewise as sw
        assert sw.conv([[[1, 2, 3]]], [[[1, 10]]]).tolist() == [[[21, 32]]]
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=True)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_a_free_threaded_python_keeps_its_gil_off():
    assert run_python("import sys; sw.Graph(); print(sys._is_gil_enabled())") == "False"


def test_the_gil_is_released():
    x, w = np.ones((4, 64, 64, 64), np.float32), np.ones((64, 64, 5, 5), np.float32)
    out, noticed, calling = sw.conv(x, w), threading.Event(), threading.Event()

    def notice():
        calling.wait()
        noticed.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now the other thread runs only if this one lets go.
    try:
        (other := threading.Thread(target=notice)).start()
        calling.set()
        assert any(sw.conv(x, w, out=out) is out and noticed.is_set() for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
    other.join()


@on_linux
def test_a_forked_child_can_use_the_pool_while_its_parent_is_using_it():
    assert "[0, 0, 0, 0, 0, 0]" in run_python("""
        import signal, threading
        x, w = np.ones((4, 32, 48, 48), np.float32), np.ones((32, 32, 3, 3), np.float32)
        def works():
            with sw.config(threads=2):
                return np.allclose(sw.conv(x, w), 288) and np.all(sw.max_pool(x, 2) == 1)
        def keep_working():
            while len(codes) < 6:
                works()
        assert works()
        codes = []
        threading.Thread(target=keep_working).start()
        for _ in range(6):
            if (child := os.fork()) == 0:
                signal.alarm(200)
                os._exit(0 if works() else 1)
            codes.append(os.waitpid(child, 0)[1])
        print(codes)
    """)


@on_linux
@pytest.mark.parametrize(
    ("limit", "environment"),
    [("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}), ("pass", {"OMP_NUM_THREADS": "1"})],
)
def test_the_default_thread_count_honours_limits(limit, environment):
    code = f"""
        {limit}
        before = status("Threads")
        sw.conv(np.ones((4, 32, 48, 48)), np.ones((32, 32, 3, 3)))
        print(status("Threads") - before)
    """
    assert run_python(code, **environment) == "0"


@on_linux
def test_thousands_of_shapes_do_not_grow_memory():
    grown_kib = run_python("""
        def visit(sizes):
            for n in sizes:
                x = np.ones((1, 3, 5 + n % 64, 5 + n // 64), np.float32)
                y, pullback = sw.vjp(lambda x, w: sw.max_pool(sw.conv(x, w), 2), x, np.ones((4, 3, 3, 3), np.float32))
                pullback(y)
                sw.avg_pool(x, 2)
        visit(range(4095, 3000, -1))
        before = status("VmHWM")
        visit(range(3000))
        print(status("VmHWM") - before)
    """)
    assert int(grown_kib) < 8 * 1024


@on_linux
def test_a_convolutions_scratch_is_far_smaller_than_its_im2col_matrix():
    grown_kib = run_python("""
        x, w = np.ones((1, 16, 512, 512), np.float32), np.ones((4, 16, 7, 7), np.float32)
        before = status("VmHWM")
        y, pullback = sw.vjp(sw.conv, x, w)
        pullback(y)
        print(status("VmHWM") - before)
    """)
    assert int(grown_kib) < 6 * 16 * 1024  # x has 16 MiB, and the matrix 49 times as much.


def test_morphologys_scratch_does_not_grow_with_the_structure():
    x = np.ones((1, 1, 200, 200))
    tracemalloc.start()
    try:
        sw.vjp(sw.grey_dilation, x, np.zeros((1, 15, 15)))
        assert tracemalloc.get_traced_memory()[1] < 12 * x.nbytes
    finally:
        tracemalloc.stop()


@on_linux
def test_offsets_pass_32_bits(tmp_path):
    x = np.memmap(tmp_path / "sparse", np.float64, "w+", shape=(1, 1, 5, 2**30))  # Only written pages take space.
    x[0, 0, :, 0] = np.arange(5)
    y, indices = sw.max_pool(x, (5, 1), stride=2**30, return_indices=True)
    assert (y.item(), indices.item()) == (4, 2**32)
    assert sw.avg_pool(x, (5, 1), stride=2**30).item() == 2
    assert sw.conv(x, np.ones((1, 1, 5, 1)), stride=2**30).item() == 10


X, W, HUGE = np.ones((1, 1, 4, 4, 4)), np.ones((1, 1, 2, 2, 2)), 2**31 - 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: sw.conv(X, W, padding=HUGE),
        lambda: sw.conv(X, W, padding=2**22),
        lambda: sw.conv(X, W, padding=HUGE, padding_mode="edge"),
        lambda: sw.conv(X, W, stride=2**64),
        lambda: sw.conv(X, W, dilation=2**62),
        lambda: sw.conv(X[:0], W, padding=HUGE),
        lambda: sw.conv_transpose(X, W, stride=HUGE),
        lambda: sw.conv_weight_grad(X, X[..., :1, :1, :1], 2**30, padding=2**29 - 2),
        lambda: sw.max_pool(X, HUGE, dilation=HUGE),
        lambda: sw.avg_pool(X, 1, padding=HUGE),
        lambda: sw.adaptive_max_pool(X, 2**32),
        lambda: sw.max_unpool(X, np.zeros(X.shape, int), 2**32),
        lambda: sw.upsample(X, HUGE),
        lambda: sw.im2col(X, 2**22, padding="same"),
        lambda: sw.grey_erosion(X, W[0], padding=HUGE),
    ],
)
def test_sizes_whose_products_overflow_are_refused(call):
    with pytest.raises(ValueError, match=r"limit|at most|more than"):
        call()


def test_huge_windows_over_small_inputs_give_their_small_results():
    code = """
        resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))
        x, huge = np.arange(64.0).reshape(1, 1, 4, 4, 4), 2**31 - 1
        print(
            sw.max_pool(x, huge, padding="same").item(),
            sw.avg_pool(x, huge, padding="same").item(),
            sw.lp_pool(x, huge, padding="same", p=1).item(),
            sw.conv(x + 1, np.ones((1, 1, 1, 1, 1)), stride=huge, padding=huge).sum(),
            sw.conv(x + 1, np.ones((1, 1, 2, 2, 2)), dilation=huge, padding="causal").sum(),
            sw.local_response_norm(x, huge, alpha=0).sum(),
        )
    """
    assert_array_equal(np.array(run_python(code).split(), float), [63, 31.5, 2016, 1, 2080, 2016])


def test_importing_every_native_build_is_harmless():
    for module in pkgutil.iter_modules(builds.__path__, f"{builds.__name__}."):
        importlib.import_module(module.name)
    assert sw.conv([[[1, 2, 3]]], [[[1, 10]]]).tolist() == [[[21, 32]]]


@pytest.mark.parametrize("call", ["sw.conv(x, w)", "network(x)", "sw.max_pool(x[..., ::2], 1)"])
def test_the_process_exits_cleanly_while_daemon_threads_are_in_kernels(call):
    code = f"""
        import threading, time
        x, w = np.ones((1, 16, 96, 96), np.float32), np.ones((16, 16, 3, 3), np.float32)
        network, running = sw.jit(lambda x: sw.conv(sw.conv(x, w), w)), threading.Semaphore(0)
        def serve():
            while True:
                {call}
                running.release()
        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)  # The threads come back from their kernels while the interpreter shuts down.
        for _ in range(3):
            threading.Thread(target=serve, daemon=True).start()
            running.acquire()
        np.slow_to_go = SlowToGo()
        print("done")
    """
    assert run_python(code) == "done"


@on_linux
def test_a_forked_child_counts_its_own_cores():
    code = """
        x, w = np.ones((4, 32, 48, 48)), np.ones((32, 32, 3, 3))
        network = sw.jit(lambda x: sw.conv(x, w))
        sw.conv(x, w), network(x)
        if os.fork() == 0:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            sw.conv(x, w), network(x), sw.conv(x[1:], w)
            sw.show_config()
            print("running:", status("Threads"), flush=True)
            os._exit(0)
        os.wait()
    """
    assert {"threads: 1", "running: 1"} <= set(run_python(code).splitlines())


@on_linux
def test_a_signal_is_answered_between_the_layers_of_a_network():
    code = """
        import signal
        w = np.full((64, 64, 1), 1 / 64, np.float32)
        @sw.jit
        def network(first, last):
            for _ in range(300):
                first = sw.conv(first, w)
            return first + last
        first, last = np.ones((1, 64, 20_000), np.float32), np.zeros((1, 64, 20_000), np.float32)
        with sw.config(threads=1):
            assert np.all(network(first, last) == 1)
            # Only a handler that runs before the last layer can change the result.
            signal.signal(signal.SIGVTALRM, lambda *_: last.fill(1))
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            print(network(first, last).min())
            signal.signal(signal.SIGVTALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
            try:
                network(first, last)
            except KeyboardInterrupt:
                print(network(first, last).min())
    """
    assert run_python(code).split() == ["2.0", "2.0"]
