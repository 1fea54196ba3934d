"""Settings for the whole suite, which runs in one process or, with `-n`, in several."""

import gc
import os
import zlib

import pytest
from hypothesis import HealthCheck, find, settings, strategies

# Idle threads of PyTorch and OpenBLAS would spin, and take the cores from the other tests.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # The shortest wait that it takes.

settings.register_profile("seeded", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.register(CoverageLast(config))
    if path := os.environ.get("STRIDEWISE_PASSED"):
        config.pluginmanager.register(PassOnce(config, path))
    if one_in := os.environ.get("STRIDEWISE_SAMPLE"):
        config.pluginmanager.register(Sample(int(one_in)))


def pytest_collection_finish():
    # On its first use, an old Hypothesis looks for what refers to its generator, and warns if that is frozen.
    find(strategies.none(), lambda _: True)
    gc.freeze()  # Otherwise each full collection walks the thousands of tests and all that they import.


def is_worker(config):
    return hasattr(config, "workerinput")


def ledger():
    from stridewise.testing.ledger import _passed  # Late, since NumPy must load after the settings above.

    return _passed


class CoverageLast:
    """Runs test_coverage.py after all the other tests, in the main process, on what every worker has earned."""

    def __init__(self, config):
        self.config, self.path = config, config.rootpath / "tests" / "test_coverage.py"
        self.left_to_main = []

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        last = [item for item in items if item.path == self.path]
        items[:] = [item for item in items if item.path != self.path]
        if is_worker(self.config):
            self.config.workeroutput["left_to_main"] = [item.nodeid for item in last]
        else:
            items += last

    def pytest_sessionfinish(self):
        if is_worker(self.config):
            self.config.workeroutput["ledger"] = ledger()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node, error):
        if not error:
            self.left_to_main = node.workeroutput.get("left_to_main", [])
            for check, ops in node.workeroutput["ledger"].items():
                ledger()[check] |= ops

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        finished = yield
        if self.left_to_main:
            done = session.testscollected
            items = session.perform_collect([str(self.config.rootpath / name) for name in self.left_to_main])
            session.testscollected += done  # Collecting has started the count afresh.
            for item in items:
                self.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
        return finished


class Sample:
    """With STRIDEWISE_SAMPLE=N, runs one in N of each file's tests, and the same ones every time."""

    def __init__(self, one_in):
        self.one_in = one_in

    def pytest_collection_modifyitems(self, items):
        files = {}
        for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
            files.setdefault(item.path, []).append(item)
        kept = {item for group in files.values() for item in group[:: self.one_in]}
        items[:] = [item for item in items if item in kept]


class PassOnce:
    """With STRIDEWISE_PASSED=FILE, leaves out the tests that FILE lists, and adds to it those that pass."""

    def __init__(self, config, path):
        self.config, self.path = config, path

    def pytest_collection_modifyitems(self, items):
        with open(self.path, encoding="utf-8") as file:
            passed = set(file.read().splitlines())
        items[:] = [item for item in items if item.nodeid not in passed]

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and report.passed and not is_worker(self.config):
            with open(self.path, "a", encoding="utf-8") as file:
                print(report.nodeid, file=file)
