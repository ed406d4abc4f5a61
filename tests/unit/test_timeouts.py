"""The time that a person takes to sign in counts against no request. The clock is virtual."""

import asyncio
import json

import pytest

from proxy.client.backend import Backend
from proxy.client.timeouts import RequestTimeout, timeouts_paused
from routing.apierrors import StatusError
from tests.support.clock import elapsed, on_virtual_time
from tests.support.kubeconfig_cases import config
from tests.support.recorder import PROXY_VARIABLES, exec_user
from tests.support.wire import MemoryServer
from vwgate.kubeconfig import Connection, KubeconfigCredentialSource, source
from vwgate.kubeconfig.auth_info import Secrets


async def pause(seconds):
    with timeouts_paused():
        await asyncio.sleep(seconds)


@pytest.fixture
def slow_sign_in(tmp_path, monkeypatch):
    async def plugin(*_):
        await asyncio.sleep(12)
        return Secrets("Bearer late")

    monkeypatch.setattr(source, "plugin_secrets", plugin)
    for name in PROXY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "config").write_text(json.dumps(config(exec_user(), {"server": "https://kcp.invalid"})))
    return Backend("kcp", KubeconfigCredentialSource(Connection(kubeconfig=tmp_path / "config")))


@on_virtual_time
async def test_requests_wait_for_one_sign_in_that_outlasts_their_timeout(slow_sign_in):
    async def answer(exchange):
        await asyncio.sleep(9)
        exchange.reply(200, exchange.headers["Authorization"].encode())

    MemoryServer(answer)
    answers = await asyncio.gather(*(slow_sign_in.call("GET", "/") for _ in range(3)))
    assert (answers, elapsed()) == ([b"Bearer late"] * 3, pytest.approx(21))


@on_virtual_time
async def test_the_server_s_own_time_still_counts(slow_sign_in):
    MemoryServer(lambda _: asyncio.sleep(0))
    with pytest.raises(StatusError, match="did not answer in time"):
        await slow_sign_in.call("GET", "/")
    assert elapsed() == pytest.approx(22)


@on_virtual_time
async def test_pauses_that_overlap_in_child_tasks_stop_every_enclosing_timeout_once():
    async def work():
        async with RequestTimeout(10), RequestTimeout(15):
            await asyncio.sleep(4)
            await asyncio.gather(pause(20), pause(100))
            await asyncio.sleep(1000)

    with pytest.raises(TimeoutError):
        await work()
    assert elapsed() == pytest.approx(110)


@on_virtual_time
async def test_a_task_may_outlive_the_timeout_that_it_was_started_in():
    async def twice():
        await pause(20)
        await pause(20)

    async with asyncio.TaskGroup() as tasks, RequestTimeout(10):
        tasks.create_task(twice())
        await asyncio.sleep(1)
    assert elapsed() == pytest.approx(40)
