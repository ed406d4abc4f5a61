"""A bounded cache of review answers, in which equal reviews in flight share one call."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from routing.apierrors import StatusError, too_many

ALLOW_SECONDS = 10.0
DENY_SECONDS = 5.0
MAX_ANSWERS = 8192
MAX_IN_FLIGHT = 256

V = TypeVar("V")


class ReviewCache(Generic[V]):
    """A true answer is an allow and a false one a denial. A failure is shared by those who wait, and not kept."""

    def __init__(self) -> None:
        # Each answer with its expiry, oldest first. A library's timed cache costs more per look-up than all the rest.
        self._answers: OrderedDict[Hashable, tuple[V, float]] = OrderedDict()
        self._in_flight: dict[Hashable, _Flight] = {}

    def allowed(self, key: Hashable) -> V | None:
        """The allow that is kept for the key, if any. It spares most requests the coroutine of `get`."""
        kept = self._answers.get(key)
        return kept[0] if kept and kept[0] and time.monotonic() < kept[1] else None

    async def get(self, key: Hashable, review: Callable[[], Awaitable[V]]) -> V:
        while True:
            if (kept := self._answers.get(key)) and time.monotonic() < kept[1]:
                return kept[0]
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
            answer = await review()
            self._keep(key, answer)
            return answer
        except StatusError as failure:
            flight.failure = failure
            raise
        finally:
            del self._in_flight[key]
            flight.set()

    def _keep(self, key: Hashable, answer: V) -> None:
        now, answers = time.monotonic(), self._answers
        answers.pop(key, None)
        while answers and (len(answers) >= MAX_ANSWERS or next(iter(answers.values()))[1] <= now):
            answers.popitem(last=False)
        answers[key] = answer, now + (ALLOW_SECONDS if answer else DENY_SECONDS)


class _Flight(asyncio.Event):
    failure: StatusError | None = None
