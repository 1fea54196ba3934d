"""Settings for the whole suite."""

from hypothesis import HealthCheck, settings

settings.register_profile("seeded", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # Coverage is what the other tests have earned.
    items.sort(key=lambda item: item.path.name == "test_coverage.py")
