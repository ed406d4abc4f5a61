"""Starts a backend and a gateway in one folder, and stops them again."""

import json
import os
import shutil
import ssl
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

import httpx

from proxy.api import kcp as paths
from routing.lifecycle import TERMINATING
from vwgate.errors import UserError
from vwgate.sandbox.admin import Admin
from vwgate.sandbox.binaries import find_binary
from vwgate.sandbox.files import serving_flags, write_credentials, write_kubeconfig, write_private
from vwgate.sandbox.processes import Child, free_port
from vwgate.sandbox.sharded_kcp import CACHE_SERVER, FRONT_PROXY, ShardedKcp

_MARKER = ".vwgate-sandbox"
_START_SECONDS = 180.0


class Sandbox:
    """Use it in a `with` block. Without `kcp` or VWGATE_KCP, the backend is the stand-in.

    `children` has the processes. "gateway" is the gateway, and "backend" the stand-in or kcp's root shard. A real kcp
    with several shards adds "shard-1" and so on, "cache-server" and "front-proxy".
    """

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
        self._ports = [free_port() for _ in range(shards + 1)]
        self.gateway, *self.shards = (f"https://127.0.0.1:{port}" for port in self._ports)
        self.shard_names = ["root", *(f"shard-{number}" for number in range(1, shards))]
        self._sharded: ShardedKcp | None = None
        if self.kcp and shards > 1:
            urls = dict(zip(self.shard_names, self.shards, strict=True))
            self._sharded = ShardedKcp(self.kcp, self.directory, urls, self.gateway)
        self.front_proxy = self._sharded.front_proxy if self._sharded else None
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
            self._start_backend()
            self.await_backend()
            self._start("gateway", [*self.serve_command(), *self._serve_flags])
            self.await_gateway()
        except BaseException:
            self.__exit__()
            raise
        facts: dict[str, object] = {
            "gateway": self.gateway,
            "shards": self.shards,
            "ca": str(self.ca),
            "tokens": self.tokens,
        }
        if self.front_proxy:
            facts["front_proxy"] = self.front_proxy
        write_private(unfinished := self.directory / "sandbox.json.new", json.dumps(facts, indent=2) + "\n")
        unfinished.replace(self.directory / "sandbox.json")  # scripts wait for this file, so it appears whole
        return self

    def __exit__(self, *_: object) -> None:
        if self.children:
            self.admin.client.close()
            (self.directory / "sandbox.json").unlink(missing_ok=True)
        of_kcp = {"backend", CACHE_SERVER, FRONT_PROXY, *self.shard_names[1:]} if self.kcp else set()
        for name, child in reversed(self.children.items()):
            child.stop(grace=0 if name in of_kcp else 10)  # kcp drains for a minute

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
            *serving_flags(self.directory, port or self._ports[0]),
            *(self._sharded.requestheader_flags() if self._sharded else ()),
        ]

    def await_gateway(self) -> None:
        with self.client("shard-admin") as client:
            await_child(self.children["gateway"], lambda: client.get("/readyz").is_success)

    def await_backend(self) -> None:
        """Waits until every shard serves, also after a test has stopped and started one."""
        self._await_root_shard()
        if not self._sharded:
            return
        for name, url in zip(self.shard_names[1:], self.shards[1:], strict=True):
            with self.client("shard-admin", url) as client:
                await_child(self.children[name], partial(_answers, client, "/readyz"))
        with self.client("admin", self.front_proxy) as client:
            registered = (f"{paths.SHARDS}/{name}" for name in self.shard_names)
            await_child(self.children[FRONT_PROXY], partial(_answers, client, "/readyz", *registered))

    def virtual_url(self, terminator: str) -> str:
        return f"{self.gateway}/services/{TERMINATING.service}/{terminator}"

    def _prepare(self) -> None:
        folder = self.directory
        folder.mkdir(parents=True, exist_ok=True)
        others = [CACHE_SERVER, FRONT_PROXY, *self.shard_names[1:]] if self._sharded else []
        logs = [f"{name}.log" for name in ("backend", "gateway", *others)]
        if (folder / _MARKER).exists():
            self._refuse_if_running()
            shutil.rmtree(folder / "data", ignore_errors=True)
            for name in ("sandbox.json", *logs):
                (folder / name).unlink(missing_ok=True)
        elif taken := [name for name in (*_OWN_FILES, *logs) if (folder / name).exists()]:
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

    def _start(self, name: str, command: Sequence[object]) -> None:
        self.children[name] = Child(name, command, self.directory)

    def _start_backend(self) -> None:
        if self._sharded:
            self._start_shards(self._sharded)
        elif self.kcp:
            alone = (f"--root-directory={self.directory}/data", f"--shard-virtual-workspace-url={self.gateway}")
            self._start("backend", [*self._kcp_command(self._ports[1]), *alone])
        else:
            programs = (find_binary("etcd"), find_binary("kube-apiserver"))
            arguments = (self.directory, self.gateway, *programs, *self._ports[1:])
            self._start("backend", [sys.executable, "-m", "vwgate.sandbox.standin", *arguments])

    def _start_shards(self, sharded: ShardedKcp) -> None:
        sharded.write_files()
        self._start(CACHE_SERVER, sharded.cache_server_command())
        self._start("backend", [*self._kcp_command(self._ports[1]), *sharded.shard_flags("root")])
        self._await_root_shard()  # the others read its API identities as they start, and back off if they cannot
        self._start(FRONT_PROXY, sharded.front_proxy_command())
        for name, port in zip(self.shard_names[1:], self._ports[2:], strict=True):
            self._start(name, [*self._kcp_command(port), *sharded.shard_flags(name)])

    def _await_root_shard(self) -> None:
        def ready() -> bool:
            if self._sharded:
                self.children[CACHE_SERVER].require_running()
            universal = paths.tenancy_path(paths.ROOT, "workspacetypes", "universal")
            return _answers(client, "/readyz", f"{paths.SHARDS}/root", universal, paths.CORE_SCHEMA)

        with self.client("shard-admin", self.shards[0]) as client:
            await_child(self.children["backend"], ready)

    def _kcp_command(self, port: int) -> list[str]:
        return [
            *(self.kcp, "start", *serving_flags(self.directory, port)),
            f"--embedded-etcd-client-port={free_port()}",
            f"--embedded-etcd-peer-port={free_port()}",
            f"--token-auth-file={self.directory}/tokens.csv",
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
)


def _answers(client: httpx.Client, *targets: str) -> bool:
    return all(client.get(target).is_success for target in targets)


def await_child(child: Child, ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        child.require_running()
        with suppress(httpx.HTTPError):
            if ready():
                return
        time.sleep(0.1)
    raise UserError(f"{child.name} was not ready after {_START_SECONDS:.0f} s; see {child.log}")
