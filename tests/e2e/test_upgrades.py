"""WebSocket and SPDY: a tunnel opens only on the backend's 101, and lasts only as long as a watch would."""

import asyncio
import base64
import json
import random
import threading
from contextlib import closing

import pytest
import websocket
from aiohttp import web

from tests.support.kcp import (
    CONFIGMAPS,
    LC,
    at,
    entry,
    kubectl_command,
    listed,
    name_of,
    ok,
    refusal,
    release,
    run,
    unique,
)
from tests.support.replicas import Replica
from vwgate.sandbox.admin import wait_for

SPDY = ("Connection: Upgrade", "Upgrade: SPDY/3.1")
SWITCHED = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {}\r\n\r\n"


class Echo(asyncio.Protocol):
    """The far end of a tunnel. It closes after `total` bytes."""

    def __init__(self, total=None, greeting=b"hello"):
        self.total, self.greeting, self.lost = total, greeting, threading.Event()

    async def __call__(self, request):
        self.transport, self.replaced = request.transport, request.protocol
        self.transport.set_protocol(self)
        self.transport.write(SWITCHED.format(request.headers["Upgrade"]).encode() + self.greeting)
        await asyncio.Event().wait()

    def data_received(self, data):
        self.transport.write(data)
        if self.total is not None:
            self.total -= len(data)
            if not self.total:
                self.transport.close()

    def connection_lost(self, exc):
        self.lost.set()
        self.replaced.connection_lost(exc)


def tunnel(replica, line, *headers):
    connection, received = replica.connect(), b""
    connection.sendall(replica.head(line, *SPDY, *headers))
    while not received.endswith(b"\r\n\r\nhello"):
        received += (more := connection.recv(65536))
        assert more, received
    assert received.startswith(b"HTTP/1.1 101")
    return connection


