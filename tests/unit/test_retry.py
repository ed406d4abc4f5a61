import asyncio

import pytest

from proxy.client.backend import BackendError
from proxy.client.retry import is_conflict, is_temporary, outlast_outage, poll, with_retries
from routing.apierrors import StatusError
from tests.support.clock import elapsed, on_virtual_time


class Server:
    """Fails with each of the codes in turn, and then answers how often it has been asked."""

    def __init__(self, *codes, **details):
        self.asked, self._codes, self._details = 0, codes, details

    async def __call__(self):
        self.asked += 1
        if self.asked <= len(self._codes):
            raise BackendError(self._codes[self.asked - 1], "refused", self._details)
        return self.asked


@pytest.mark.parametrize(
    ("codes", "retriable", "asked", "raised"),
    [
        pytest.param([500, 429, 503], is_temporary, 4, None, id="recovers"),
        pytest.param([500, 403], is_temporary, 2, 403, id="refused"),
        pytest.param([500] * 9, is_temporary, 5, 500, id="gives-up"),
        pytest.param([429] * 99, is_temporary, 20, 429, id="later-if-throttled"),
        pytest.param([409, 404], is_conflict, 3, None, id="conflicts"),
        pytest.param([429], is_conflict, 1, 429, id="no-conflict"),
    ],
)
@on_virtual_time
async def test_with_retries(codes, retriable, asked, raised):
    server, code = Server(*codes), None
    try:
        await with_retries(server, retriable)
    except StatusError as error:
        code = error.code
    assert (server.asked, code) == (asked, raised)


@on_virtual_time
async def test_a_retry_waits_as_long_as_the_server_asks():
    await with_retries(Server(429, retryAfterSeconds=30))
    assert elapsed() >= 30


@on_virtual_time
async def test_a_poll_outwaits_a_trailing_cache_and_gives_the_last_answer_when_time_is_up():
    assert await poll(Server(404, 403), lambda asked: asked == 5, 60) == 5
    assert await poll(server := Server(), lambda _: False, 60) == server.asked
    with pytest.raises(BackendError):
        await poll(Server(401), bool, 60)


@on_virtual_time
async def test_an_outage_is_outlasted_until_the_stop():
    stop, failures = asyncio.Event(), []
    assert await outlast_outage(Server(*[503] * 30), stop, failures.append) == len(failures) + 1 == 31
    assert await outlast_outage(Server(503), stop, lambda _: stop.set()) is None
