"""Going on after a refusal that is an answer, such as 404 for an API that a workspace lacks."""

from collections.abc import Iterator
from contextlib import contextmanager

from proxy.client.backend import BackendError


@contextmanager
def ignoring(*codes: int) -> Iterator[None]:
    try:
        yield
    except BackendError as error:
        if error.code not in codes:
            raise
