import asyncio

import pytest

from proxy.http.call import Call
from proxy.http.supervisor import Supervisor
from routing.apierrors import StatusError


async def supervised(tasks):
    """A request that waits for ever, and its lease."""
    entered = asyncio.get_running_loop().create_future()

    async def request():
        lease = Supervisor(None).supervise(Call(None, 60))
        try:
            with lease:
                entered.set_result(lease)
                await asyncio.Event().wait()
        except StatusError as reason:
            await asyncio.sleep(0)  # as sending the refusal does
            return reason.code, asyncio.current_task().cancelling()

    return tasks.create_task(request()), await entered


async def test_an_ended_request_gets_the_first_reason_and_is_not_cancelled():
    async with asyncio.TaskGroup() as tasks:
        task, lease = await supervised(tasks)
        lease.end(StatusError(403, "first"))
        lease.end(StatusError(504, "second"))
    assert task.result() == (403, 0)


@pytest.mark.parametrize("also_ended", [False, True])
async def test_a_request_whose_client_has_left_stays_cancelled(also_ended):
    async with asyncio.TaskGroup() as tasks:
        task, lease = await supervised(tasks)
        if also_ended:
            lease.end(StatusError(403, "refused"))
        task.cancel()
    assert task.cancelled()


async def test_a_check_that_fails_after_its_request_is_over_cancels_nothing():
    lease = Supervisor(None).supervise(Call(None, 60))
    with lease:
        pass
    lease.end(StatusError(403, "too late"))
    assert asyncio.current_task().cancelling() == 0
