"""Starts a backend and a gateway in one folder, and stops them again."""

import json
import os
import shutil
import ssl
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx

from proxy.api import kcp as paths
from routing.lifecycle import TERMINATING
from vwgate.errors import UserError
from vwgate.sandbox.admin import Admin
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.files import write_credentials, write_kubeconfig, write_private
from vwgate.sandbox.processes import Child, free_port

_MARKER = ".vwgate-sandbox"
_START_SECONDS = 180.0


class Sandbox:
    """Use it in a `with` block. Without `kcp` or VWGATE_KCP, the backend is the stand-in."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        kcp: str | os.PathLike[str] | None = None,
        shards: int = 1,
        serve_flags: Sequence[str] = (),
    ) -> None:
        self.directory = Path(directory).absolute()
        self.kcp = str(os.environ.get("VWGATE_KCP", "") if kcp is None else kcp)
        if self.kcp and not shutil.which(self.kcp):
            raise UserError(f"{self.kcp} is not a program; give --kcp or VWGATE_KCP the path of a kcp binary")
        self.kcp = self.kcp and str(Path(shutil.which(self.kcp) or "").absolute())
        if self.kcp and shards > 1:
            raise UserError("only the stand-in has several shards; leave out --kcp, and unset VWGATE_KCP")
        self._ports = [free_port() for _ in range(shards + 1)]
        self.gateway, *self.shards = (f"https://127.0.0.1:{port}" for port in self._ports)
        self.ca = self.directory / "ca.crt"
        self.admin_kubeconfig = self.directory / "admin.kubeconfig"
        self.gateway_kubeconfig = self.directory / "gateway.kubeconfig"
        self.tokens: dict[str, str] = {}
        self.children: dict[str, Child] = {}
        self.admin: Admin
        self._serve_flags = serve_flags

    def __enter__(self) -> Self:
        try:
            self._prepare()
            self.admin = Admin(self.client("admin"))
            self.children["backend"] = Child("backend", self._backend_command(), self.directory)
            self.await_backend()
            self.children["gateway"] = Child("gateway", [*self.serve_command(), *self._serve_flags], self.directory)
            self.await_gateway()
        except BaseException:
            self.__exit__()
            raise
        facts = {"gateway": self.gateway, "shards": self.shards, "ca": str(self.ca), "tokens": self.tokens}
        write_private(unfinished := self.directory / "sandbox.json.new", json.dumps(facts, indent=2) + "\n")
        unfinished.replace(self.directory / "sandbox.json")  # scripts wait for this file, so it appears whole
        return self

    def __exit__(self, *_: object) -> None:
        if self.children:
            self.admin.client.close()
            (self.directory / "sandbox.json").unlink(missing_ok=True)
        for name, child in reversed(self.children.items()):
            child.stop(grace=0 if name == "backend" and self.kcp else 10)  # kcp drains for a minute

    def client(self, user: str, server: str | None = None) -> httpx.Client:
        """An HTTP client with one user's token, for the gateway unless another server is given."""
        return httpx.Client(
            base_url=server or self.gateway,
            headers={"Authorization": f"Bearer {self.tokens[user]}"},
            verify=ssl.create_default_context(cafile=self.ca),
            timeout=60,
            trust_env=False,
        )

    def kubeconfig(self, user: str, server: str | None = None) -> Path:
        """Writes a kubeconfig for one user, pointed at the gateway unless another server is given."""
        path = self.directory / f"{user}-{os.urandom(4).hex()}.kubeconfig"
        write_kubeconfig(path, self.ca, self.tokens, {user: (server or self.gateway, user)})
        return path

    def serve_command(self, port: int | None = None) -> list[str]:
        """The command of this sandbox's gateway, or of one more replica on another port."""
        return [
            *(sys.executable, "-m", "vwgate", "serve", f"--kubeconfig={self.admin_kubeconfig}", "--context=shard-base"),
            *("--bind-address=127.0.0.1", f"--secure-port={port or self._ports[0]}", *self._tls_flags()),
        ]

    def await_gateway(self) -> None:
        with self.client("shard-admin") as client:
            await_child(self.children["gateway"], lambda: client.get("/readyz").is_success)

    def await_backend(self) -> None:
        def ready() -> bool:
            if not client.get("/readyz").is_success or not client.get(paths.SHARDS).raise_for_status().json()["items"]:
                return False
            universal = client.get(paths.tenancy_path(paths.ROOT, "workspacetypes", "universal"))
            return universal.is_success and client.get(paths.CORE_SCHEMA).is_success

        with self.client("shard-admin", self.shards[0]) as client:
            await_child(self.children["backend"], ready)

    def virtual_url(self, terminator: str) -> str:
        return f"{self.gateway}/services/{TERMINATING.service}/{terminator}"

    def _prepare(self) -> None:
        folder = self.directory
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / _MARKER).exists():
            self._refuse_if_running()
            shutil.rmtree(folder / "data", ignore_errors=True)
            for name in ("sandbox.json", "backend.log", "gateway.log"):
                (folder / name).unlink(missing_ok=True)
        elif taken := [name for name in _OWN_FILES if (folder / name).exists()]:
            raise UserError(f"{folder} already has a {taken[0]} that is not a sandbox's; choose another --dir")
        (folder / _MARKER).touch()
        (folder / "data").mkdir(mode=0o700)
        self.tokens = write_credentials(folder)
        for path, server in ((self.admin_kubeconfig, self.shards[0]), (self.gateway_kubeconfig, self.gateway)):
            contexts = {"root": (f"{server}/clusters/root", "admin"), "base": (server, "admin")}
            contexts |= {"shard-base": (server, "shard-admin")} | {
                user: (server, user) for user in ("user-1", "user-2")
            }
            write_kubeconfig(path, self.ca, self.tokens, contexts)

    def _refuse_if_running(self) -> None:
        with suppress(OSError, httpx.HTTPError):
            gateway = json.loads((self.directory / "sandbox.json").read_text())["gateway"]
            httpx.get(f"{gateway}/livez", verify=ssl.create_default_context(cafile=self.ca), trust_env=False)
            raise UserError(f"a sandbox is running in {self.directory}; stop it, or choose another --dir")

    def _tls_flags(self) -> list[str]:
        return [f"--tls-cert-file={self.directory}/tls.crt", f"--tls-private-key-file={self.directory}/tls.key"]

    def _backend_command(self) -> list[object]:
        if not self.kcp:
            binaries = (find_binary("etcd"), find_binary("kube-apiserver"))
            return [
                sys.executable,
                "-m",
                "vwgate.sandbox.standin",
                self.directory,
                self.gateway,
                *binaries,
                *self._ports[1:],
            ]
        return [
            *(self.kcp, "start", "--bind-address=127.0.0.1", f"--secure-port={self._ports[1]}", *self._tls_flags()),
            f"--root-directory={self.directory}/data",
            f"--embedded-etcd-client-port={free_port()}",
            f"--embedded-etcd-peer-port={free_port()}",
            f"--token-auth-file={self.directory}/tokens.csv",
            f"--shard-virtual-workspace-url={self.gateway}",
            f"--shard-virtual-workspace-ca-file={self.ca}",
        ]


_OWN_FILES = (
    "data",
    "ca.crt",
    "tls.crt",
    "tls.key",
    "tokens.csv",
    "admin.kubeconfig",
    "gateway.kubeconfig",
    "sandbox.json",
    "service-accounts.key",
    "backend.log",
    "gateway.log",
)


def await_child(child: Child, ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        child.require_running()
        with suppress(httpx.HTTPError):
            if ready():
                return
        time.sleep(0.1)
    raise UserError(f"{child.name} was not ready after {_START_SECONDS:.0f} s; see {child.log}")
