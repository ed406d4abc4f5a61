"""Bounds the connections on which no request has authenticated yet. No I/O.

A new connection is never refused, since it may be a real caller's or a probe's. An old one is closed to make room.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

MAX_ANONYMOUS = 2048
PATIENT_UP_TO = 256  # with more than this many, each has only PATIENCE_SECONDS
PATIENCE_SECONDS = 5.0
_CONNECTION_BYTES = 32 * 1024  # about what an idle TLS connection takes


@dataclass(eq=False, slots=True)
class Arrival:
    address: str
    close: Callable[[], None]
    at: float = field(default_factory=lambda: time.monotonic())
    weight: int = 1


class AnonymousConnections:
    def __init__(self, limit: int = MAX_ANONYMOUS) -> None:
        self.closed = 0  # to make room
        self._limit = limit
        self._total = 0
        self._oldest_first: dict[Arrival, None] = {}
        self._by_address: dict[str, dict[Arrival, None]] = {}
        self._weights: Counter[str] = Counter()

    def __len__(self) -> int:
        return len(self._oldest_first)

    def add(self, arrival: Arrival) -> None:
        self._oldest_first[arrival] = self._by_address.setdefault(arrival.address, {})[arrival] = None
        self._grow(arrival.address, arrival.weight)

    def weigh(self, arrival: Arrival, buffered: int) -> None:
        """A head may have a megabyte, so a connection counts once more for each 32 KiB of it."""
        more = 1 + buffered // _CONNECTION_BYTES - arrival.weight
        if more and arrival in self._oldest_first:
            arrival.weight += more
            self._grow(arrival.address, more)

    def discard(self, arrival: Arrival) -> None:
        """It has authenticated, or has gone."""
        if arrival in self._oldest_first:
            address = arrival.address
            del self._oldest_first[arrival], self._by_address[address][arrival]
            self._total -= arrival.weight
            self._weights[address] -= arrival.weight
            if not self._by_address[address]:
                del self._by_address[address], self._weights[address]

    def close_overdue(self) -> bool:
        """Closes the oldest if it has had its time, and says whether it did."""
        oldest = next(iter(self._oldest_first), None)
        if oldest is None or self._total <= PATIENT_UP_TO or time.monotonic() - oldest.at < PATIENCE_SECONDS:
            return False
        self._close(oldest)
        return True

    def _grow(self, address: str, weight: int) -> None:
        """The address that has the most gives way, so a flood from one address closes only its own connections."""
        self._total += weight
        self._weights[address] += weight
        while self._total > self._limit:
            [(heaviest, _)] = self._weights.most_common(1)
            self._close(next(iter(self._by_address[heaviest])))

    def _close(self, arrival: Arrival) -> None:
        self.discard(arrival)
        self.closed += 1
        arrival.close()
