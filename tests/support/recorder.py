"""Servers on loopback that note what a client shows them, and the files that lead a client there."""

import base64
import json
import selectors
import socket
import socketserver
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import unquote

import trustme

CA, OTHER_CA = trustme.CA(), trustme.CA()
INTERMEDIATE = CA.create_child_ca()
CA_PEM, OTHER_CA_PEM = CA.cert_pem.bytes().decode(), OTHER_CA.cert_pem.bytes().decode()
EXEC_V1 = "client.authentication.k8s.io/v1"
PROXY_VARIABLES = [name for upper in ("HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY") for name in (upper, upper.lower())]

# It prints the file `answer` beside it, leaves what it was asked in `asked`, and adds a line to `runs`.
PLUGIN = """#!/bin/sh
cd "${0%/*}"
printf %s "$KUBERNETES_EXEC_INFO" > asked
echo >> runs
cat answer
"""


class Seen(NamedTuple):
    authorization: str = ""
    client: str = ""  # the common name of its certificate
    impersonates: frozenset = frozenset()  # each header, without its prefix, and its value


class Tunnel(NamedTuple):
    host: str
    login: str = ""


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def key_pair(name, ca=CA):
    issued = ca.issue_cert(f"{name}.invalid", common_name=name)
    return "".join(pem.bytes().decode() for pem in issued.cert_chain_pems), issued.private_key_pem.bytes().decode()


def id_token(seconds_left):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": int(time.time() + seconds_left)}).encode())
    return f"e30.{claims.decode().rstrip('=')}.c2ln"


def exec_credential(version=EXEC_V1, **status):
    return json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})


def exec_user(**fields):
    return {"exec": {"apiVersion": EXEC_V1, "command": "./plugin", "interactiveMode": "Never", **fields}}


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if path.read_bytes().startswith(b"#!"):
            path.chmod(0o755)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, handler, ca, names):
        super().__init__(("127.0.0.1", 0), handler)
        self.port, self.tls = self.server_address[1], None
        if ca:
            self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            ca.issue_cert(*names).configure_cert(self.tls)
            CA.configure_trust(self.tls)
            self.tls.verify_mode = ssl.CERT_OPTIONAL

    def finish_request(self, request, address):
        request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError), self.tls.wrap_socket(request, server_side=True) if self.tls else request as stream:
            super().finish_request(stream, address)


class Recorder(_Server):
    """It answers 200 with an empty list, but 401 to what is in `refuses`, and 302 to a path that ends in /moved."""

    def __init__(self, ca=CA, names=("127.0.0.1", "kcp.invalid")):
        super().__init__(_Recording, ca, names)
        self.url = f"{'https' if ca else 'http'}://127.0.0.1:{self.port}"
        self.requests, self.refuses, self.moved_to = [], set(), ""

    def probes(self):
        """Who has asked for /probe since this was last called."""
        found = [seen for path, seen in self.requests if path.endswith("/probe")]
        self.requests.clear()
        return found


class _Recording(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        peer = (self.server.tls and self.connection.getpeercert()) or {}
        client = dict(part[0] for part in peer.get("subject", ())).get("commonName", "")
        headers = ((unquote(name.lower()), value) for name, value in self.headers.items())
        wanted = frozenset((name[12:], value) for name, value in headers if name.startswith("impersonate-"))
        seen = Seen(self.headers.get("Authorization", ""), client, wanted)
        self.server.requests.append((self.path.partition("?")[0], seen))
        body = b'{"items": [], "metadata": {"resourceVersion": "1"}}'
        self.send_response(401 if seen in self.server.refuses else 302 if self.path.endswith("/moved") else 200)
        self.send_header("Location", self.server.moved_to)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.do_GET()

    def log_message(self, *_):
        pass


class Proxy(_Server):
    """Speaks both HTTP CONNECT and SOCKS5. Whichever host is asked for, the tunnel leads to its port on loopback."""

    def __init__(self, ca=None):
        super().__init__(_Tunnelling, ca, ("127.0.0.1",))
        self.tunnels, self.answer = [], b""  # with an answer, it sends that in place of opening a tunnel


class _Tunnelling(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        first = self.rfile.read(1)
        if self.server.answer:
            self.rfile.read(4096)
            self.wfile.write(self.server.answer)
        elif first:
            tunnel, port, accepted = self._socks() if first == b"\5" else self._connect()
            self.server.tunnels.append(tunnel)
            with socket.create_connection(("127.0.0.1", port)) as server:
                self.wfile.write(accepted)
                self._copy({self.connection: server, server: self.connection})

    def _connect(self):
        host, _, port = self.rfile.readline().decode().split()[1].rpartition(":")
        login = b""
        while line := self.rfile.readline().strip():
            if line.startswith(b"Proxy-Authorization: Basic "):
                login = base64.b64decode(line.split()[-1])
        return Tunnel(host, login.decode()), int(port), b"HTTP/1.1 200 OK\r\n\r\n"

    def _socks(self):
        login = b""
        if 2 in self._counted():
            self.wfile.write(b"\5\2")
            self.rfile.read(1)
            login = self._counted() + b":" + self._counted()
            self.wfile.write(b"\1\0")
        else:
            self.wfile.write(b"\5\0")
        assert self.rfile.read(4) == b"\5\1\0\3"
        return (
            Tunnel(self._counted().decode(), login.decode()),
            int.from_bytes(self.rfile.read(2)),
            b"\5\0\0\1" + bytes(6),
        )

    def _counted(self):
        return self.rfile.read(self.rfile.read(1)[0])

    def _copy(self, other_end):
        with selectors.DefaultSelector() as selector:
            for end in other_end:
                selector.register(end, selectors.EVENT_READ)
            while ready := selector.select(60):
                for key, _ in ready:
                    if not (data := key.fileobj.recv(65536)):
                        return
                    other_end[key.fileobj].sendall(data)


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
