"""A bounded cache of review answers, in which equal reviews in flight share one call."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import TLRUCache

from routing.errors import StatusError, too_many

ALLOW_SECONDS = 10.0
DENY_SECONDS = 5.0
MAX_ANSWERS = 8192
MAX_IN_FLIGHT = 256

V = TypeVar("V")


class ReviewCache(Generic[V]):
    """A true answer is an allow and a false one a denial. A failure is shared by those who wait, and not kept."""

    def __init__(self) -> None:
        self._answers: TLRUCache[Hashable, V] = TLRUCache(
            MAX_ANSWERS, lambda _key, answer, now: now + (ALLOW_SECONDS if answer else DENY_SECONDS)
        )
        self._in_flight: dict[Hashable, _Flight] = {}

    async def get(self, key: Hashable, review: Callable[[], Awaitable[V]]) -> V:
        while True:
            try:
                return self._answers[key]
            except KeyError:
                flight = self._in_flight.get(key)
            if flight is None:
                return await self._lead(key, review)
            await flight.wait()  # if the leader's client left, there is no answer, and the next waiter leads
            if flight.failure:
                raise StatusError(flight.failure.code, flight.failure.message, flight.failure.details)

    async def _lead(self, key: Hashable, review: Callable[[], Awaitable[V]]) -> V:
        if len(self._in_flight) >= MAX_IN_FLIGHT:
            raise too_many("too many reviews are waiting for the backend; try again shortly")
        flight = self._in_flight[key] = _Flight()
        try:
            answer = self._answers[key] = await review()
            return answer
        except StatusError as failure:
            flight.failure = failure
            raise
        finally:
            del self._in_flight[key]
            flight.set()


class _Flight(asyncio.Event):
    failure: StatusError | None = None
