"""An event loop on virtual time. When every task waits, the clock jumps to the next timer, so an hour takes no time.

A test moves the clock by sleeping:

    @on_virtual_time
    async def test_a_retry_comes_after_a_minute():
        ...
        await asyncio.sleep(60)

`time.monotonic` and `time.time` follow the loop while it runs. `datetime.now` does not, nor does a function that was
looked up earlier, such as the default timer of a TTLCache. The loop has no sockets, subprocesses or signals.
"""

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

START = 1000.0  # not 0, which code may use for "never"
EPOCH = 1_800_000_000.0  # time.time() at START
_MAX_TURNS = 100_000  # of the loop, at one moment

T = TypeVar("T")


class DeadlockError(AssertionError):
    """Every task waits, and no timer is left to wake one."""


class BusyLoopError(AssertionError):
    """Some task never waits for the clock, so on real time it would keep a core busy."""


class VirtualTimeLoop(asyncio.BaseEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self.set_debug(False)
        self._now, self._turns = START, 0
        self._clock_resolution = 1e-6  # more than a float's rounding, even after years of virtual time
        self._selector = self  # the base class waits by calling `select` on this

    def time(self) -> float:
        return self._now

    def select(self, timeout: float | None) -> None:
        if timeout is None:
            raise DeadlockError(f"every task waits for ever: {asyncio.all_tasks(self)}")
        self._turns += 1
        if timeout > 0:
            self._now, self._turns = self._scheduled[0].when(), 0
        elif self._turns == _MAX_TURNS:
            raise BusyLoopError(f"{_MAX_TURNS} turns have passed, and no time")

    def run_in_executor(self, executor: object, func: Callable[..., T], *args: object) -> asyncio.Future[T]:
        """Runs it at once. A real thread would race with the clock."""
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:  # noqa: BLE001  the caller gets it, as from a thread
            future.set_exception(error)
        return future

    def _process_events(self, events: None) -> None:
        """There is no I/O."""

    def _write_to_self(self) -> None:
        """The loop never blocks, so it needs no waking."""


def run(main: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, on virtual time. Tasks that are left are cancelled, and an error in a callback is raised."""
    loop, errors = VirtualTimeLoop(), []
    loop.set_exception_handler(lambda _, context: errors.append(context))
    real = time.monotonic, time.time
    time.monotonic, time.time = loop.time, lambda: EPOCH + loop.time() - START
    try:
        result = loop.run_until_complete(main)
    finally:
        try:
            _clean_up(loop)
        finally:
            time.monotonic, time.time = real
            loop.close()
    if errors:
        raise AssertionError(errors[0]["message"]) from errors[0].get("exception")
    return result


def _clean_up(loop: VirtualTimeLoop) -> None:
    if left := asyncio.all_tasks(loop):
        for task in left:
            task.cancel()
        loop.run_until_complete(asyncio.wait(left))
    loop.run_until_complete(loop.shutdown_asyncgens())


def on_virtual_time(test: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """Turns an async test into a plain one that runs on virtual time. Fixtures and parameters work as usual."""

    @functools.wraps(test)
    def plain(*args: object, **kwargs: object) -> None:
        run(test(*args, **kwargs))

    return plain


def elapsed() -> float:
    """Virtual seconds since `run` began."""
    return asyncio.get_running_loop().time() - START


async def settle() -> None:
    """Returns when every other task waits. The clock does not move."""
    loop = asyncio.get_running_loop()
    await asyncio.sleep(0)
    while loop._ready:
        await asyncio.sleep(0)
