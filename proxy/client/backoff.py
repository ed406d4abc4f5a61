"""How long to wait before trying again."""

import random
from dataclasses import dataclass

from proxy.client.backend import BackendError


@dataclass(frozen=True)
class Backoff:
    """Doubles from `first` to `longest`, in seconds. Jitter keeps many keys from being retried at the same moment."""

    first: float
    longest: float

    def delay(self, failures: int, error: BaseException | None = None) -> float:
        """The wait after this many failures in a row. It is never less than the Retry-After of `error`."""
        own = min(self.first * 2.0 ** min(max(failures - 1, 0), 32), self.longest) * random.uniform(0.8, 1)
        return max(own, retry_after(error) * random.uniform(1, 1.2))


def retry_after(error: BaseException | None) -> float:
    """The Retry-After of the server's answer that caused this error, or 0."""
    while error is not None and not isinstance(error, BackendError):
        error = error.__cause__
    return error.retry_after if error else 0
