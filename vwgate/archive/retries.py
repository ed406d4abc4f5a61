"""Repeating requests to kcp, with a backoff that honours Retry-After, and running several at once."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from proxy.client.backoff import Backoff
from routing.apierrors import StatusError

_BACKOFF = Backoff(0.2, 2.0)
_POLLING = Backoff(0.05, 0.5)
_ATTEMPTS = 5

T = TypeVar("T")


def is_temporary(error: StatusError) -> bool:
    return error.code == 429 or error.code >= 500


async def with_retries(request: Callable[[], Awaitable[T]], *, also: tuple[int, ...] = ()) -> T:
    """Repeats a request a few times while the server is failing or busy, or answers with a code in `also`."""
    failures = 0
    while True:
        try:
            return await request()
        except StatusError as error:
            failures += 1
            # Being told to slow down is no sign that the request will fail.
            attempts = 4 * _ATTEMPTS if error.code == 429 else _ATTEMPTS
            if failures >= attempts or not (is_temporary(error) or error.code in also):
                raise
            await asyncio.sleep(_BACKOFF.delay(failures, error))


async def poll(request: Callable[[], Awaitable[T]], ready: Callable[[T], object], seconds: float) -> T:
    """The first answer that is ready, or the last when time is up. 403 and 404 may be from a cache that trails."""
    deadline, rounds = time.monotonic() + seconds, 0
    while True:
        rounds, failure = rounds + 1, None
        try:
            if ready(answer := await request()) or time.monotonic() > deadline:
                return answer
        except StatusError as error:
            if time.monotonic() > deadline or not (is_temporary(error) or error.code in (403, 404)):
                raise
            failure = error
        await asyncio.sleep(_POLLING.delay(rounds, failure))


async def together(*jobs: Coroutine[Any, Any, object]) -> None:
    """The first failure cancels the other jobs, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for job in jobs:
                tasks.create_task(job)
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


async def for_each(values: Iterable[T], job: Callable[[T], Awaitable[object]], at_once: int) -> None:
    rest = iter(values)

    async def work() -> None:
        for value in rest:
            await job(value)

    await together(*(work() for _ in range(at_once)))
