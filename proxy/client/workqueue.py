"""A work queue with client-go's semantics, and with priorities and fairness between flows.

A key is in the queue at most once, and no two workers have it at the same time. A key that is added while a worker has
it is queued again when that worker is done. So the queue is bounded by the number of distinct keys.
"""

import asyncio
import heapq
import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from proxy.client.backoff import Backoff

K = TypeVar("K", bound=Hashable)


_DUE_PER_TURN = 100  # of the event loop

# Plain tuples, which the garbage collector stops visiting.
_Lane = tuple[int, Hashable]  # a priority and a flow
_Delay = tuple[float, int, K, int]  # when it ends, a number that keeps the order, the key and its priority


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
        self._delayed: dict[K, _Delay[K]] = {}
        self._delays: list[_Delay[K]] = []  # a heap, which also has those that were dropped since it was last rebuilt
        self._numbers = itertools.count()
        self._timer: asyncio.TimerHandle | None = None  # one for all, or thousands could fire in one turn of the loop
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
            if self._queued[key][0] >= priority:
                return
            self._remove(key)
        self._queued[key] = priority, (flow := self._flow_of(key))
        self._ready.setdefault(priority, OrderedDict()).setdefault(flow, OrderedDict())[key] = None
        self._changed.set()

    def add_unless_delayed(self, key: K, priority: int = 0) -> None:
        """For an event that must not cut a backoff short, not even the one that a worker is about to start."""
        if key in self._processing:
            self._dirty_unless_delayed[key] = max(priority, self._dirty_unless_delayed.get(key, priority))
        elif key not in self._delayed:
            self.add(key, priority)

    def add_after(self, key: K, delay: float, priority: int = 0) -> None:
        """Of several delayed adds of one key, only the earliest is kept."""
        due = asyncio.get_running_loop().time() + delay
        if key in self._delayed and self._delayed[key][0] <= due:
            return
        self._delayed[key] = entry = due, next(self._numbers), key, priority
        heapq.heappush(self._delays, entry)
        if len(self._delays) > 2 * len(self._delayed) + _DUE_PER_TURN:
            self._delays = [*self._delayed.values()]
            heapq.heapify(self._delays)
        if self._delays[0] is entry:
            self._set_timer()

    def add_rate_limited(self, key: K, error: BaseException | None = None, priority: int = 0) -> None:
        """Counts a failure, and adds the key after its backoff or the error's Retry-After, whichever is longer."""
        self._failures[key] = self.failures(key) + 1
        self._delayed.pop(key, None)
        self.add_after(key, self._backoff.delay(self._failures[key], error), priority)

    def forget(self, key: K) -> None:
        """Resets the key's backoff, and drops its delayed add."""
        self._failures.pop(key, None)
        self._delayed.pop(key, None)

    def failures(self, key: K) -> int:
        return self._failures.get(key, 0)

    def is_delayed(self, key: K) -> bool:
        """False for a key whose worker has yet to fail, so events should use `add_unless_delayed` and not ask."""
        return key in self._delayed

    async def get(self, min_priority: int | None = None, max_priority: int | None = None) -> K:
        """Waits for a key. The worker must then call `done`."""
        while (found := self._next(min_priority, max_priority)) is None:
            self._changed.clear()
            await self._changed.wait()
        key, lane = found
        priority, flow = lane
        self._ready[priority].move_to_end(flow)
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

    def _next(self, min_priority: int | None, max_priority: int | None) -> tuple[K, _Lane] | None:
        for priority in sorted(self._ready, reverse=True):
            if min_priority is not None and priority < min_priority:
                break
            if max_priority is not None and priority > max_priority:
                continue
            for flow, keys in self._ready[priority].items():
                lane = priority, flow
                if self._flow_limit is None or self._workers[lane] < self._flow_limit:
                    return next(iter(keys)), lane
        return None

    def _remove(self, key: K) -> None:
        priority, flow = self._queued.pop(key)
        flows = self._ready[priority]
        del flows[flow][key]
        if not flows[flow]:
            del flows[flow]

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        if self._delays:
            due = self._delays[0][0]
            self._timer = asyncio.get_running_loop().call_at(due, self._end_delays, due)

    def _end_delays(self, due: float) -> None:
        now = max(asyncio.get_running_loop().time(), due)  # a timer may fire a moment early
        for _ in range(_DUE_PER_TURN):
            if not self._delays or self._delays[0][0] > now:
                break
            entry = _, _, key, priority = heapq.heappop(self._delays)
            if self._delayed.get(key) is entry:
                del self._delayed[key]
                self.add(key, priority)
        self._set_timer()
