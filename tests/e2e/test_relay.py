import asyncio
import gzip
import json
import re
import ssl
from contextlib import suppress

import httpx
import pytest
from aiohttp import web

from tests.support.kcp import CONFIGMAPS, LC, TENANCY, Watch, at, entry, kubectl_command, ok, refusal, run, unique
from vwgate.sandbox.admin import wait_for

ROOT_MAPS = "/clusters/root" + CONFIGMAPS


def test_query_and_body_go_byte_for_byte_and_the_base_path_is_kept(replica, saboteur):
    body, query = gzip.compress(bytes(range(256)) * 64), "?b=%2f+%20&a=1&a=2&flag&c=%zz;d"
    headers = (
        "Content-Encoding: gzip",
        "Content-Type: application/vnd.kubernetes.protobuf",
        f"Content-Length: {len(body)}",
    )
    saboteur.answer(
        "echo", 200, body=body, headers={"Content-Encoding": "gzip", "Set-Cookie": "a=b", "Warning": '299 - "w"'}
    )
    head, _, answer = replica.raw(replica.head(f"POST /echo{query}", "Connection: close", *headers) + body).partition(
        b"\r\n\r\n"
    )
    [sent] = saboteur.sent("echo")
    assert (sent.target, sent.body, answer) == (f"/base/echo{query}", body, body)
    assert not {"Accept", "Accept-Encoding", "User-Agent"} & set(sent.headers)
    assert (b"Content-Encoding: gzip" in head, b"Warning: 299" in head, b"Cookie" in head) == (True, True, False)


def test_a_dry_run_writes_nothing(master):
    name = unique()
    ok(master.post(f"{ROOT_MAPS}?dryRun=All", json={"metadata": {"name": name}}))
    refusal(master.get(f"{ROOT_MAPS}/{name}"), 404)


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit(replica, saboteur, chunked):
    def post(size):
        return replica.master.post("/upload", content=iter([b"x" * size]) if chunked else b"x" * size)

    saboteur.answer("upload", 200, text="{}")
    ok(post(3 * 2**20))
    refusal(post(3 * 2**20 + 1), 413)
    assert [len(sent.body) for sent in saboteur.sent("upload")] == [3 * 2**20]


def test_expect_continue_is_answered(replica, saboteur):
    saboteur.answer("upload", 200)
    with replica.connect() as connection:
        connection.sendall(replica.head("POST /upload", "Expect: 100-continue", "Content-Length: 2"))
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(b"{}")
        assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_head_and_not_modified_have_no_body_and_leave_the_connection_usable(replica, saboteur):
    saboteur.answer("sized", 200, text="12345")
    saboteur.answer("cached", 304, headers={"ETag": '"1"'})
    assert replica.master.head("/sized").headers["Content-Length"] == "5"
    assert replica.master.get("/cached").status_code == 304
    assert replica.master.get("/sized").text == "12345"


@pytest.mark.parametrize(
    ("version", "asked", "kept"),
    [("1.1", "keep-alive", True), ("1.1", "close", False), ("1.0", "keep-alive", False)],
)
@pytest.mark.parametrize(
    "framing",
    ["Content-Length: 2\r\n\r\nab", "Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\n\r\n"],
    ids=["sized", "chunked"],
)
def test_a_small_answer_is_framed_once_and_keeps_its_headers(replica, saboteur, framing, version, asked, kept):
    saboteur.answer_bytes(
        "small", f"HTTP/1.1 201 x\r\nWarning: 1\r\nwarning: é\r\nSERVER: x\r\nAudit-Id: x\r\n{framing}"
    )
    first = replica.head("GET /small", f"Connection: {asked}").replace(b"/1.1", f"/{version}".encode())
    answers = replica.raw(first + replica.head("GET /small", "Connection: close") * kept).decode()
    head = "HTTP/1.1 201 Created\r\nAudit-Id: ID\r\nServer: vwgate\r\n"
    rest = "Warning: 1\r\nwarning: é\r\nContent-Length: 2\r\n\r\nab"
    assert re.sub("[0-9a-f]{32}", "ID", answers) == (head + rest) * kept + f"{head}Connection: close\r\n{rest}"


