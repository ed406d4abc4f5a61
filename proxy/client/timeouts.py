"""Time limits for requests, which stand still while a person signs in."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType

_enclosing: ContextVar[tuple["RequestTimeout", ...]] = ContextVar("timeouts", default=())


class RequestTimeout:
    """As `asyncio.timeout`. Use it around anything that may have to ask for a credential."""

    def __init__(self, seconds: float) -> None:
        self._left = seconds
        self._pauses = 0
        self._open = False

    async def __aenter__(self) -> asyncio.Timeout:
        self._timeout = await asyncio.timeout(self._left).__aenter__()
        self._open, self._token = True, _enclosing.set((*_enclosing.get(), self))
        return self._timeout

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._open = False  # a task that was started inside may live on
        _enclosing.reset(self._token)
        await self._timeout.__aexit__(kind, error, trace)

    def pause(self) -> None:
        self._pauses += 1
        if self._is_running() and (when := self._timeout.when()) is not None:
            self._left = when - asyncio.get_running_loop().time()
            self._timeout.reschedule(None)

    def resume(self) -> None:
        self._pauses -= 1
        if self._is_running() and not self._pauses:
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._left)

    def _is_running(self) -> bool:
        return self._open and not self._timeout.expired()


@contextmanager
def timeouts_paused() -> Iterator[None]:
    """Time in here counts against no RequestTimeout that encloses it, in this task or in those that started it."""
    paused = _enclosing.get()
    for timeout in paused:
        timeout.pause()
    try:
        yield
    finally:
        for timeout in paused:
            timeout.resume()
