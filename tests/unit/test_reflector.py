"""The list-and-watch loop, against a server in memory and on virtual time."""

import asyncio
from contextlib import asynccontextmanager
from itertools import pairwise

import pytest
from structlog.testing import capture_logs

from proxy.api.decoding import decode
from proxy.client.reflector import Collection, Reflector
from proxy.client.store import KeyedStore
from tests.support.clock import elapsed, on_virtual_time, settle
from tests.support.wire import DEEP, CollectionServer


def parse(raw):
    document = decode(raw)
    return document["metadata"]["name"], int(document["value"])


@asynccontextmanager
async def reflecting(server):
    """The reflector, and its store's items as a function that returns {name: value}."""
    store = KeyedStore(lambda item: item[0], lambda old, new: None)
    reflector = Reflector(server.backend, Collection("/things"), parse, store)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(reflector.run())
        await settle()
        yield reflector, lambda: dict(store.items.values())
        running.cancel()


@on_virtual_time
async def test_it_lists_every_page_once_and_then_only_watches():
    server = CollectionServer()
    for number in range(600):
        server.put(f"n{number}", value=number)
    async with reflecting(server) as (reflector, stored):
        assert len(stored()) == 600
        server.put("n0", value=-1)
        server.delete("n1")
        await asyncio.sleep(601)
        assert (len(stored()), stored()["n0"], reflector.fresh) == (599, -1, True)
    assert (len(server.lists()), len(server.wires)) == (3, 1)


@on_virtual_time
async def test_changes_during_an_outage_arrive_after_it():
    server = CollectionServer()
    server.put("gone", value=1)
    async with reflecting(server) as (reflector, stored):
        server.crash()
        server.delete("gone")
        server.put("new", value=2)
        await asyncio.sleep(60)
        assert (reflector.fresh, stored()) == (False, {"gone": 1})
        server.down = False
        await asyncio.sleep(5)
        assert (reflector.fresh, stored()) == (True, {"new": 2})


@on_virtual_time
async def test_a_new_list_keeps_no_second_copy_of_what_has_not_changed():
    server = CollectionServer()
    server.put("same", value=1)
    async with reflecting(server) as (reflector, stored):
        before = reflector._store.items["same"]
        server.crash()
        server.put("new", value=2)
        server.compacted, server.down = server.revision, False
        await asyncio.sleep(5)
        assert (stored(), len(server.lists())) == ({"same": 1, "new": 2}, 2)
        assert reflector._store.items["same"] is before


@on_virtual_time
async def test_a_half_open_watch_is_replaced_without_a_list():
    server = CollectionServer()
    async with reflecting(server) as (reflector, stored):
        server.wires[0].deliver = lambda data: None
        server.put("a", value=1)
        await asyncio.sleep(6.9)
        assert stored() == {}
        await asyncio.sleep(0.3)
        assert (stored(), reflector.fresh, server.wires[0].closed) == ({"a": 1}, True, True)
    assert len(server.lists()) == 1


def fail_watch(server, code):
    next(iter(server.watches)).event("ERROR", {"code": code, "message": f"failed with {code}"})


async def crash(server):
    server.crash()
    server.down = False


async def stop_gracefully(server):
    for watch in server.watches:
        watch.end()
    server.crash()
    await asyncio.sleep(1)
    server.down = False


async def lose_etcd(server):
    fail_watch(server, 500)


async def hide_behind_a_load_balancer(server):
    server.fault = lambda exchange: exchange.refuse(502) or True
    await asyncio.sleep(10)
    server.fault = lambda exchange: False


async def suspend_the_client(server):
    asyncio.get_running_loop()._now += 60


@pytest.mark.parametrize(
    "writes", [pytest.param(0, id="behind"), pytest.param(1, id="level"), pytest.param(5, id="ahead")]
)
@pytest.mark.parametrize("outage", [crash, stop_gracefully, lose_etcd, hide_behind_a_load_balancer, suspend_the_client])
@on_virtual_time
async def test_a_server_that_was_restored_from_a_backup_is_listed_again(outage, writes):
    server = CollectionServer()
    server.put("old", value=0)
    backup = server.revision, dict(server.objects), list(server.history)
    async with reflecting(server) as (reflector, stored):
        server.put("lost", value=2)
        await asyncio.sleep(2)
        watches, server.watches = server.watches, set()
        server.revision, server.objects, server.history = backup
        for value in range(1, writes + 1):
            server.put("old", value=value)
        server.watches = watches
        await outage(server)
        await asyncio.sleep(6)
        assert (stored(), reflector.version) == ({"old": writes}, str(server.revision))


@pytest.mark.parametrize("code", [429, 401, 403])
@pytest.mark.parametrize(
    "spell", [pytest.param(str, id="a-shard"), pytest.param("beta~7_root~{}".format, id="a-gateway-for-several-shards")]
)
@on_virtual_time
async def test_a_watch_that_was_only_turned_away_is_resumed(spell, code):
    server = CollectionServer()
    server.spell = spell
    async with reflecting(server) as (_, stored):
        server.fault = lambda exchange: exchange.refuse(code) or True
        await asyncio.sleep(60)
        server.put("a", value=1)
        server.fault = lambda exchange: False
        await asyncio.sleep(6)
        assert (stored(), len(server.lists())) == ({"a": 1}, 1)


