"""A request's headers, and the YAML that its Accept header can ask for."""

import asyncio
import json
import re
from collections import Counter
from unittest.mock import Mock

import msgspec
import yaml
from aiohttp import web
from aiohttp.http_parser import HttpRequestParser
from multidict import CIMultiDict
from structlog.testing import capture_logs

from authz.impersonation import check_privileges, constrained_actions, impersonated, plain_actions, wanted_user
from authz.users import AUTHENTICATED, CLUSTER_EXTRA, User, impersonation_headers
from proxy.handlers.yaml_form import as_yaml
from proxy.http.http2 import Http2Connection
from proxy.http.listener import MAX_HEAD, MAX_HEADERS, Listener, Tally
from routing.route import Kind, parse_route
from routing.upgrades import upgrade_of
from tests.fuzz.inputs import CURRENT, text

LOOP = asyncio.new_event_loop()
TENANT = User("tenant", groups=(AUTHENTICATED,))
WATCH = "/services/terminatingworkspaces/root:a/clusters/*/apis/core.kcp.io/v1alpha1/logicalclusters?watch=1"
PODS = parse_route("GET", "/clusters/c/api/v1/pods")


def fields(data):
    """A header a line."""
    return [line.partition(b": ")[::2] for line in data.split(b"\n")]


def impersonation(data):
    """kcp is told the user that was reviewed, in every part, and a tenant gets nothing beyond its own cluster."""
    headers = CIMultiDict((name.decode(), text(value)) for name, value in fields(data) if name.isascii())
    if not (wanted := wanted_user(headers)):
        return
    assert wanted_user(CIMultiDict(sent := impersonation_headers(wanted))) == wanted
    for actions in filter(None, (plain_actions(wanted), constrained_actions(wanted, PODS.info)[1:])):
        names = (f"system:serviceaccount:{one.namespace}:{one.name}" if one.namespace else one.name for one in actions)
        assert Counter(names) == Counter(value for _, value in sent)
    check_privileges(TENANT, wanted, "c")
    user = impersonated(TENANT, wanted, "c")
    assert not any(re.match(r"system:(masters$|kcp:(admin$|terminator:|initializer:))", one) for one in user.groups)
    extra = [(key.lower(), value) for key, values in user.extra for value in values]
    assert ("authentication.kcp.io/scopes", "cluster:c") in extra
    assert all(key != "authorization.kcp.io/warrant" and (key != CLUSTER_EXTRA or value == "c") for key, value in extra)


def upgrades(data):
    """Only a request that asks for it leaves HTTP, for a protocol that carries no more requests."""
    url, offer, *connection = text(data + b"\n").split("\n")
    route = parse_route("GET", url)
    asked = any(re.search(r"(?ai:(\A|,)(?u:\s)*upgrade(?u:\s)*(,|\Z))", header) for header in connection)
    relayed = ["websocket", "spdy/3.1"]
    allowed = {Kind.WATCH: ["websocket"], Kind.PASS: relayed, Kind.CONTENT: relayed}.get(route.kind, [])
    assert upgrade_of(route, connection, offer) == (offer if asked and offer.lower() in allowed else "")


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def headers_frame(data, *, ends=True):
    """Each field is an HPACK literal."""
    literals = (bytes([len(part[:126])]) + part[:126] for field in fields(data) for part in field)
    block = b"".join(b"\0" + name + value for name, value in zip(literals, literals, strict=True))
    return frame(1, 4 + ends, 1, block)


def http2(data):
    """A handler sees only heads that HTTP/1.1 could carry unchanged. No input is a fault, or leaves a task behind."""
    with capture_logs() as logs:
        LOOP.run_until_complete(_serve(headers_frame(data[1:]) if data[0] % 2 else data[1:]))
    assert [line for line in logs if line["log_level"] != "debug"] == []
    assert not asyncio.all_tasks(LOOP)


async def _serve(frames):
    seen = []

    async def handle(request):
        seen.append(request)
        return web.Response(body=await request.content.read())

    listener = Listener(handle)
    connection = Http2Connection(Tally(listener, None, None))
    connection.connection_made(_Transport())
    connection.data_received(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0) + frames)
    for turn in range(8):
        if turn == 4:
            connection.connection_lost(None)
        await asyncio.sleep(0)
    assert not listener.connections
    for request in seen:
        headers = [(name, value) for name, value in request.headers.items() if name.lower() != "host"]
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
        head = f"{request.method} {'a:1' if request.method == 'CONNECT' else '/'} HTTP/1.1\r\nHost: a\r\n{lines}\r\n"
        parser = HttpRequestParser(Mock(), LOOP, 2**16, max_field_size=MAX_HEAD, max_headers=MAX_HEADERS)
        ((message, _),), _, _ = parser.feed_data(head.encode(errors="surrogateescape"))
        assert [(name.lower(), value) for name, value in message.headers.items()][1:] == headers


class _Transport(asyncio.Transport):
    def write(self, data):
        pass

    def is_closing(self):
        return False

    def close(self):
        pass

    abort = close


def yaml_answers(data):
    try:
        document = msgspec.json.decode(data, type=dict)
    except (ValueError, RecursionError):
        return  # kcp sends no such answer
    assert (yaml.load(LOOP.run_until_complete(as_yaml(data)), yaml.CSafeLoader) or {}) == document


AS = "Impersonate-User: {}\nImpersonate-Uid: u\nImpersonate-Group: system:{}\nImpersonate-Extra-{}: c"
HEAD = b":method: POST\n:scheme: https\n:authority: a\n:path: /api?a=b\nauthorization: Bearer a\nexpect: 100-continue"
SEEDS = {
    impersonation: [
        AS.format("a", "authenticated", "authentication.kcp.io%2Fcluster-name"),
        AS.format("system:serviceaccount:a:b", "masters", "a"),
        AS.format("system:anonymous", "kcp:terminator:root:a", "a"),
        AS.format("a", "a", "authorization.kcp.io%2F%57arrant"),
    ],
    upgrades: [
        f"{url}\n{offer}\nkeep-alive, Upgrade" for url in (WATCH, "/api") for offer in ("WebSocket", "SPDY/3.1", "h2c")
    ],
    http2: [
        b"1" + HEAD + b"\ncontent-length: 0\nte: trailers\ncookie: a\ncookie: b",
        b"1" + HEAD + b"\nauthorization: Bearer b",
        b"1:method: CONNECT\n:authority: a:1",
        b"0" + headers_frame(HEAD, ends=False) + frame(0, 0, 1, b"body") + headers_frame(b"trailer: a"),
        b"0"
        + headers_frame(HEAD, ends=False)
        + frame(3, 0, 1, bytes(4))
        + frame(0, 1, 1, b"late")
        + frame(7, 0, 0, bytes(8)),
    ],
    yaml_answers: [
        json.dumps({"items": [CURRENT, {"y": ["n", "1e3", "0o7", 1e30, None, " a\n", "<<", "="]}], "rows": []})
    ],
}