def rest_of(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


def dial(box, url, user="shard-admin", *more, **options):
    header = [f"Authorization: Bearer {box.tokens[user]}", *more] if user else []
    options |= {"header": header, "sslopt": {"ca_certs": str(box.ca)}, "timeout": 30, "http_no_proxy": ["*"]}
    return closing(websocket.create_connection(url.replace("https:", "wss:"), **options))


def test_every_byte_passes_both_ways_as_the_caller(replica, saboteur):
    data = random.Random(1).randbytes(8 * 2**20)
    saboteur.faults["exec"] = Echo(len(data))
    with tunnel(replica, "POST /clusters/root/exec", "X-Stream-Protocol-Version: v4", "X-Remote-User: x") as connection:
        connection.sendall(data)
        assert rest_of(connection) == data
    [sent] = saboteur.sent("exec")
    assert (sent.headers["Impersonate-User"], sent.headers["X-Stream-Protocol-Version"]) == ("shard-admin", "v4")
    assert "X-Remote-User" not in sent.headers


def test_a_client_that_does_not_read_holds_the_backend_back_and_frees_it_by_leaving(replica, saboteur):
    saboteur.faults["exec"] = echo = Echo()
    echo.pause_writing = lambda: echo.transport.pause_reading()
    echo.resume_writing = lambda: echo.transport.resume_reading()
    with tunnel(replica, "GET /clusters/root/exec") as connection:
        connection.settimeout(2)
        with pytest.raises(TimeoutError):  # each piece has the timeout to itself, so only a standstill raises it
            [*map(connection.sendall, [bytes(2**16)] * 2048)]
    assert echo.lost.wait(60)


@pytest.mark.parametrize("protocol", ["websocket", "SPDY/3.1"])
@pytest.mark.parametrize("code", [200, 400])
def test_nothing_follows_a_refused_upgrade(replica, saboteur, protocol, code):
    saboteur.answer("first", code, text="no")
    upgrade = replica.head("GET /clusters/root/first", "Connection: Upgrade", f"Upgrade: {protocol}")
    answer = replica.raw(upgrade + replica.head("GET /clusters/root/second"))
    assert (answer[:12], answer[-6:]) == (b"HTTP/1.1 %d" % code, b"\r\n\r\nno")
    assert not saboteur.sent("second")


@pytest.mark.parametrize(
    "offer", [pytest.param((), id="unasked"), pytest.param(SPDY, id="another"), ("Connection: Upgrade", "Upgrade: h2c")]
)
def test_only_the_protocol_that_was_passed_on_is_accepted(replica, saboteur, offer):
    saboteur.answer_bytes("switch", SWITCHED.format("h2c"))
    assert replica.raw(replica.head("GET /switch", "Connection: close", *offer)).startswith(b"HTTP/1.1 503")
    assert "h2c" not in str([seen.headers for seen in saboteur.sent("switch")])


def test_a_write_with_an_h2c_offer_keeps_its_body(master):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    document = {"metadata": {"name": unique()}, "data": {"a": "b"}}
    assert ok(master.post(f"/clusters/root{CONFIGMAPS}", json=document, headers=offer))["data"] == {"a": "b"}


def test_an_upgrade_is_screened_like_any_request(box, master):
    box.admin.create(
        "root", CONFIGMAPS, {"metadata": {"name": (name := unique()), "labels": {"vwgate/guard": "approval"}}}
    )
    url = f"/clusters/root{CONFIGMAPS}/{name}"
    assert "approv" in refusal(master.delete(url, headers={"Connection": "Upgrade", "Upgrade": "websocket"}), 403)
    ok(master.delete(box.shards[0] + url))


def test_a_browser_s_token_is_taken_and_not_passed_on(box, replica, saboteur):
    async def greet(request):
        socket = web.WebSocketResponse(protocols=["v5.channel.k8s.io"])
        await socket.prepare(request)
        await socket.send_str(await socket.receive_str())
        return socket

    saboteur.faults["greet"] = greet
    token = "base64url.bearer.authorization.k8s.io." + base64.urlsafe_b64encode(box.tokens["user-1"].encode()).decode()
    with dial(box, f"{replica.url}/greet", None, subprotocols=[token.rstrip("="), "v5.channel.k8s.io"]) as client:
        client.send("hi")
        assert client.recv() == "hi"
    [sent] = saboteur.sent("greet")
    assert (sent.headers["Impersonate-User"], sent.headers["Sec-WebSocket-Protocol"]) == ("user-1", "v5.channel.k8s.io")


@pytest.fixture
def kubectl_exec(box, replica, saboteur):
    """kcp has no pods, so the saboteur plays one."""
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "namespace": "default"}}
    kinds = [{"name": "pods", "singularName": "pod", "kind": "Pod", "namespaced": True, "verbs": ["get"]}]
    documents = {
        "/pods/a": pod | {"spec": {"containers": [{"name": "a"}]}},
        "/pod/api/v1": {"kind": "APIResourceList", "groupVersion": "v1", "resources": kinds},
        "/pod/apis": {"kind": "APIGroupList", "groups": []},
        "/pod/api": {"kind": "APIVersions", "versions": ["v1"]},
    }

    def start(far_end, **options):
        saboteur.faults["/exec"] = far_end
        for piece, document in documents.items():
            saboteur.answer(piece, 200, text=json.dumps(document), content_type="application/json")
        words = (f"--server={replica.url}/clusters/pod", "exec", "--stdin", "a", "--", "cat")
        return run(kubectl_command(box, "admin", "", *words), **options)

    return start


def test_kubectl_over_a_websocket(kubectl_exec):
    """The far end waits for stdin, since kubectl drops what arrives before it has made its streams."""

    async def command(request):
        socket = web.WebSocketResponse(protocols=["v5.channel.k8s.io"])
        await socket.prepare(request)
        await socket.send_bytes(b"\1" + (await socket.receive_bytes()).removeprefix(b"\0"))
        await socket.send_bytes(b'\3{"status": "Success"}')
        return socket

    assert kubectl_exec(command, input="today") == "today"


def test_kubectl_over_spdy(kubectl_exec):
    """The far end answers its first SYN_STREAM with a RST_STREAM, which is the least SPDY that goes both ways."""
    far_end, received = Echo(greeting=b""), bytearray()

    def answer(data):
        received.extend(data)  # kubectl writes a frame in several pieces
        if received.startswith(b"\x80\3\0\1") and len(received) == 8 + int.from_bytes(received[5:8]):
            far_end.transport.write(bytes.fromhex("80030003 00000008 00000001 00000003"))

    far_end.data_received = answer
    assert "Stream reset" in kubectl_exec(far_end, code=1, env={"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": "false"})


def test_a_tunnel_counts_as_a_watch_has_no_deadline_and_ends_at_shutdown(box, saboteur):
    limits = ("--max-watches-per-user=2", "--max-mutating-requests-inflight=2", "--request-timeout=2s")
    saboteur.faults |= {"/one": Echo(), "/two": Echo(), "/slow": lambda _: asyncio.Event().wait()}
    with (
        Replica(box, "--no-holds", "--no-guards", *limits, backend=saboteur.url) as replica,
        tunnel(replica, "POST /one") as one,
        tunnel(replica, "POST /two"),
    ):
        assert b"2 watches open" in replica.raw(replica.head("POST /three", *SPDY))
        refusal(replica.master.get("/slow"), 504)
        one.sendall(b"still")
        assert one.recv(5) == b"still"
        replica.child.stop()
        assert rest_of(one) == b""
    assert not saboteur.sent("/three")


