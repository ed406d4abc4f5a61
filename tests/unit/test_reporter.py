"""Events reach a kcp that is slow or failing, once each. On virtual time."""

import asyncio
import itertools
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from proxy.api.tenancy import WorkspaceInfo
from proxy.deletion.evidence import LocatedPair
from proxy.deletion.policy.notices import LOST, Notice
from proxy.deletion.reporter import Reporter
from tests.support.clock import elapsed, on_virtual_time
from tests.support.objects import record
from tests.support.wire import MemoryServer


@asynccontextmanager
async def reporting(trouble):
    """`trouble` gets each request, and a function that stores its Event. Unless it returns True, all goes well."""
    stored = []

    async def answer(exchange):
        event = json.loads(exchange.body)

        def store():
            taken = [other["metadata"].get("name") for other in stored]
            if event["metadata"].get("name", "generated") in taken:
                return 409
            stored.append(event)
            return 201

        if not await trouble(exchange, store):
            exchange.reply(store(), event)

    server = MemoryServer(answer)
    index = SimpleNamespace(clusters={name: record(name) for name in ("org", "other")})
    shard = SimpleNamespace(name="root", backend=server.backend, index=index, cluster_reflector=Mock(fresh=True))
    reporter = Reporter(SimpleNamespace(shards={"root": shard}), Mock(), Mock())

    numbers = itertools.count()  # the loss of one cluster is reported once

    def report(parent="org"):
        workspace = WorkspaceInfo(parent, "shop", 1, f"c{next(numbers)}", (), "")
        reporter.report(LocatedPair(workspace), Notice(LOST, parent, (), "ContentLost", warning=True))

    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(reporter.run())
        yield SimpleNamespace(report=report, stored=stored, server=server, shard=shard)
        running.cancel()


async def is_slow(exchange, store):
    await asyncio.sleep(5)


async def hangs_for_a_while(exchange, store):
    return elapsed() < 60


async def fails_for_a_while(exchange, store):
    return elapsed() < 60 and not exchange.refuse(500)


async def throttles_for_a_while(exchange, store):
    return elapsed() < 60 and not exchange.refuse(429, retry_after=10)


async def loses_its_answer(exchange, store):
    return elapsed() < 1 and store()


@pytest.mark.parametrize(
    "trouble", [is_slow, hangs_for_a_while, fails_for_a_while, throttles_for_a_while, loses_its_answer]
)
@on_virtual_time
async def test_an_event_is_written_once_when_kcp(trouble):
    async with reporting(trouble) as world:
        world.report()
        await asyncio.sleep(180)
        assert [event["reason"] for event in world.stored] == ["ContentLost"]


@on_virtual_time
async def test_an_event_waits_for_a_shard_whose_watch_is_late():
    async with reporting(is_slow) as world:
        world.shard.cluster_reflector.fresh = False
        world.report()
        await asyncio.sleep(20)
        world.shard.cluster_reflector.fresh = True
        await asyncio.sleep(60)
        assert len(world.stored) == 1


@pytest.mark.parametrize(("code", "requests"), [(403, 1), (404, 1), (500, 17)])
@on_virtual_time
async def test_an_event_that_cannot_be_written_is_given_up(code, requests):
    async def refuses(exchange, store):
        return not exchange.refuse(code)

    async with reporting(refuses) as world:
        world.report()
        await asyncio.sleep(3600)
        assert len(world.server.requests) == requests


@on_virtual_time
async def test_a_webhook_that_hangs_delays_only_its_own_clusters_events():
    async def hangs_in_org(exchange, store):
        return "/org/" in exchange.path

    async with reporting(hangs_in_org) as world:
        for _ in range(100):
            world.report("org")
        world.report("other")
        await asyncio.sleep(1)
        assert [event["message"] for event in world.stored] == ["other"]
