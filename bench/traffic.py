"""The clients that send the benchmark's requests: wrk, and plain TLS sockets for what wrk cannot measure."""

import json
import os
import selectors
import socket
import ssl
import subprocess
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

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


def send(
    box: Sandbox, user: str, url: str, method: str = "GET", body: str = "", over: ssl.SSLSocket | None = None
) -> ssl.SSLSocket:
    """Sends a request and leaves its answer unread."""
    parts = urlsplit(url)
    if over is None:
        plain = socket.create_connection(("127.0.0.1", parts.port), timeout=60)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        over = ssl.create_default_context(cafile=box.ca).wrap_socket(plain, server_hostname="127.0.0.1")
    head = (
        f"{method} {parts.path}?{parts.query} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {box.tokens[user]}\r\n"
    )
    over.sendall(
        f"{head}Content-Type: application/merge-patch+json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return over


def read_until(connection: ssl.SSLSocket, wanted: bytes) -> bytes:
    data = b""
    while wanted not in data:
        if not (more := connection.recv(65536)):
            raise RuntimeError(f"the answer ended without {wanted!r}: {data[:300]!r}")
        data += more
    return data


def open_watches(stack: ExitStack, box: Sandbox, user: str, url: str, count: int) -> list[ssl.SSLSocket]:
    watches = [stack.enter_context(send(box, user, url)) for _ in range(count)]
    for watch in watches:
        if not (head := read_until(watch, b"\r\n\r\n")).startswith(b"HTTP/1.1 200"):
            raise RuntimeError(f"the watch was refused: {head!r}")
    return watches


def deliveries(box: Sandbox, watches: list[ssl.SSLSocket], changed_url: str, changes: int) -> list[float]:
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