def test_a_controller_s_tunnel_closes_at_its_release(replica, saboteur, shard, new_type):
    terminator = new_type(terminatorPermissions=[{"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["create"]}])
    cluster = shard.terminating(terminator)
    saboteur.faults["/exec"] = echo = Echo()
    pod = f"{at(terminator, cluster)}/api/v1/namespaces/default/pods/a"
    assert replica.raw(replica.head(f"POST {pod}/attach", *SPDY)).startswith(b"HTTP/1.1 403")
    with tunnel(replica, f"POST {pod}/exec") as connection:
        release(replica.master, terminator, cluster)
        assert rest_of(connection) == b""
    assert echo.lost.wait(30)


def test_logicalclusters_are_filtered_over_a_websocket_too(box, master, shard):
    mine = entry()
    first, _ = shard.terminating(mine), shard.terminating(entry())
    wait_for(lambda: listed(master, mine), "the cluster")
    url = f"{box.gateway}{at(mine)}{LC}?watch=1"
    with pytest.raises(websocket.WebSocketBadStatusException, match="403"), dial(box, url, "user-2"):
        pass
    with dial(box, url) as client:
        events = [json.loads(client.recv())]
        client.ping(b"there?")
        while client.recv_data(control_frame=True)[0] != websocket.ABNF.OPCODE_PONG:
            pass
        release(master, mine, first)
        while events[-1]["type"] != "DELETED":
            events.append(json.loads(client.recv()))
    assert (events[0]["type"], {name_of(event["object"]) for event in events}) == ("ADDED", {first})


@pytest.mark.parametrize(("query", "kinds"), [("timeoutSeconds=1", []), ("resourceVersion=99999999999", ["ERROR"])])
def test_a_websocket_watch_ends_with_a_close(box, query, kinds):
    with dial(box, f"{box.gateway}{at(entry())}{LC}?watch=1&{query}") as client:
        assert [json.loads(message)["type"] for message in iter(client.recv, "")] == kinds


def test_no_other_upgrade_of_logicalclusters_reaches_the_backend(replica, saboteur):
    for target in (LC, f"{LC}?watch=1&timeoutSeconds=1"):
        answer = replica.raw(replica.head(f"GET {at(entry())}{target}", "Connection: close", *SPDY))
        assert answer.startswith(b"HTTP/1.1 200")
    assert not [seen for seen in saboteur.seen if "Upgrade" in seen.headers]


@pytest.mark.real_kcp
def test_the_same_websocket_watch_as_at_kcp(box):
    box.admin.create("root", CONFIGMAPS, {"metadata": {"name": (name := unique())}})
    path = f"/clusters/root{CONFIGMAPS}?watch=1&fieldSelector=metadata.name%3D{name}"
    with dial(box, box.gateway + path, "admin") as ours, dial(box, box.shards[0] + path, "admin") as theirs:
        assert ours.recv() == theirs.recv()
        ok(box.client("admin").delete(f"/clusters/root{CONFIGMAPS}/{name}"))
        assert json.loads(ours.recv())["type"] == "DELETED"


@pytest.mark.real_kcp
def test_the_front_proxy_passes_an_impersonated_websocket(two_shards):
    box = two_shards
    assert box.front_proxy, "put kcp-front-proxy and cache-server beside VWGATE_KCP"
    rules = [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["watch"]}]
    terminator = box.admin.create_type(name := unique(), hold=True, terminator=True, terminatorPermissions=rules)
    box.admin.grant("user-1", terminator)
    cluster = box.admin.create_workspace(name, terminator)
    box.admin.create(cluster, CONFIGMAPS, {"metadata": {"name": "ledger"}})
    box.admin.delete_workspace(name)
    for path, kind in ((at(terminator) + LC, "LogicalCluster"), (at(terminator, cluster) + CONFIGMAPS, "ConfigMap")):
        with dial(box, f"{box.front_proxy}{path}?watch=1", "admin", "Impersonate-User: user-1") as client:
            assert json.loads(client.recv())["object"]["kind"] == kind
    release(box.client("user-1"), terminator, cluster)
