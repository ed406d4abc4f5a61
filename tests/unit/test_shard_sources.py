"""Which list of Shards is believed, on each version of kcp."""

import asyncio

import pytest

from proxy.api import kcp
from proxy.api.tenancy import TenancyIdentity
from proxy.cache.fleet import Fleet
from proxy.client.shard_source import list_shards
from routing.apierrors import StatusError
from tests.support.clock import on_virtual_time
from tests.support.wire import MemoryServer

BOTH, LAGGING = ["beta", "root"], ["root"]


def serving(answers):
    """Each of root's Shards, the root shard's own and those of /services/admin is a list of names, or a refusal."""

    async def answer(exchange):
        found = dict(zip((kcp.SHARDS, kcp.OWN_SHARD, kcp.ADMIN_SHARDS), answers, strict=True)).get(exchange.path, [])
        if isinstance(found, int):
            exchange.refuse(found)
        elif "watch" in exchange.query:
            exchange.start()
            await asyncio.sleep(5)
            exchange.end()
        else:
            exchange.reply(200, {"metadata": {}, "items": [{"metadata": {"name": name}} for name in found]})

    return MemoryServer(answer)


def fleet_of(server):
    return Fleet(server, "root", TenancyIdentity("", b"key"), {"beta": server})


@pytest.mark.parametrize(
    ("answers", "evidence", "cached"),
    [
        pytest.param((BOTH, [], 404), BOTH, BOTH, id="in-root"),
        pytest.param((BOTH, 404, 502), BOTH, BOTH, id="in-root-and-services-lead-elsewhere"),
        pytest.param((LAGGING, ["root"], BOTH), BOTH, BOTH, id="mirrors-lag"),
        pytest.param((404, ["root"], BOTH), BOTH, BOTH, id="mirrors-are-gone"),
        pytest.param((BOTH, ["root"], 503), None, BOTH, id="only-mirrors-answer"),
        pytest.param(([], ["root"], 503), None, None, id="nothing-answers"),
        pytest.param((LAGGING, 500, BOTH), None, None, id="the-version-is-not-known"),
    ],
)
@on_virtual_time
async def test_the_shards_that_are_found(answers, evidence, cached):
    server = serving(answers)
    if evidence:
        assert [found.metadata.name for found in await list_shards(server.backend, kcp.Object)] == evidence
    else:
        with pytest.raises(StatusError):
            await list_shards(server.backend, kcp.Object)
    fleet = fleet_of(server)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(fleet.run())
        await asyncio.sleep(30)
        assert ([*fleet.lookup.shards] if fleet.ready.is_set() else None) == cached
        running.cancel()


@on_virtual_time
async def test_a_running_gateway_follows_an_upgrade_of_kcp():
    answers = [["root"], [], 404]
    server = serving(answers)
    fleet = fleet_of(server)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(fleet.run())
        await fleet.ready.wait()
        server.crash()
        answers[:], server.down = ([], ["root"], BOTH), False
        await asyncio.sleep(5)
        assert [*fleet.lookup.shards] == BOTH
        running.cancel()
