"""How a handler says "not yet"."""

import math

_SHORTEST_SECONDS = 0.1  # each run costs the server a request


class RetryAfter(Exception):  # noqa: N818  it is no error
    """Raise this in a handler to have it run again in `seconds`. Nothing is released, and it is not a failure."""

    def __init__(self, seconds: float, reason: str = "") -> None:
        if not 0 <= seconds < math.inf:
            raise ValueError(f"RetryAfter needs a finite number of seconds, 0 or more, and got {seconds}")
        super().__init__(seconds, reason)
        self.seconds = max(seconds, _SHORTEST_SECONDS)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason or 'not yet'}; try again in {self.seconds:g} s"


def requested_retry(error: BaseException) -> RetryAfter | None:
    """A handler's TaskGroup wraps what its tasks raise. If that is nothing but RetryAfter, the longest one counts."""
    if not isinstance(error, BaseExceptionGroup):
        return error if isinstance(error, RetryAfter) else None
    retries = [retry for member in error.exceptions if (retry := requested_retry(member))]
    return max(retries, key=lambda retry: retry.seconds) if len(retries) == len(error.exceptions) else None
