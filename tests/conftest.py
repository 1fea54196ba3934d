"""Settings for the whole suite."""

from hypothesis import HealthCheck, settings

settings.register_profile("seeded", deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
