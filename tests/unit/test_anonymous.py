"""Connections that have not authenticated: the accounting on virtual time, then real sockets on the gateway's loop."""

import asyncio
import socket
import ssl
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trustme
import uvloop
from aiohttp import web

from proxy.http import acceptor
from proxy.http.anonymous import PATIENT_UP_TO, AnonymousConnections, Arrival
from proxy.http.listener import Listener, mark_authenticated
from tests.support.clock import on_virtual_time

LIMIT = 8


def arrive(connections, closed, address, name):
    connections.add(arrival := Arrival(address, partial(closed.append, name)))
    return arrival


def test_a_flood_closes_only_its_own_address_s_connections_oldest_first():
    connections, closed = AnonymousConnections(4), []
    arrive(connections, closed, "kubelet", "probe")
    for number in range(10):
        arrive(connections, closed, "flood", number)
    assert (closed, len(connections)) == ([*range(7)], 4)


def test_a_large_head_counts_as_several_connections():
    connections, closed = AnonymousConnections(40), []
    first, second = (arrive(connections, closed, "a", name) for name in ("first", "second"))
    connections.weigh(first, 2**20)
    assert closed == []
    connections.weigh(second, 2**20)
    assert closed == ["first"]


@on_virtual_time
async def test_in_a_crowd_a_connection_has_five_seconds():
    connections, closed = AnonymousConnections(), []
    for number in range(PATIENT_UP_TO + 3):
        arrive(connections, closed, "a", number)
    await asyncio.sleep(4.9)
    assert not connections.close_overdue()
    await asyncio.sleep(0.2)
    assert [connections.close_overdue() for _ in range(4)] == [True, True, True, False]
    assert closed == [0, 1, 2]


async def answer(request):
    if "Authorization" in request.headers:
        mark_authenticated(request)
    return web.Response(text="ok")


@asynccontextmanager
async def serving():
    """Gives the acceptor, and a function that opens a connection to it."""
    authority, opened = trustme.CA(), []
    server_tls, client_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server_tls)
    authority.configure_trust(client_tls)
    server = acceptor.Acceptor(Listener(answer, handler_cancellation=True), server_tls, "127.0.0.1", 0)
    server.anonymous = AnonymousConnections(LIMIT)

    async def connect(tls=True):
        opened.append(await asyncio.open_connection("127.0.0.1", server.port, ssl=client_tls if tls else None))
        return opened[-1]

    async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
        running = tasks.create_task(server.run())
        yield server, connect
        for _, writer in opened:
            writer.transport.abort()
        await until(lambda: not server._open())
        running.cancel()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


async def ask(connection, headers=b""):
    reader, writer = connection
    writer.write(b"GET / HTTP/1.1\r\nHost: x\r\n%b\r\n" % headers)
    return (await reader.readuntil(b"\r\n\r\nok"))[:12]


async def await_end(connection):
    with suppress(ConnectionError):
        await connection[0].read()


@pytest.mark.parametrize(
    ("tls", "sent"),
    [
        pytest.param(False, b"", id="no-byte"),
        pytest.param(False, b"\x16", id="half-a-handshake"),
        pytest.param(True, b"", id="no-request"),
        pytest.param(True, b"GET / HTTP/1.1\r\nHost", id="half-a-head"),
        pytest.param(True, b"GET / HTTP/1.1\r\nHost: x\r\n\r\n", id="no-credential"),
    ],
)
def test_a_flood_is_bounded_and_locks_nobody_out(tls, sent):
    async def flood():
        async with serving() as (server, connect):
            assert await ask(known := await connect(), b"Authorization: yes\r\n") == b"HTTP/1.1 200"
            silent = []
            for _ in range(3 * LIMIT):
                silent.append(await connect(tls))
                silent[-1][1].write(sent)
            for connection in silent[:-LIMIT]:
                await await_end(connection)
            assert (len(server.anonymous), server.anonymous.closed) == (LIMIT, 2 * LIMIT)
            assert await ask(await connect()) == await ask(known) == b"HTTP/1.1 200"

    uvloop.run(flood())


def test_a_head_counts_by_its_size_until_it_is_answered():
    async def send():
        async with serving() as (server, connect):
            connection, large = await connect(), b"X: " + b"x" * 100_000 + b"\r\n"
            assert [await ask(connection, large) for _ in range(5)] == [b"HTTP/1.1 200"] * 5
            connection[1].write(b"GET / HTTP/1.1\r\n" + large * 3)
            await await_end(connection)
            assert server.anonymous.closed == 1

    uvloop.run(send())


def test_a_failed_handshake_frees_its_place():
    async def fail():
        async with serving() as (server, connect):
            connection = await connect(tls=False)
            connection[1].write(b"GET / HTTP/1.1\r\n\r\n")
            await await_end(connection)
            await until(lambda: not len(server.anonymous))
            assert await ask(await connect()) == b"HTTP/1.1 200"

    uvloop.run(fail())


def test_closing_refuses_new_connections_and_keeps_the_open_ones():
    async def close():
        async with serving() as (server, connect):
            connection = await connect()
            server.close()
            await until(lambda: server._sockets[0].fileno() < 0)
            with socket.socket() as late:
                assert late.connect_ex(("127.0.0.1", server.port))
            assert await ask(connection) == b"HTTP/1.1 200"

    uvloop.run(close())


def test_the_heap_is_trimmed_once_a_crowd_has_left(monkeypatch):
    trims = []
    monkeypatch.setattr(acceptor, "_trim_heap", lambda: trims.append(True))
    monkeypatch.setattr(acceptor, "_TRIM_AFTER", LIMIT)
    monkeypatch.setattr(acceptor, "_SWEEP_SECONDS", 0.005)

    async def come_and_go():
        async with serving() as (_, connect):
            crowd = [await connect() for _ in range(LIMIT)]
            assert trims == []
            for _, writer in crowd:
                writer.close()
            await until(lambda: trims)

    uvloop.run(come_and_go())
