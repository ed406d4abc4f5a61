"""What one stream does must never cost the others of its connection anything."""

import asyncio
import hashlib
import ssl
from contextlib import AsyncExitStack, asynccontextmanager
from types import SimpleNamespace

import pytest
import trustme
from aiohttp import web

from proxy.http import http2
from proxy.http.acceptor import Acceptor
from proxy.http.http2_stream import WINDOW
from proxy.http.listener import Listener, WholeResponse, mark_authenticated
from tests.support.http2 import connected

USER = [("authorization", "somebody")]
CHUNK = b"x" * 16384


@asynccontextmanager
async def serving():
    state = SimpleNamespace(written=0, running=0, go=asyncio.Event(), paths=[])

    async def handle(request):
        state.paths.append(request.raw_path)
        if "Authorization" in request.headers:
            mark_authenticated(request)
        state.running += 1
        try:
            return await respond(request)
        finally:
            state.running -= 1

    async def respond(request):
        match request.raw_path:
            case "/wait":
                await state.go.wait()
            case "/digest":
                return web.Response(text=hashlib.sha256(await request.content.read()).hexdigest())
            case "/large":
                return web.Response(body=CHUNK * 256)
            case "/crash":
                raise RuntimeError
            case "/endless" | "/cut":
                await (response := web.StreamResponse()).prepare(request)
                while request.raw_path == "/endless":
                    await response.write(CHUNK)
                    state.written += len(CHUNK)
                request.transport.abort()
                return response
        return WholeResponse(200, [(b"Content-Length", b"2")], b"ok")

    authority = trustme.CA()
    server_tls, client_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server_tls)
    authority.configure_trust(client_tls)
    server_tls.set_alpn_protocols(["h2"])
    state.listener = Listener(handle, handler_cancellation=True)
    state.acceptor = Acceptor(state.listener, server_tls, "127.0.0.1", 0)
    async with asyncio.timeout(90), asyncio.TaskGroup() as tasks, AsyncExitStack() as stack:
        running = tasks.create_task(state.acceptor.run())
        yield state, await stack.enter_async_context(connected(state.acceptor.port, client_tls))
        running.cancel()
    await eventually(lambda: not (state.listener.connections or state.listener.authenticated or state.running))


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_stream_that_is_not_read_stalls_no_other_and_takes_bounded_memory():
    async with serving() as (state, client):
        unread = client.start("/endless", USER, reads=False)
        await client.until(lambda: len(unread.body) == 65535)
        assert len((await client.ask("/large", USER)).body) == len(CHUNK) * 256
        assert state.written <= 65535 + 65536
        client.cancel(unread)
        await eventually(lambda: not state.running)


async def test_a_body_that_is_not_read_holds_up_no_other_body():
    body = bytes(range(256)) * 4096 * 3
    async with serving() as (_, client):
        stuck = [client.start("/wait", USER, method="PUT", ends=False) for _ in range(8)]
        for answer in stuck:
            await client.upload(answer, body[:WINDOW], ends=False)
        other = client.start("/digest", USER, method="PUT", ends=False)
        await client.upload(other, body)
        assert (await client.finish(other)).body.decode() == hashlib.sha256(body).hexdigest()
        assert [client.h2.local_flow_control_window(answer.id) for answer in stuck] == [0] * 8


async def test_a_client_may_send_its_whole_body_before_it_reads_an_early_answer():
    async with serving() as (_, client):
        early = client.start("/", USER, method="PUT", ends=False)
        await client.upload(early, CHUNK * 64)
        assert (await client.finish(early)).body == b"ok"


async def test_expect_continue_and_trailers():
    async with serving() as (_, client):
        answer = client.start("/digest", [("expect", "100-continue")], method="PUT", ends=False)
        await client.until(lambda: answer.interim == [b"100"])
        await client.upload(answer, b"body", ends=False)
        client.h2.send_headers(answer.id, [("authorization", "too late")], end_stream=True)
        client.flush()
        assert (await client.finish(answer)).body.decode() == hashlib.sha256(b"body").hexdigest()


@pytest.mark.parametrize(
    ("path", "headers", "method", "outcome"),
    [
        pytest.param("/", [("a", "x" * 16384), *[("g", "x" * 60)] * 200], "GET", 200, id="a-token-and-200-groups"),
        pytest.param("/", [("a", "x" * 40000)] * 2, "GET", 431, id="too-many-bytes"),
        pytest.param("/", [("a", "")] * 3000, "GET", 431, id="too-many-headers"),
        pytest.param("/", [("content-type", "a"), ("content-type", "b")], "PATCH", 400, id="two-content-types"),
        pytest.param("/", [], "delete", 400, id="an-unknown-method"),
        pytest.param("/", [("a", "b\r\nimpersonate-user: admin")], "GET", "reset", id="a-line-break-in-a-value"),
        pytest.param("/", [("a: b\r\nc", "d")], "GET", "reset", id="a-line-break-in-a-name"),
        pytest.param("/ HTTP/1.1", [], "GET", "reset", id="a-space-in-the-path"),
        pytest.param("/", [("transfer-encoding", "chunked")], "PUT", "reset", id="chunks"),
        pytest.param("/", [("upgrade", "websocket")], "GET", "reset", id="an-upgrade"),
        pytest.param("/", [("content-length", "5")], "PUT", "reset", id="a-missing-body"),
    ],
)
async def test_a_bad_head_costs_only_its_own_stream(path, headers, method, outcome):
    async with serving() as (state, client):
        other = client.start("/wait", USER)
        answer = await client.ask(path, headers, method=method)
        state.go.set()
        assert (answer.status or "reset", (await client.finish(other)).body) == (outcome, b"ok")
        assert len(state.paths) == 1 + (outcome == 200)