@pytest.mark.parametrize("header", ["A: b\r\n c", "A: b\nSet-Cookie: c", "A: b\rc"], ids=["folded", "lf", "cr"])
def test_an_answer_with_a_line_break_in_a_header_is_not_passed_on(replica, saboteur, header):
    saboteur.answer_bytes("broken", f"HTTP/1.1 200 OK\r\n{header}\r\nContent-Length: 0\r\n\r\n")
    assert "not plain HTTP" in refusal(replica.master.get("/broken"), 503)


def test_a_redirect_is_not_followed(replica, saboteur):
    saboteur.answer("moved", 302, headers={"Location": f"{saboteur.url}/target"})
    response = replica.master.get("/moved")
    refusal(response, 502)
    assert ("Location" in response.headers, saboteur.sent("target")) == (False, [])


def test_the_gateway_s_own_401_is_not_blamed_on_the_caller(replica, saboteur):
    saboteur.answer("anything", 401)
    assert "own credential" in refusal(replica.master.get("/anything"), 503)


def test_a_quiet_watch_has_its_headers_at_once_and_closes_with_its_client(replica, saboteur):
    name = unique()
    with Watch(replica.master, ROOT_MAPS, fieldSelector=f"metadata.name={name}", resourceVersion="0") as watch:
        ok(replica.master.post(ROOT_MAPS, json={"metadata": {"name": name}}))
        assert watch.next()["object"]["metadata"]["name"] == name
        assert [seen for seen in [*saboteur.open.values()] if name in seen.target and "watch=1" in seen.target]
    wait_for(
        lambda: not [seen for seen in [*saboteur.open.values()] if name in seen.target],
        "the backend's stream to close",
        5,
    )


@pytest.mark.parametrize("headers", [{"Content-Length": "100"}, {}], ids=["sized", "chunked"])
def test_a_response_cut_short_never_looks_whole(replica, saboteur, headers):
    async def cut(request):
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        await response.write(b"part")
        await asyncio.sleep(0.05)
        request.transport.close()
        return response

    saboteur.faults["short"] = cut
    with pytest.raises(httpx.TransportError):
        replica.master.get("/short")


def test_a_write_whose_connection_breaks_is_not_repeated(replica, saboteur):
    async def hang_up(request):
        request.transport.abort()
        return web.Response()

    ok(replica.master.get("/version"))  # leaves a connection to reuse
    saboteur.faults["once"] = hang_up
    refusal(replica.master.post("/once", json={}), 503)
    assert len(saboteur.sent("once")) == 1


@pytest.mark.parametrize(
    "path",
    ["/clusters/root/api/../escape", "/clusters/root/%2e%2e/escape", "//escape", "/clusters/root/clusters/escape"],
)
def test_an_ambiguous_path_is_not_relayed(replica, saboteur, path):
    assert replica.raw(replica.head(f"GET {path}", "Connection: close")).startswith(b"HTTP/1.1 400")
    assert not saboteur.sent("escape")


def test_a_readable_path_is_sent_on_as_its_cluster_s_name(box, replica, saboteur):
    name = unique()
    cluster = box.admin.create_workspace(name)
    ok(replica.master.get(f"/clusters/root:{name}{LC}/cluster"))
    refusal(replica.master.get(f"/clusters/root:{name}x{LC}/cluster"), 404)
    assert [seen.target for seen in saboteur.seen if "Impersonate-User" in seen.headers] == [
        f"/base/clusters/{cluster}{LC}/cluster"
    ]


