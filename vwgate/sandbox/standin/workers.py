"""Runs the stand-in's controllers on the objects that have changed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping

from vwgate.sandbox.standin.rest import ApiError

SyncHandler = Callable[[str, str], Awaitable[None]]  # it takes an object's cluster and name

_WORKERS = 8
_RETRY_SECONDS = 0.3

log = logging.getLogger(__name__)


class SyncWorkers:
    """Two workers may have the same object at once. That is safe, as each update names the version that it saw."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[tuple[str, str, str]] = asyncio.Queue()
        self._queued: set[tuple[str, str, str]] = set()  # which bounds the queue by the number of objects

    def enqueue(self, kind: str, cluster: str, name: str) -> None:
        if (key := (kind, cluster, name)) not in self._queued:
            self._queued.add(key)
            self._queue.put_nowait(key)

    async def run(self, handlers: Mapping[str, SyncHandler]) -> None:
        """`handlers` has a function for each kind."""
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_WORKERS):
                tasks.create_task(self._work(handlers))

    async def _work(self, handlers: Mapping[str, SyncHandler]) -> None:
        while True:
            kind, cluster, name = key = await self._queue.get()
            self._queued.remove(key)
            try:
                await handlers[kind](cluster, name)
            except ApiError as error:
                if error.code not in (404, 409):
                    log.warning("cannot sync %s %s in %s: %s", kind, name, cluster, error)
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self.enqueue, *key)
            except (LookupError, TypeError, ValueError, AttributeError):
                # Workspaces and their types have no schema here, so a malformed one must not end the stand-in.
                log.exception("cannot read %s %s in %s", kind, name, cluster)
