import os
import threading
from functools import partialmethod

import httpcore
import httpx
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--http2", action="store_true", help="The tests' own HTTP clients offer HTTP/2.")


def pytest_configure(config):
    if config.getoption("--http2"):
        httpx.Client.__init__ = partialmethod(httpx.Client.__init__, http2=True)
        _one_request_at_a_time(httpcore.HTTPConnection)


def _one_request_at_a_time(connection_class):
    """httpx's threads cannot safely share an HTTP/2 connection, and one that reads a watch would block the others."""
    is_available, handle_request = connection_class.is_available, connection_class.handle_request

    def alone(connection, request):
        if not (sending := vars(connection).setdefault("sending", threading.Lock())).acquire(blocking=False):
            raise httpcore.ConnectionNotAvailable
        try:
            if connection._connection and not connection.is_idle():
                raise httpcore.ConnectionNotAvailable
            return handle_request(connection, request)
        finally:
            sending.release()

    connection_class.is_available = lambda connection: is_available(connection) and connection.is_idle()
    connection_class.handle_request = alone


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("VWGATE_KCP"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("real_kcp")])
        items[:] = [item for item in items if not item.get_closest_marker("real_kcp")]
