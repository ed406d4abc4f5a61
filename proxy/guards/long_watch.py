"""A watch that costs an idle server almost nothing, for when there are hundreds of them.

kcp sends no bookmarks for a kind that does not change, so silence says nothing. TCP keepalive finds a dead connection.
"""

import asyncio
import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from proxy.cascade.inventory import lacks_watch_cache
from proxy.client.backend import Backend
from proxy.client.backoff import Backoff
from proxy.client.reflector import Collection, Reflector
from proxy.client.store import Store
from routing.apierrors import StatusError

_WATCH_SECONDS = (1800, 3600)  # a range, so that the watches are not all renewed at once
_LONGEST_BACKOFF = 60.0
_UNSERVED_SECONDS = 1.0
_BACKOFF_WHILE_NOT_SERVED = Backoff(0.1, 1800.0)

T = TypeVar("T")


class _NotServedError(Exception):
    """The server answered 404."""


class _RelistingReflector(Reflector[T]):
    async def _went_back(self) -> bool:
        """Lists after every failure. A resumed watch may stay silent, and would then never show that it works."""
        return True


class LongWatch(Generic[T]):
    """Keeps a store equal to a collection. While the watch fails, the store keeps what was last seen."""

    def __init__(
        self, backend: Backend, path: str, parse: Callable[[bytes], T], store: Store[T], selector: str = ""
    ) -> None:
        """With a selector, only metadata is read."""
        collection = Collection(path, selector, bool(selector), random.randint(*_WATCH_SECONDS), _LONGEST_BACKOFF)
        self._reflector = _RelistingReflector(backend, collection, parse, store, failed=self._failed)
        self._failing_since = self._last_failure = -math.inf
        self.settled = self._reflector.settled

    @property
    def fresh(self) -> bool:
        return self._reflector.fresh

    @property
    def has_listed(self) -> bool:
        return self._reflector.synced.is_set()

    @property
    def served(self) -> bool:
        """One 404 may have come from a proxy, so it takes a series of them."""
        failure = self._reflector.failure
        return failure is None or failure.code != 404 or self.failing_seconds < _UNSERVED_SECONDS

    @property
    def failing_seconds(self) -> float:
        """From the first to the last of a series of failures. Being told to slow down ends a series."""
        return self._last_failure - self._failing_since if self._reflector.failure else 0

    async def run(self) -> None:
        misses = 0
        while True:
            started = time.monotonic()
            with suppress(_NotServedError):
                await self._reflector.run()
            misses = 1 if time.monotonic() - started > _LONGEST_BACKOFF else misses + 1
            await asyncio.sleep(_BACKOFF_WHILE_NOT_SERVED.delay(misses))

    def _failed(self, error: StatusError) -> None:
        self._last_failure = time.monotonic()
        throttled = error.code == 429 and not lacks_watch_cache(error)
        if throttled or self._failing_since <= self._reflector.heard:
            self._failing_since = self._last_failure
        if error.code == 404:
            raise _NotServedError
