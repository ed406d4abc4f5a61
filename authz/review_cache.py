"""A bounded cache of the answers to reviews. Requests that need the same review at once share one call."""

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
    """A truthy answer counts as allowed, and a falsy one as denied.

    If a review fails, every request that was waiting for it gets the error, and nothing is cached.
    """

    def __init__(self) -> None:
        # Each answer and when it expires, oldest first. A library's TTL cache would be the slowest part of a look-up.
        self._answers: OrderedDict[Hashable, tuple[V, float]] = OrderedDict()
        self._in_flight: dict[Hashable, _PendingReview] = {}

    def allowed(self, key: Hashable) -> V | None:
        """The cached answer, if it is a fresh allow. For most requests this saves the cost of awaiting `get`."""
        cached = self._answers.get(key)
        return cached[0] if cached and cached[0] and time.monotonic() < cached[1] else None

    async def get(self, key: Hashable, review: Callable[[], Awaitable[V]]) -> V:
        while True:
            if (cached := self._answers.get(key)) and time.monotonic() < cached[1]:
                return cached[0]
            pending = self._in_flight.get(key)
            if pending is None:
                return await self._send(key, review)
            # If the request that sent the review is cancelled, there is no answer, and the next in line sends it again.
            await pending.wait()
            if pending.failure:
                raise StatusError(pending.failure.code, pending.failure.message, pending.failure.details)

    async def _send(self, key: Hashable, review: Callable[[], Awaitable[V]]) -> V:
        if len(self._in_flight) >= MAX_IN_FLIGHT:
            raise too_many("too many reviews are waiting for the backend; try again shortly")
        pending = self._in_flight[key] = _PendingReview()
        try:
            answer = await review()
            self._store(key, answer)
            return answer
        except StatusError as failure:
            pending.failure = failure
            raise
        finally:
            del self._in_flight[key]
            pending.set()

    def _store(self, key: Hashable, answer: V) -> None:
        now, answers = time.monotonic(), self._answers
        answers.pop(key, None)
        while answers and (len(answers) >= MAX_ANSWERS or next(iter(answers.values()))[1] <= now):
            answers.popitem(last=False)
        answers[key] = answer, now + (ALLOW_SECONDS if answer else DENY_SECONDS)


class _PendingReview(asyncio.Event):
    failure: StatusError | None = None
