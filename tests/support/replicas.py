"""One more gateway in front of a sandbox's backend."""

import json
import socket
import ssl

from tests.support.kcp import unique
from vwgate.sandbox.processes import Child, free_port
from vwgate.sandbox.sandbox import await_child


class Replica:
    def __init__(self, box, *flags, backend=None, source=None):
        """`source` is a folder with another version of the gateway's code."""
        self.box, self.port = box, free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        if backend:
            flags = (f"--kubeconfig={box.kubeconfig('shard-admin', backend)}", "--context=shard-admin", *flags)
        self.child = Child(unique("replica"), [*box.serve_command(self.port), *flags], box.directory, source)
        self.master = self.client("shard-admin")

    def __enter__(self):
        try:
            self.await_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.child.stop()
        assert "Traceback" not in self.child.log.read_text()

    def await_ready(self):
        await_child(self.child, lambda: self.master.get("/readyz").is_success)

    def client(self, user):
        return self.box.client(user, self.url)

    def connect(self, tls=None):
        """A bare TLS connection, for what no HTTP library would send."""
        plain = socket.create_connection(("127.0.0.1", self.port), timeout=45)
        return (tls or ssl.create_default_context(cafile=self.box.ca)).wrap_socket(plain, server_hostname="127.0.0.1")

    def head(self, line, *headers):
        token = self.box.tokens["shard-admin"]
        return "\r\n".join([f"{line} HTTP/1.1", "Host: x", f"Authorization: Bearer {token}", *headers, "", ""]).encode()

    def raw(self, data):
        """Sends bytes, and returns all that comes back before the connection closes."""
        with self.connect() as connection:
            connection.sendall(data)
            return b"".join(iter(lambda: connection.recv(65536), b""))

    def logs(self):
        return [json.loads(line) for line in self.child.log.read_text().splitlines()]
