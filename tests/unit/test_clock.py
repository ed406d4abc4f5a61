"""The virtual clock that other tests rely on."""

import asyncio
import time

import pytest

from tests.support import clock


def test_sleeping_moves_both_clocks_and_only_inside_the_run():
    async def sleep_for_a_year():
        before = time.monotonic(), time.time()
        await asyncio.sleep(365 * 86400)
        return time.monotonic() - before[0], time.time() - before[1]

    started = time.monotonic()
    assert clock.run(sleep_for_a_year()) == (365 * 86400, 365 * 86400)
    assert 0 <= time.monotonic() - started < 60


@clock.on_virtual_time
async def test_the_clock_stands_still_while_a_task_can_run():
    async def work():
        for _ in range(100):
            await asyncio.sleep(0)
        return await asyncio.to_thread(clock.elapsed)

    async with asyncio.timeout(1), asyncio.TaskGroup() as tasks:
        working = tasks.create_task(work())
        await clock.settle()
        assert working.result() == 0


def test_waiting_for_ever_fails():
    with pytest.raises(clock.DeadlockError):
        clock.run(asyncio.Event().wait())


def test_an_error_in_a_callback_fails():
    async def main():
        asyncio.get_running_loop().call_later(1, int, "x")
        await asyncio.sleep(2)

    with pytest.raises(AssertionError, match="Exception in callback"):
        clock.run(main())