def test_other_virtual_workspaces_pass_through_as_the_caller(replica, saboteur):
    path = "/services/apiexport/root/tenancy.kcp.io/clusters/*/apis"
    replica.client("user-1").get(path)
    assert [seen.headers["Impersonate-User"] for seen in saboteur.sent(path)] == ["user-1"]


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        pytest.param(["Bad Header: x"], 400, id="malformed"),
        pytest.param(["Content-Length: 1", "Transfer-Encoding: chunked"], 400, id="two-framings"),
        pytest.param([f"X-{n}: x" for n in range(3000)], 431, id="too-many"),
        pytest.param([f"X-{n}: {'x' * 100_000}" for n in range(11)], 431, id="too-large"),
    ],
)
def test_protocol_errors_are_statuses(replica, headers, code):
    answer = replica.raw(replica.head(f"GET {at(entry())}{LC}", "Connection: close", *headers))
    assert json.loads(answer.partition(b"\r\n\r\n")[2])["code"] == code


ENDLESS = "".join(f"X-{n}: {'x' * 100_000}\r\n" for n in range(16)).encode()


def test_an_endless_head_is_refused_and_its_connection_closed(replica):
    answer = replica.raw(b"GET /livez HTTP/1.1\r\n" + ENDLESS)
    assert json.loads(answer.partition(b"\r\n\r\n")[2])["code"] == 431


def read_until_closed(connection):
    """All that arrives before a close or a reset. If the connection stays open, this raises TimeoutError."""
    received = b""
    with suppress(ConnectionError, ssl.SSLError):
        while data := connection.recv(65536):
            received += data
    return received


@pytest.mark.parametrize(
    ("line", "header", "first_answer", "then"),
    [
        pytest.param(
            f"GET {at(entry())}{LC}?watch=1",
            "Accept: */*",
            b"HTTP/1.1 200",
            b"GET /livez HTTP/1.1\r\n",
            id="behind-a-watch",
        ),
        pytest.param(
            "POST /upload", "Transfer-Encoding: chunked", b"HTTP/1.1 100", b"1\r\nx\r\n0\r\n", id="as-trailers"
        ),
    ],
)
def test_endless_headers_end_a_connection_that_is_busy(replica, line, header, first_answer, then):
    with replica.connect() as connection:
        connection.settimeout(10)
        connection.sendall(replica.head(line, header, "Expect: 100-continue"))
        assert connection.recv(65536).startswith(first_answer)
        with suppress(ConnectionError, ssl.SSLError):  # the gateway may hang up before it has read everything
            connection.sendall(then + ENDLESS)
        assert b"HTTP/1.1" not in read_until_closed(connection)
    assert replica.master.get("/livez").text == "ok"


def test_a_mount_is_named_and_never_followed(box, replica, saboteur):
    mount = {"ref": {"apiVersion": "v1", "kind": "ConfigMap", "name": "none", "namespace": "default"}}
    document = {"apiVersion": "tenancy.kcp.io/v1alpha1", "kind": "Workspace", "spec": {"mount": mount}}
    url = f"{TENANCY}/workspaces/{(name := unique())}"
    stored = box.admin.create("root", f"{TENANCY}/workspaces", document | {"metadata": {"name": name}})
    try:
        for path, headers in ((name, {}), (f"{name}:below", {}), (name, {"Impersonate-User": "pat"})):
            response = replica.client("admin").get(f"/clusters/root:{path}/api", headers=headers)
            assert "is a mount" in refusal(response, 400)
        assert "is a mount" in run(kubectl_command(box, "admin", f"/clusters/root:{name}", "get", "secrets"), code=1)
        stored["spec"]["URL"] = "https://far.invalid"
        saboteur.answer(url, 200, text=json.dumps(stored))
        saboteur.answer("subjectaccessreviews", 201, text='{"status": {"allowed": false}}')
        assert "far.invalid" in refusal(replica.master.get(f"/clusters/root:{name}/api"), 400)
        assert "far.invalid" not in refusal(replica.client("user-2").get(f"/clusters/root:{name}/api"), 400)
        assert not saboteur.sent(f"root:{name}")
    finally:
        box.admin.delete_workspace(name)
