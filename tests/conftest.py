import os

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("VWGATE_KCP"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("real_kcp")])
        items[:] = [item for item in items if not item.get_closest_marker("real_kcp")]
