"""The supervisor of open requests."""

import asyncio
import math
import time
from dataclasses import dataclass, field

import pytest

from proxy.client.backend import BackendError
from proxy.http.supervisor import Supervisor
from routing.apierrors import StatusError
from tests.support.clock import elapsed, on_virtual_time


@dataclass(slots=True)
class FakeCall:
    """All that the supervisor may use of a Call."""

    started: float = field(default_factory=lambda: time.monotonic())
    timeout: float = 60
    deadline: float = math.inf
    is_watch: bool = False
    stream: object = None
    content_check: object = None


async def supervised(tasks):
    """A request that waits for ever, and the supervisor's handle on it."""
    entered = asyncio.get_running_loop().create_future()

    async def request():
        handle = Supervisor(None).supervise(FakeCall())
        try:
            with handle:
                entered.set_result(handle)
                await asyncio.Event().wait()
        except StatusError as reason:
            await asyncio.sleep(0)  # as sending the refusal does
            return reason.code, asyncio.current_task().cancelling()

    return tasks.create_task(request()), await entered


async def test_an_ended_request_gets_the_first_reason_and_is_not_cancelled():
    async with asyncio.TaskGroup() as tasks:
        task, handle = await supervised(tasks)
        handle.end(StatusError(403, "first"))
        handle.end(StatusError(504, "second"))
    assert task.result() == (403, 0)


@pytest.mark.parametrize("also_ended", [False, True])
async def test_a_request_whose_client_has_left_stays_cancelled(also_ended):
    async with asyncio.TaskGroup() as tasks:
        task, handle = await supervised(tasks)
        if also_ended:
            handle.end(StatusError(403, "refused"))
        task.cancel()
    assert task.cancelled()


async def test_a_check_that_fails_after_its_request_is_over_cancels_nothing():
    handle = Supervisor(None).supervise(FakeCall())
    with handle:
        pass
    handle.end(StatusError(403, "too late"))
    assert asyncio.current_task().cancelling() == 0


async def ending(call, recheck, shutdown_at=math.inf):
    """The code with which the supervisor ends a call, and when. None if it still runs after ten minutes."""
    supervisor = Supervisor(recheck)
    asyncio.get_running_loop().call_later(min(shutdown_at, 1000), setattr, supervisor, "ending_watches", True)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(supervisor.run())
        try:
            with supervisor.supervise(call):
                if call.is_watch:
                    call.deadline = math.inf  # as when its stream has started
                await asyncio.sleep(600)
        except StatusError as reason:
            return reason.code, elapsed()
        finally:
            running.cancel()
    return None


def check(trouble=None, during=(0, math.inf), takes=0):
    """A check that passes, except when it starts `during` this time. Then it is slow, or raises `trouble`."""

    async def run(*_call):
        if during[0] <= elapsed() < during[1]:
            await asyncio.sleep(takes)
            if trouble:
                raise trouble

    return run


def about(code, seconds):
    return code, pytest.approx(seconds + 0.25, abs=0.25)  # the supervisor looks four times a second


@pytest.mark.parametrize(
    ("recheck", "expected"),
    [
        pytest.param(check(), None, id="access-lasts"),
        pytest.param(check(StatusError(403, "no")), about(403, 5), id="access-is-revoked"),
        pytest.param(check(StatusError(401, "no")), about(401, 5), id="the-token-expires"),
        pytest.param(check(StatusError(503, "down")), about(503, 15), id="reviews-fail"),
        pytest.param(check(takes=1000), about(503, 15), id="reviews-hang"),
        pytest.param(check(RuntimeError()), about(503, 15), id="reviews-crash"),
        pytest.param(check(BackendError(403, "no")), about(503, 15), id="the-gateway-itself-is-refused"),
        pytest.param(check(StatusError(503, "down"), during=(0, 8)), None, id="one-review-fails"),
        pytest.param(check(takes=1000, during=(8, math.inf)), about(503, 20.25), id="counted-from-the-last-allow"),
    ],
)
@on_virtual_time
async def test_a_stream_ends_within_15_s_of_the_last_confirmation(recheck, expected):
    assert await ending(FakeCall(is_watch=True, stream=object()), recheck) == expected


@on_virtual_time
async def test_a_slow_allow_counts_from_when_it_was_asked_for():
    async def recheck(_call):
        await asyncio.sleep(9 if elapsed() < 6 else 1000)

    assert await ending(FakeCall(is_watch=True, stream=object()), recheck) == about(503, 20.25)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        pytest.param({"is_watch": True, "stream": object()}, about(503, 2), id="a-watch-ends-at-shutdown"),
        pytest.param({}, about(504, 60), id="a-request-has-its-deadline"),
        pytest.param({"content_check": check(StatusError(403, "no"), (1, 9))}, about(403, 1), id="content-is-closed"),
        pytest.param({"content_check": check(takes=5), "stream": object()}, about(503, 0.75), id="slow-for-a-stream"),
        pytest.param({"content_check": check(takes=5)}, about(504, 60), id="slow-for-a-request"),
    ],
)
@on_virtual_time
async def test_other_endings(fields, expected):
    assert await ending(FakeCall(**fields), check(), shutdown_at=2) == expected
