"""The benchmark's clients: wrk, h2load for HTTP/2, and TLS sockets for what they cannot measure."""

import json
import os
import selectors
import socket
import ssl
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import ngh2

from vwgate.sandbox import Sandbox
from vwgate.sandbox.binaries import find_binary


class WrkResult(NamedTuple):
    requests: int
    rate: float
    median: float  # ms
    worst: float
    errors: int


def start_wrk(
    url: str,
    token: str,
    seconds: int,
    *,
    connections: int = 1,
    accept: str = "application/json",
    env: Mapping[str, str] = {},
) -> subprocess.Popen[str]:
    command = [
        *(find_binary("wrk", "wrk"), "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s"),
        *(
            "-s",
            str(Path(__file__).with_name("report.lua")),
            "-H",
            f"Authorization: Bearer {token}",
            "-H",
            f"Accept: {accept}",
            url,
        ),
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | dict(env))


def wrk_result(process: subprocess.Popen[str]) -> WrkResult:
    found = WrkResult(**json.loads(process.communicate()[0].splitlines()[-1]))
    if found.errors or not found.requests:
        raise RuntimeError(f"{process.args} gave {found}; figures with failed requests mean nothing")
    return found


def h2load(urls: Sequence[str], token: str, *flags: str) -> WrkResult:
    """On one connection, as client-go would. h2load is in Debian's nghttp2-client."""
    with tempfile.NamedTemporaryFile("r") as log:
        headers = ("-H", f"Authorization: Bearer {token}", "-H", "Accept: application/json")
        command = ["h2load", "--npn-list=h2", f"--log-file={log.name}", *headers, *flags, *urls]
        report = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        rows = [[*map(int, line.split())] for line in log]  # start, status and duration, in microseconds
    if not rows or " 0 failed, 0 errored, 0 timeout" not in report:
        raise RuntimeError(f"{report}\nfigures with failed requests mean nothing")
    seconds = (max(start + took for start, _, took in rows) - min(rows)[0]) / 1e6
    times = [took / 1000 for _, _, took in rows]
    return WrkResult(len(rows), len(rows) / seconds, statistics.median(times), max(times), 0)


class Http2Watch:
    """One watch on a connection of its own. It reads like a socket that carries a chunked answer."""

    def __init__(self, box: Sandbox, user: str, url: str) -> None:
        parts, self._session = urlsplit(url), ngh2.Connection(ngh2.Role.CLIENT)
        self._socket = _connect(box, url, "h2")
        self.fileno, self.close = self._socket.fileno, self._socket.close
        self._session.initiate_connection({ngh2.Setting.INITIAL_WINDOW_SIZE: 2**30})
        self._session.set_local_window_size(2**30)
        fields = {":method": "GET", ":scheme": "https", ":authority": "bench", ":path": f"{parts.path}?{parts.query}"}
        fields["authorization"] = f"Bearer {box.tokens[user]}"
        self._session.send_request([(name.encode(), value.encode()) for name, value in fields.items()], end_stream=True)
        self._socket.sendall(self._session.data_to_send())

    def recv(self, size: int) -> bytes:
        while data := self._socket.recv(size):
            self._session.receive_data(data)
            self._socket.sendall(self._session.data_to_send())
            if read := b"".join(map(_as_http1, self._session.events())):
                return read
        return b""


def _as_http1(event: ngh2.Event) -> bytes:
    if isinstance(event, ngh2.ResponseReceived):
        return b"HTTP/1.1 %b\r\n\r\n" % event.headers[0][1]
    return event.data.replace(b"\n", b"\n\r\n") if isinstance(event, ngh2.DataReceived) else b""


def _connect(box: Sandbox, url: str, protocol: str = "http/1.1") -> ssl.SSLSocket:
    plain = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60)
    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    tls = ssl.create_default_context(cafile=box.ca)
    tls.set_alpn_protocols([protocol])
    return tls.wrap_socket(plain, server_hostname="127.0.0.1")


def send(
    box: Sandbox, user: str, url: str, method: str = "GET", body: str = "", over: ssl.SSLSocket | None = None
) -> ssl.SSLSocket:
    """Sends a request and leaves its answer unread."""
    parts, over = urlsplit(url), over or _connect(box, url)
    head = (
        f"{method} {parts.path}?{parts.query} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {box.tokens[user]}\r\n"
    )
    over.sendall(
        f"{head}Content-Type: application/merge-patch+json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return over


def read_until(connection: ssl.SSLSocket | Http2Watch, wanted: bytes) -> bytes:
    data = b""
    while wanted not in data:
        if not (more := connection.recv(65536)):
            raise RuntimeError(f"the answer ended without {wanted!r}: {data[:300]!r}")
        data += more
    return data


def open_watches(
    stack: ExitStack, box: Sandbox, user: str, url: str, count: int, *, http2: bool = False
) -> list[ssl.SSLSocket | Http2Watch]:
    watches = [stack.enter_context(closing((Http2Watch if http2 else send)(box, user, url))) for _ in range(count)]
    for watch in watches:
        if not (head := read_until(watch, b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"the watch was refused: {head!r}")
    return watches


def deliveries(box: Sandbox, watches: list[ssl.SSLSocket | Http2Watch], changed_url: str, changes: int) -> list[float]:
    """For each change and each watcher, the milliseconds from sending the write until the event is on its socket.

    No event is decrypted until every watcher has received it, so that the speed of this client is not measured.
    """
    delays = []
    with send(box, "shard-admin", changed_url) as writer, selectors.DefaultSelector() as selector:
        read_until(writer, b"}\n")
        for _ in range(changes):
            mark = os.urandom(8).hex()
            for watch in watches:
                selector.register(watch, selectors.EVENT_READ)
            time.sleep(0.1)
            if selector.select(0):
                raise RuntimeError("another change reached the watchers; the shard is not quiet")
            started = time.perf_counter()
            send(box, "shard-admin", changed_url, "PATCH", json.dumps({"metadata": {"labels": {"mark": mark}}}), writer)
            while selector.get_map():
                ready = selector.select(30)
                if not ready:
                    raise RuntimeError("a watcher did not get the change")
                delays += [(time.perf_counter() - started) * 1000] * len(ready)
                for key, _ in ready:
                    selector.unregister(key.fileobj)
            for watch in watches:
                if mark.encode() not in read_until(watch, b"}\n\r\n"):
                    raise RuntimeError("a watcher got another change")
            read_until(writer, b"}\n")
    return delays
