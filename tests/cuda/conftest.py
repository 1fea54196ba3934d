"""These tests run on a stand-in for CuPy, or with --gpu, on CuPy and a card."""

import contextlib
import sys

import pytest

import hosted


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the CUDA tests on a real GPU")


def pytest_configure(config):
    if config.getoption("--gpu", False):
        try:
            import cupy

            cupy.zeros(1).get()
        except Exception as error:  # CuPy has types of its own for a missing driver and a missing card.
            pytest.exit(f"no test was run, since --gpu needs CuPy and a GPU: {error!r}", pytest.ExitCode.USAGE_ERROR)


@pytest.fixture(scope="session")
def on_gpu(request):
    return request.config.getoption("--gpu", False)


@pytest.fixture(scope="session")
def stand_in():
    return hosted.make_module()


@pytest.fixture
def cupy(on_gpu, stand_in, monkeypatch):
    if not on_gpu:
        monkeypatch.setitem(sys.modules, "cupy", stand_in)
    return sys.modules["cupy"]


@pytest.fixture
def waits(on_gpu, monkeypatch):
    """`with waits() as found:` lists each time that the host waits for the device within the block."""
    if on_gpu:
        from cupy._core import syncdetect

        monkeypatch.setattr(syncdetect, "_declare_synchronize", lambda: hosted.state.waits.append(0))

    @contextlib.contextmanager
    def watch():
        found, start = [], len(hosted.state.waits)
        yield found
        found += hosted.state.waits[start:]

    return watch
