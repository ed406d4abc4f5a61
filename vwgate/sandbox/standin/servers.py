"""etcd, and the kube-apiservers on it: one for each shard's LogicalClusters, and one for each workspace entered."""

import asyncio
import csv
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from proxy.client.backend import Backend, BackendError
from proxy.client.credentials import Credential
from routing.apierrors import StatusError
from vwgate.sandbox.processes import Child, free_port
from vwgate.sandbox.standin.manifests import Doc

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


class FixedCredentials:
    def __init__(self, credential: Credential) -> None:
        self.credential = credential

    async def current(self) -> Credential:
        return self.credential

    def refused(self) -> None:
        """There is no other to read."""


class Server(Backend):
    def __init__(self, child: Child, credential: Credential) -> None:
        super().__init__(child.name, FixedCredentials(credential))
        self.child = child
        self.url = credential.url

    async def create(self, path: str, document: Doc) -> None:
        try:
            await self.call("POST", path, document)
        except BackendError as error:
            if error.code != 409:
                raise

    async def until(self, condition: Callable[[], Awaitable[object]]) -> None:
        while True:
            self.child.require_running()
            with suppress(StatusError):
                if await condition():
                    return
            await asyncio.sleep(0.05)


class Servers:
    def __init__(self, folder: Path, etcd: str, apiserver: str) -> None:
        self.folder = folder
        self.tls = ssl.create_default_context(cafile=folder / "ca.crt")
        with (folder / "tokens.csv").open() as file:
            self._token = next(row[0] for row in csv.reader(file) if row[1] == "shard-admin")
        self._apiserver = apiserver
        self._etcd_url, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        command = (
            *(etcd, f"--data-dir={folder}/data/etcd", "--unsafe-no-fsync", "--logger=zap"),
            *(f"--listen-client-urls={self._etcd_url}", f"--advertise-client-urls={self._etcd_url}"),
            *(
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster=default={peer}",
            ),
        )
        self._children = [Child("etcd", command, folder / "data")]

    async def start(self, name: str, *flags: str) -> Server:
        folder, port = self.folder, free_port()
        command = (
            *(self._apiserver, "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
            *(f"--etcd-servers={self._etcd_url}", f"--etcd-prefix=/{name}"),
            *(f"--tls-cert-file={folder}/tls.crt", f"--tls-private-key-file={folder}/tls.key"),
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
        server = Server(child, Credential(f"https://127.0.0.1:{port}", self.tls, f"Bearer {self._token}"))
        await server.until(lambda: server.call("GET", "/readyz"))
        return server

    def stop(self, server: Server) -> None:
        self._children.remove(server.child)
        server.child.stop()
        server.close()

    async def restart_the_dead(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            for child in self._children:
                if not child.running:
                    child.stop()
                    child.start()

    def close(self) -> None:
        for child in reversed(self._children):
            child.stop()
