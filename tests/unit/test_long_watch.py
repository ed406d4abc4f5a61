"""The watches of the guards' label, against a server in memory that sends no bookmarks, and on virtual time."""

import asyncio
import socket
from contextlib import asynccontextmanager

from proxy.api.decoding import decode
from proxy.client.connection import HTTPConnection
from proxy.client.credentials import Credential
from proxy.client.dialer import dial
from proxy.client.store import KeyedStore
from proxy.guards.long_watch import LongWatch
from tests.support.clock import on_virtual_time, settle
from tests.support.wire import CollectionServer


@asynccontextmanager
async def watching(server):
    store = KeyedStore(str, lambda old, new: None)
    watch = LongWatch(server.backend, "/things", lambda raw: decode(raw)["metadata"]["name"], store, "label")
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(watch.run())
        await settle()
        yield watch, store.items
        running.cancel()


@on_virtual_time
async def test_a_silent_watch_stays_fresh_and_asks_nothing():
    server = CollectionServer()
    async with watching(server) as (watch, _):
        await asyncio.sleep(1790)
        assert (watch.fresh, len(server.requests)) == (True, 2)


@on_virtual_time
async def test_after_an_outage_it_is_fresh_again_although_nothing_has_changed():
    server = CollectionServer()
    server.put("guarded")
    async with watching(server) as (watch, stored):
        server.crash()
        await asyncio.sleep(60)
        assert (watch.fresh, watch.has_listed, [*stored]) == (False, True, ["guarded"])
        server.down = False
        await asyncio.sleep(5)
        assert watch.fresh


@on_virtual_time
async def test_a_kind_that_is_not_served_is_asked_for_ever_less_often():
    server = CollectionServer()
    server.fault = lambda exchange: exchange.refuse(404) or True
    async with watching(server) as (watch, _):
        await asyncio.sleep(3600)
        assert (watch.served, len(server.requests) < 20) == (False, True)
        server.fault = lambda exchange: False
        await asyncio.sleep(1800)
        assert (watch.served, watch.fresh) == (True, True)


async def test_a_connection_to_a_backend_probes_a_silent_peer():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = await dial(Credential(f"http://127.0.0.1:{listener.getsockname()[1]}", None), HTTPConnection, 30)
        probes = connection.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        connection.abort()
    assert probes