@pytest.mark.parametrize("watches_only", [pytest.param(False, id="list"), pytest.param(True, id="watch")])
@pytest.mark.parametrize(
    ("answer", "least", "most"),
    [
        pytest.param(lambda e: e.refuse(429, retry_after=10), 10, 12, id="retry-after"),
        pytest.param(lambda e: e.refuse(429, retry_after=86400), 300, 360, id="retry-after-of-a-day"),
        pytest.param(lambda e: e.refuse(500), 4, 5, id="500"),
        pytest.param(lambda e: e.refuse(403), 4, 5, id="403"),
        pytest.param(lambda e: e.refuse(410), 4, 5, id="410"),
        pytest.param(lambda e: e.refuse(404), 1.6, 2, id="not-served-yet"),
        pytest.param(lambda e: e.reply(200, b"<html>\n"), 1.6, 5, id="not-json"),
        pytest.param(lambda e: e.reply(200, b""), 1.6, 5, id="ends-at-once"),
        pytest.param(lambda e: e.reset(), 1.6, 2, id="reset"),
    ],
)
@on_virtual_time
async def test_seconds_between_tries_while_a_failure_lasts(answer, least, most, watches_only):
    server, tries = CollectionServer(), set()

    def fault(exchange):
        if watches_only and "watch" not in exchange.query:
            return False
        tries.add(exchange.time)
        answer(exchange)
        return True

    server.fault = fault
    async with reflecting(server) as (reflector, _):
        await asyncio.sleep(1200)
        assert (reflector.settled.is_set(), reflector.fresh) == (True, False)
    gaps = [later - earlier for earlier, later in pairwise(sorted(tries)) if earlier > 30]
    assert least <= min(gaps) <= max(gaps) <= most


@on_virtual_time
async def test_retry_after_in_an_error_event_is_honoured():
    server = CollectionServer()
    async with reflecting(server):
        (watch,) = server.watches
        watch.event("ERROR", {"code": 429, "message": "slow down", "details": {"retryAfterSeconds": 10}})
        await asyncio.sleep(13)
    assert 10 <= server.requests[2].time <= 12


@on_virtual_time
async def test_watches_that_work_before_they_break_build_up_no_backoff():
    server = CollectionServer()
    async with reflecting(server):
        for value in range(20):
            await asyncio.sleep(2)
            server.put("a", value=value)
            await settle()
            server.wires[-1].abort(ConnectionResetError())
        broke = elapsed()
        await asyncio.sleep(3)
    assert server.dials[-1] - broke < 0.1


@on_virtual_time
async def test_a_refusal_that_follows_a_410_is_logged():
    server = CollectionServer()
    with capture_logs() as logs:
        async with reflecting(server):
            server.fault = lambda exchange: exchange.refuse(403) or True
            fail_watch(server, 410)
            await asyncio.sleep(60)
    assert [entry["error"] for entry in logs] == ["refused with 403"]


@on_virtual_time
async def test_an_event_that_is_not_json_is_got_past_with_a_list():
    server = CollectionServer()
    async with reflecting(server) as (_, stored):
        server.history.append((99, '"', {}))
        server.wires[0].abort(ConnectionResetError())
        server.put("a", value=1)
        server.history.pop()
        await asyncio.sleep(1)
        assert stored() == {"a": 1}


@pytest.mark.parametrize("listed", [pytest.param(True, id="in-a-list"), pytest.param(False, id="in-an-event")])
@pytest.mark.parametrize(
    ("fields", "expected", "unreadable"),
    [
        pytest.param({"value": 1, "example": DEEP}, {"odd": 1, "plain": 2}, set(), id="10,000-deep"),
        pytest.param({"value": 1, "text": "x" * 2**21}, {"odd": 1, "plain": 2}, set(), id="2-MB"),
        pytest.param({"value": "one"}, {"plain": 2}, {"odd"}, id="unreadable"),
        pytest.param({"value": DEEP}, {"plain": 2}, {"odd"}, id="deep-and-unreadable"),
    ],
)
@on_virtual_time
async def test_an_odd_object_does_not_stop_the_rest(fields, expected, unreadable, listed):
    server = CollectionServer()

    def create():
        server.put("odd", **fields)
        server.put("plain", value=2)

    if listed:
        create()
    async with reflecting(server) as (reflector, stored):
        if not listed:
            create()
        await settle()
        assert (stored(), reflector.unreadable, reflector.fresh) == (expected, unreadable, True)


@on_virtual_time
async def test_an_object_that_turns_unreadable_keeps_its_last_state_until_it_is_deleted():
    server = CollectionServer()
    server.put("a", value=1)
    async with reflecting(server) as (reflector, stored):
        server.put("a", value="one")
        await settle()
        assert (stored(), reflector.unreadable) == ({"a": 1}, {"a"})

        server.fault = lambda exchange: exchange.refuse(500) or True
        fail_watch(server, 410)
        await asyncio.sleep(1)
        assert reflector.unreadable == {"a"}, "a list that fails changes nothing"
        server.fault = lambda exchange: False
        await asyncio.sleep(10)
        assert (stored(), reflector.unreadable) == ({"a": 1}, {"a"})

        server.delete("a")
        await settle()
        assert (stored(), reflector.unreadable) == ({}, set())


@pytest.mark.parametrize(("seconds", "lists"), [(6, 1), (18, 2)])
@on_virtual_time
async def test_a_watch_whose_end_is_heard_late_is_not_resumed(seconds, lists):
    """A process that wakes from a suspension may read that end before its timer fires, with a whole restore between."""
    server = CollectionServer()

    def end_late(exchange):
        if "watch" in exchange.query:
            server.fault = lambda _: False
            exchange.start()
            for second in range(1, seconds):
                asyncio.get_running_loop().call_later(second, exchange.chunk, b"\n")
            asyncio.get_running_loop().call_later(seconds, exchange.end)
            return True
        return False

    server.fault = end_late
    async with reflecting(server):
        await asyncio.sleep(30)
    assert len(server.lists()) == lists