@pytest.mark.parametrize("path", ["/cut", "/crash"])
async def test_a_broken_answer_never_looks_whole_and_ends_no_other(path):
    async with serving() as (state, client):
        other = client.start("/wait", USER)
        broken = await client.ask(path, USER)
        state.go.set()
        assert (broken.ended, broken.reset, (await client.finish(other)).body) == (False, 2, b"ok")


async def test_a_request_that_is_cancelled_at_once_ends_no_other():
    async with serving() as (state, client):
        head = [(":method", "PUT"), (":scheme", "https"), (":authority", "x"), (":path", "/wait")]
        client.h2.send_headers(1, [*head, ("expect", "100-continue")])
        client.h2.send_data(1, b"part")
        client.h2.reset_stream(1)
        assert (await client.ask("/", USER)).body == b"ok"
        assert state.paths == ["/"]


async def test_streams_are_bounded():
    async with serving() as (state, client):
        for _ in range(http2.MAX_STREAMS):
            client.start("/wait", USER)
        await eventually(lambda: state.running == http2.MAX_STREAMS)
        client.h2.remote_settings.max_concurrent_streams = 1000
        client.h2.remote_settings.acknowledge()
        client.start("/one-more", USER)
        await client.until(lambda: client.goaways)
        assert "/one-more" not in state.paths


async def test_resets_are_bounded_and_lose_no_open_request():
    async with serving() as (state, client):
        other = client.start("/wait", USER)
        for _ in range(2000):
            client.cancel(client.start("/wait", USER))
        await client.until(lambda: client.goaways)
        state.go.set()
        assert (await client.finish(other)).body == b"ok"
        assert len(state.paths) < 1500


async def test_a_header_list_far_past_the_limit_ends_its_connection():
    async with serving() as (state, client):
        client.start("/", [("a", "x" * 4000)] * 300)
        await client.until(lambda: client.closed)
        assert not state.paths


@pytest.mark.parametrize("headers", [[], USER], ids=["anonymous", "authenticated"])
async def test_only_an_authenticated_connection_may_go_on_sending_compressed_heads(headers):
    async with serving() as (state, client):
        assert len(state.acceptor.anonymous) == 1
        for _ in range(300):
            answer = client.start("/", [*headers, *[("a", "x" * 4000)] * 15])
            await client.until(lambda answer=answer: answer.ended or client.closed)
        assert client.closed == (not headers)
        assert state.listener.authenticated == len(headers)


async def test_shutdown_sends_goaway_and_answers_what_was_on_its_way():
    async with serving() as (state, client), asyncio.TaskGroup() as tasks:
        open_already = client.start("/wait", USER)
        await eventually(lambda: state.running)
        state.listener.pre_shutdown()
        on_its_way = client.start("/wait", USER)
        stopped = tasks.create_task(state.listener.shutdown(60))
        await client.until(lambda: len(client.goaways) > 1)
        assert [(one.error_code, one.last_stream_id) for one in client.goaways[:2]] == [(0, 2**31 - 1), (0, 3)]
        client.start("/too-late", USER)
        assert not stopped.done()
        state.go.set()
        await client.until(lambda: client.closed)
        assert (open_already.body, on_its_way.body, "/too-late" in state.paths) == (b"ok", b"ok", False)


async def test_what_has_no_handler_is_ended_in_time(monkeypatch):
    monkeypatch.setattr(http2, "HEAD_SECONDS", 0.4)
    async with serving() as (state, client):
        watching, unread = client.start("/wait", USER), client.start("/large", USER, reads=False)
        assert (await client.finish(unread)).reset is not None
        assert not client.goaways
        state.go.set()
        await client.until(lambda: client.closed)
        assert (watching.body, client.goaways[0].error_code) == (b"ok", 0)


async def test_a_client_that_reads_nothing_at_all_is_cut_off(monkeypatch):
    monkeypatch.setattr(http2, "HEAD_SECONDS", 0.4)
    async with serving() as (state, client):
        endless = client.start("/endless", USER)
        client.h2.increment_flow_control_window(2**30, endless.id)
        client.flush()
        client.transport.pause_reading()
        await eventually(lambda: state.paths and not state.listener.connections)
        assert state.written < 2**25
