"""Repeating a request, with a backoff that honours Retry-After."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import TypeVar

from proxy.client.backend import BackendError
from proxy.client.backoff import Backoff
from routing.apierrors import StatusError

_BACKOFF = Backoff(0.2, 2.0)
_POLLING = Backoff(0.05, 0.5)
_OUTAGE = Backoff(0.1, 5.0)

T = TypeVar("T")


def is_temporary(error: Exception, also: tuple[int, ...] = ()) -> bool:
    """Whether the server is busy, failing or out of reach, or answered with one of the codes in `also`."""
    return isinstance(error, StatusError) and (error.code in (429, *also) or error.code >= 500)


def is_conflict(error: Exception) -> bool:
    """Whether the object changed or went between a read and a write, so that the next step is to read it again."""
    return isinstance(error, BackendError) and error.code in (404, 409)


async def with_retries(
    request: Callable[[], Awaitable[T]],
    retriable: Callable[[Exception], bool] = is_temporary,
    *,
    attempts: int = 5,
    backoff: Backoff = _BACKOFF,
) -> T:
    """Raises the first error that is not retriable, or else that of the last attempt."""
    failures = 0
    while True:
        try:
            return await request()
        except Exception as error:
            failures += 1
            # Being told to slow down is no sign that the request will fail.
            throttled = isinstance(error, StatusError) and error.code == 429
            if not retriable(error) or failures >= (4 * attempts if throttled else attempts):
                raise
            await asyncio.sleep(backoff.delay(failures, error))


async def poll(request: Callable[[], Awaitable[T]], ready: Callable[[T], object], seconds: float) -> T:
    """The first answer that is ready, or the last when time is up. 403 and 404 may be from a cache that trails."""
    deadline, rounds = time.monotonic() + seconds, 0
    while True:
        rounds, failure = rounds + 1, None
        try:
            if ready(answer := await request()) or time.monotonic() > deadline:
                return answer
        except StatusError as error:
            if time.monotonic() > deadline or not is_temporary(error, also=(403, 404)):
                raise
            failure = error
        await asyncio.sleep(_POLLING.delay(rounds, failure))


async def outlast_outage(
    request: Callable[[], Awaitable[T]], stop: asyncio.Event, failed: Callable[[StatusError], object]
) -> T | None:
    """Repeats the request for as long as it fails, and tells `failed` each time. None if `stop` is set first."""
    failures = count(1)
    while not stop.is_set():
        try:
            return await request()
        except StatusError as error:
            failed(error)
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _OUTAGE.delay(next(failures), error))
    return None
