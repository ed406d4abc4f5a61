"""A server's time, from the Date headers of its answers."""

import time
from datetime import UTC, datetime

_SET_BACK = 2.0  # seconds; a Date is cut to a whole second, and takes a moment to arrive


class ServerClock:
    """It runs on the monotonic clock between answers, so this machine's date has no part in it."""

    def __init__(self) -> None:
        self._offset: float | None = None

    def observe(self, unix_seconds: float) -> None:
        """Each Date is a lower bound of the server's time, so the greatest is the best until that clock is set back."""
        offset = unix_seconds - time.monotonic()
        if self._offset is None or not self._offset - _SET_BACK < offset < self._offset:
            self._offset = offset

    def now(self) -> datetime | None:
        """None until the server has answered."""
        return None if self._offset is None else datetime.fromtimestamp(self._offset + time.monotonic(), UTC)
