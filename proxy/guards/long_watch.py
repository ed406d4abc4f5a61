"""A watch that costs an idle server almost nothing, for when there are hundreds of them."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from proxy.client.backend import Backend
from proxy.client.backoff import Backoff
from proxy.client.reflector import Collection, Reflector
from proxy.client.store import Store
from routing.apierrors import StatusError

_WATCH_SECONDS = (1800, 3600)  # a range, so that the watches are not all renewed at once
# An API server sends each watch a bookmark every minute. A longer silence shows a half-open connection.
SILENCE_SECONDS = 75.0
_LONGEST_BACKOFF = 60.0
_BACKOFF_WHILE_NOT_SERVED = Backoff(0.1, 1800.0)

T = TypeVar("T")


class _NotServedError(Exception):
    """The server answered 404."""


class LongWatch(Generic[T]):
    """Keeps a store equal to a collection. While the watch fails, the store keeps what was last seen."""

    def __init__(
        self, backend: Backend, path: str, parse: Callable[[bytes], T], store: Store[T], selector: str = ""
    ) -> None:
        """With a selector, only metadata is read."""
        self.has_listed = False
        self.served = True
        self.settled = asyncio.Event()  # the first list has succeeded or failed
        collection = Collection(path, selector, bool(selector), random.randint(*_WATCH_SECONDS), _LONGEST_BACKOFF)
        self._start: Callable[[], Reflector[T]] = lambda: Reflector(
            backend, collection, parse, store, failed=self._failed
        )
        self._reflector = self._start()

    @property
    def fresh(self) -> bool:
        return self._reflector.failure is None and self._silence < SILENCE_SECONDS

    @property
    def _silence(self) -> float:
        return time.monotonic() - self._reflector.heard

    async def run(self) -> None:
        misses = 0
        while True:
            try:
                async with asyncio.TaskGroup() as tasks:
                    reflecting = tasks.create_task(self._reflector.run())
                    await self._reflector.synced.wait()
                    self.has_listed, self.served, misses = True, True, 0
                    self.settled.set()
                    await self._until_silent()
                    reflecting.cancel()
            except* _NotServedError:
                self.served, misses = False, misses + 1
            if misses:
                await asyncio.sleep(_BACKOFF_WHILE_NOT_SERVED.delay(misses))
            self._reflector = self._start()

    async def _until_silent(self) -> None:
        """A reflector that has failed is waiting to try again, for as long as the server has asked it to."""
        while self._reflector.failure or self._silence < SILENCE_SECONDS:
            await asyncio.sleep(SILENCE_SECONDS if self._reflector.failure else SILENCE_SECONDS - self._silence)

    def _failed(self, error: StatusError) -> None:
        self.settled.set()
        if error.code == 404:
            raise _NotServedError
