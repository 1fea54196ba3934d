"""Settings for the whole suite."""

import os

from hypothesis import HealthCheck, settings

# PyTorch's threads would spin, which makes its tiny calls many times slower on busy cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # Coverage is what the other tests have earned.
    items.sort(key=lambda item: item.path.name == "test_coverage.py")
