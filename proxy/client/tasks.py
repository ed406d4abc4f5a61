"""Running several jobs at once, and stopping them."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

_SIGNALS = (signal.SIGTERM, signal.SIGINT)

T = TypeVar("T")


async def together(*jobs: Coroutine[Any, Any, object]) -> None:
    """The first failure cancels the other jobs, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for job in jobs:
                tasks.create_task(job)
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


async def for_each(values: Iterable[T], job: Callable[[T], Awaitable[object]], at_once: int) -> None:
    rest = iter(values)

    async def work() -> None:
        for value in rest:
            await job(value)

    await together(*(work() for _ in range(at_once)))


def stop_on_signal() -> asyncio.Event:
    """An event that SIGTERM or Ctrl-C sets, until the calling task ends."""
    stop, loop, task = asyncio.Event(), asyncio.get_running_loop(), asyncio.current_task()
    for number in _SIGNALS:
        loop.add_signal_handler(number, stop.set)
    if task:  # asyncio prints a traceback for a signal that it still handles while it closes the loop
        task.add_done_callback(lambda _: [*map(loop.remove_signal_handler, _SIGNALS)])
    return stop


async def unless_stopped(job: Coroutine[Any, Any, T], stop: asyncio.Event) -> T | None:
    """None if `stop` is set first, which cancels the job."""
    loop = asyncio.get_running_loop()
    working, stopping = loop.create_task(job), loop.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        stopping.cancel()
        await asyncio.wait([working, stopping])
    return None if working.cancelled() else working.result()
