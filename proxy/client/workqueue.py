"""A work queue with client-go's semantics, and with priorities and fairness between flows.

A key is in the queue at most once, and no two workers have it at the same time. A key that is added while a worker has
it is queued again when that worker is done. So the queue is bounded by the number of distinct keys.
"""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

from proxy.client.backoff import Backoff

K = TypeVar("K", bound=Hashable)


class _Lane(NamedTuple):
    priority: int
    flow: Hashable


class WorkQueue(Generic[K]):
    """Higher priorities go first. Within a priority the flows take turns, and each has at most `flow_limit` workers."""

    def __init__(
        self, backoff: Backoff, flow_of: Callable[[K], Hashable] = lambda _: None, flow_limit: int | None = None
    ) -> None:
        self._backoff = backoff
        self._flow_of = flow_of
        self._flow_limit = flow_limit
        self._ready: dict[int, OrderedDict[Hashable, OrderedDict[K, None]]] = {}  # by priority, then by flow
        self._queued: dict[K, _Lane] = {}
        self._processing: dict[K, _Lane] = {}
        self._workers: Counter[_Lane] = Counter()
        self._dirty: dict[K, int] = {}  # keys that were added while a worker had them, with their priorities
        self._dirty_unless_delayed: dict[K, int] = {}
        self._delayed: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._failures: dict[K, int] = {}
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._queued)

    def add(self, key: K, priority: int = 0) -> None:
        """Adding a key that is queued already can raise its priority, and never lowers it."""
        if key in self._processing:
            self._dirty[key] = max(priority, self._dirty.get(key, priority))
            return
        if key in self._queued:
            if self._queued[key].priority >= priority:
                return
            self._remove(key)
        self._queued[key] = lane = _Lane(priority, self._flow_of(key))
        self._ready.setdefault(priority, OrderedDict()).setdefault(lane.flow, OrderedDict())[key] = None
        self._changed.set()

    def add_unless_delayed(self, key: K, priority: int = 0) -> None:
        """For an event that must not cut a backoff short, not even the one that a worker is about to start."""
        if key in self._processing:
            self._dirty_unless_delayed[key] = max(priority, self._dirty_unless_delayed.get(key, priority))
        elif key not in self._delayed:
            self.add(key, priority)

    def add_after(self, key: K, delay: float, priority: int = 0) -> None:
        """Of several delayed adds of one key, only the earliest is kept."""
        loop = asyncio.get_running_loop()
        due = loop.time() + delay
        if key in self._delayed and self._delayed[key][0] <= due:
            return
        self._cancel_delay(key)
        self._delayed[key] = due, loop.call_later(delay, self._end_delay, key, priority)

    def add_rate_limited(self, key: K, error: BaseException | None = None, priority: int = 0) -> None:
        """Counts a failure, and adds the key after its backoff or the error's Retry-After, whichever is longer."""
        self._failures[key] = self.failures(key) + 1
        self._cancel_delay(key)
        self.add_after(key, self._backoff.delay(self._failures[key], error), priority)

    def forget(self, key: K) -> None:
        """Resets the key's backoff, and drops its delayed add."""
        self._failures.pop(key, None)
        self._cancel_delay(key)

    def failures(self, key: K) -> int:
        return self._failures.get(key, 0)

    def is_delayed(self, key: K) -> bool:
        """False for a key whose worker has yet to fail, so events should use `add_unless_delayed` and not ask."""
        return key in self._delayed

    async def get(self, min_priority: int | None = None) -> K:
        """Waits for a key. The worker must then call `done`."""
        while (found := self._next(min_priority)) is None:
            self._changed.clear()
            await self._changed.wait()
        key, lane = found
        self._ready[lane.priority].move_to_end(lane.flow)
        self._remove(key)
        self._processing[key] = lane
        self._workers[lane] += 1
        return key

    def done(self, key: K) -> None:
        lane = self._processing.pop(key)
        self._workers[lane] -= 1
        if not self._workers[lane]:
            del self._workers[lane]
        if key in self._dirty:
            self.add(key, self._dirty.pop(key))
        if key in self._dirty_unless_delayed:
            self.add_unless_delayed(key, self._dirty_unless_delayed.pop(key))
        if self._queued:
            self._changed.set()  # the flow may have been at its limit

    def _next(self, min_priority: int | None) -> tuple[K, _Lane] | None:
        for priority in sorted(self._ready, reverse=True):
            if min_priority is not None and priority < min_priority:
                break
            for flow, keys in self._ready[priority].items():
                lane = _Lane(priority, flow)
                if self._flow_limit is None or self._workers[lane] < self._flow_limit:
                    return next(iter(keys)), lane
        return None

    def _remove(self, key: K) -> None:
        priority, flow = self._queued.pop(key)
        flows = self._ready[priority]
        del flows[flow][key]
        if not flows[flow]:
            del flows[flow]

    def _end_delay(self, key: K, priority: int) -> None:
        del self._delayed[key]
        self.add(key, priority)

    def _cancel_delay(self, key: K) -> None:
        if delayed := self._delayed.pop(key, None):
            delayed[1].cancel()
