"""The client for one API server, against a server in memory and on virtual time."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from authz.users import User
from proxy.api.objects import Item
from proxy.client.backend import BackendError
from routing.apierrors import StatusError
from tests.support.clock import elapsed, on_virtual_time, settle
from tests.support.guarded_kcp import CONFIGMAP
from tests.support.wire import DEEP, Exchange, MemoryServer
from vwgate.ops.guards import GuardClient
from vwgate.ops.session import Session


def scripted(*answers):
    """A server that gives these answers in turn, and 200 after them."""
    left = list(answers)

    async def answer(exchange):
        (left.pop(0) if left else ok)(exchange)

    return MemoryServer(answer)


def ok(exchange):
    exchange.reply(200, b"ok")


def raw(data, then=lambda exchange: None):
    def answer(exchange):
        exchange.wire.deliver(data)
        then(exchange)

    return answer


def close(exchange):
    exchange.wire.abort()


def rotate(server):
    server.credential = replace(server.credential, authorization="Bearer new")


@pytest.mark.parametrize(
    ("first", "between", "seconds", "connections"),
    [
        pytest.param(ok, None, 24, 1, id="reused"),
        pytest.param(ok, None, 26, 2, id="idle-for-too-long"),
        pytest.param(ok, lambda server: server.wires[0].abort(), 1, 2, id="closed-by-the-server"),
        pytest.param(ok, lambda server: ok(server.requests[0]), 1, 2, id="an-answer-nobody-asked-for"),
        pytest.param(ok, rotate, 1, 2, id="a-new-credential"),
        pytest.param(
            raw(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"), None, 1, 2, id="told-to-close"
        ),
    ],
)
@on_virtual_time
async def test_reuse(first, between, seconds, connections):
    server = scripted(first)
    await server.backend.call("GET", "/a")
    if between:
        between(server)
    await asyncio.sleep(seconds)
    assert (await server.backend.call("POST", "/b", {}), len(server.wires)) == (b"ok", connections)


@pytest.mark.parametrize(
    ("reused", "method", "repeatable", "retried"),
    [
        pytest.param(True, "GET", False, True, id="get"),
        pytest.param(True, "POST", True, True, id="a-review"),
        pytest.param(True, "POST", False, False, id="post"),
        pytest.param(True, "PATCH", False, False, id="patch"),
        pytest.param(True, "DELETE", False, False, id="delete"),
        pytest.param(False, "GET", False, False, id="get-on-a-new-connection"),
    ],
)
@on_virtual_time
async def test_a_request_whose_connection_breaks_is_sent_again_only_if_that_is_safe(
    reused, method, repeatable, retried
):
    server = scripted(ok, Exchange.reset) if reused else scripted(Exchange.reset)
    if reused:
        await server.backend.call("GET", "/first")
    (outcome,) = await asyncio.gather(server.backend.call(method, "/x", repeatable=repeatable), return_exceptions=True)
    sent = [request.path for request in server.requests].count("/x")
    assert (sent, getattr(outcome, "code", outcome)) == ((2, b"ok") if retried else (1, 503))


@on_virtual_time
async def test_a_command_sends_a_review_and_a_dry_run_again_if_the_connection_has_just_closed():
    server = scripted(ok, Exchange.reset, lambda exchange: exchange.reply(201, {"status": {"allowed": True}}))
    session = Session(None, server.backend, "", "root", None, None)
    await server.backend.call("GET", "/first")
    assert await session.review("root", "authorization.k8s.io", "SelfSubjectAccessReview", {}) == {"allowed": True}

    server = scripted(ok, Exchange.reset)
    await server.backend.call("GET", "/first")
    client = GuardClient(replace(session, backend=server.backend), "root")
    assert await client._dry_run(Item(CONFIGMAP, SimpleNamespace(namespace="a", name="b")), "Background") == ""


@on_virtual_time
async def test_a_relayed_body_that_fails_at_its_end_never_completes_a_request():
    async def body():
        yield b"{}"
        raise StatusError(403, "refused")

    server = scripted()
    with pytest.raises(StatusError, match="refused"):
        await server.backend.relay(User("pat"), "POST", "/x", [], body())
    assert (server.requests, server.wires[0].closed) == ([], True)


@pytest.mark.parametrize(
    "answer", [pytest.param(lambda exchange: None, id="no-headers"), pytest.param(Exchange.start, id="no-body")]
)
@on_virtual_time
async def test_a_call_times_out_and_its_connection_is_not_used_again(answer):
    server = scripted(answer)
    with pytest.raises(StatusError, match="did not answer in time"):
        await server.backend.call("GET", "/x", timeout=7)
    assert (elapsed(), server.wires[0].closed) == (7, True)


@on_virtual_time
async def test_connecting_has_a_shorter_timeout():
    server = scripted()
    asyncio.get_running_loop().create_connection = lambda *_, **__: asyncio.sleep(60)
    with pytest.raises(StatusError, match="cannot reach kcp"):
        await server.backend.call("GET", "/x")
    assert elapsed() == 5


@pytest.mark.parametrize(
    ("header", "details", "seconds"),
    [
        pytest.param("10", {}, 10, id="header"),
        pytest.param("10 ", {}, 10, id="header-with-a-space"),
        pytest.param(None, {"retryAfterSeconds": 7}, 7, id="status"),
        pytest.param("86400", {}, 300, id="at-most-five-minutes"),
        pytest.param("-1", {}, 0, id="negative"),
        pytest.param("²", {}, 0, id="not-a-number"),
        pytest.param(None, {"retryAfterSeconds": "soon"}, 0, id="not-a-number-in-the-status"),
        pytest.param("10", {"causes": DEEP}, 10, id="a-status-that-nests-deep"),
    ],
)
@on_virtual_time
async def test_retry_after_is_passed_to_the_caller(header, details, seconds):
    server = scripted(lambda exchange: exchange.reply(429, {"message": "slow down", "details": details}, header))
    with pytest.raises(BackendError, match="slow down") as raised:
        await server.backend.call("GET", "/x")
    assert (raised.value.retry_after, len(server.requests)) == (seconds, 1)


@pytest.mark.parametrize("body", [b"404 page not found", b'{"message":"\xff"}', b"[]"])
@on_virtual_time
async def test_a_404_that_is_no_status_names_no_object(body):
    server = scripted(lambda exchange: exchange.reply(404, body))
    with pytest.raises(BackendError, match="HTTP 404") as raised:
        await server.backend.call("GET", "/x")
    assert not raised.value.names("x")


@on_virtual_time
async def test_a_401_has_the_credential_read_again():
    server = scripted(lambda exchange: exchange.refuse(401))
    with pytest.raises(BackendError):
        await server.backend.call("GET", "/x")
    assert server.refusals == 1


@pytest.mark.parametrize(
    ("data", "ending", "whole"),
    [
        pytest.param(b"Content-Length: 2\r\n\r\nok", close, True, id="all-of-its-length"),
        pytest.param(b"Content-Length: 3\r\n\r\nok", close, False, id="short-of-its-length"),
        pytest.param(b"Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", close, True, id="all-chunks"),
        pytest.param(b"Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\n", close, False, id="no-last-chunk"),
        pytest.param(b"Transfer-Encoding: chunked\r\n\r\n2\r\nok\r\nzz\r\n", close, False, id="a-bad-chunk"),
        pytest.param(b"\r\nok", close, True, id="unframed-and-closed"),
        pytest.param(b"\r\nok", Exchange.reset, False, id="unframed-and-reset"),
        pytest.param(b"Content-Le", close, False, id="cut-in-the-headers"),
    ],
)
@on_virtual_time
async def test_a_cut_body_is_never_taken_for_a_whole_one(data, ending, whole):
    server = scripted(raw(b"HTTP/1.1 200 OK\r\n" + data, ending))
    (outcome,) = await asyncio.gather(server.backend.call("GET", "/x"), return_exceptions=True)
    assert (getattr(outcome, "code", outcome), elapsed()) == (b"ok" if whole else 503, 0)


@on_virtual_time
async def test_a_stream_that_is_not_read_makes_the_server_wait_and_one_that_is_left_is_closed():
    server = scripted(Exchange.start)
    with await server.backend.stream("/x") as response:
        server.requests[0].chunk(b"x" * 2**20)
        await settle()
        assert server.wires[0].paused
        assert (len(await response.read()), server.wires[0].paused) == (2**20, False)
    assert server.wires[0].closed
