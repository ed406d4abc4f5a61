"""The processes: one etcd, and the kube-apiservers that share it, each under a prefix of its own."""

import asyncio
import csv
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import aiohttp

from vwgate.sandbox.files import serving_flags
from vwgate.sandbox.processes import Child, free_port
from vwgate.sandbox.standin.rest import ApiError, RestClient

# About the APIs that kcp has. Leaving out the rest also shortens the start.
_APIS = (
    "api/v1",
    "admissionregistration.k8s.io/v1",
    "apiextensions.k8s.io/v1",
    "apiregistration.k8s.io/v1",
    "authentication.k8s.io/v1",
    "authorization.k8s.io/v1",
    "coordination.k8s.io/v1",
    "rbac.authorization.k8s.io/v1",
    "discovery.k8s.io/v1",  # kube-apiserver does not become ready without these two
    "networking.k8s.io/v1",
)
_UNUSED_PLUGINS = "DefaultStorageClass,PersistentVolumeClaimResize,Priority,RuntimeClass,ServiceAccount"


class KubeApiServer(RestClient):
    """A running kube-apiserver, called as system:masters."""

    def __init__(self, child: Child, session: aiohttp.ClientSession, url: str, token: str) -> None:
        super().__init__(session, url, token)
        self.child = child

    async def until(self, condition: Callable[[], Awaitable[object]]) -> None:
        while True:
            self.child.require_running()
            with suppress(ApiError):
                if await condition():
                    return
            await asyncio.sleep(0.05)

    async def until_served(self, path: str) -> None:
        async def served() -> bool:
            return await self.find(path) is not None

        await self.until(served)


class ControlPlane:
    def __init__(self, folder: Path, etcd: str, apiserver: str, session: aiohttp.ClientSession) -> None:
        self.folder = folder
        with (folder / "tokens.csv").open() as file:
            self._token = next(row[0] for row in csv.reader(file) if row[1] == "shard-admin")
        self._apiserver = apiserver
        self._session = session
        self._etcd_url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        command = (
            *(etcd, f"--data-dir={folder}/data/etcd", "--unsafe-no-fsync", "--logger=zap"),
            *(f"--listen-client-urls={self._etcd_url}", f"--advertise-client-urls={self._etcd_url}"),
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        self._children = [Child("etcd", command, folder / "data")]

    async def start(self, name: str, *flags: str, go_gc: int = 100) -> KubeApiServer:
        """A server with the name of an earlier one has that one's objects."""
        folder, port = self.folder, free_port()
        command = (
            *("env", f"GOGC={go_gc}", self._apiserver, *serving_flags(folder, port), "--advertise-address=127.0.0.1"),
            *(f"--etcd-servers={self._etcd_url}", f"--etcd-prefix=/{name}"),
            *(f"--token-auth-file={folder}/tokens.csv", "--authorization-mode=RBAC"),
            f"--service-account-key-file={folder}/service-accounts.key",
            f"--service-account-signing-key-file={folder}/service-accounts.key",
            "--service-account-issuer=https://kcp.default.svc",
            "--runtime-config=api/all=false," + ",".join(f"{api}=true" for api in _APIS),
            *("--endpoint-reconciler-type=none", "--enable-priority-and-fairness=false", "--profiling=false"),
            f"--disable-admission-plugins={_UNUSED_PLUGINS}",
            *("--service-cluster-ip-range=10.0.0.0/24", *flags),
        )
        self._children.append(child := Child(name, command, folder / "data"))
        server = KubeApiServer(child, self._session, f"https://127.0.0.1:{port}", self._token)
        await server.until_served("/readyz")
        return server

    def stop(self, server: KubeApiServer) -> None:
        self._children.remove(server.child)
        server.child.stop()

    async def restart_crashed(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            for child in self._children:
                if not child.running:
                    child.stop()
                    child.start()

    def close(self) -> None:
        for child in reversed(self._children):
            child.stop()
