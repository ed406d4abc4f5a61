"""A command's connection: to the gateway if one can be found, since it reaches every shard and knows about holds."""

import asyncio
import re
import shlex
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import msgspec

from proxy.api import kcp
from proxy.api.core import ShardAddress
from proxy.api.tenancy import WorkspaceInfo, parse_workspace
from proxy.client import pager
from proxy.client.backend import Backend, BackendError, is_from_gateway
from proxy.client.credentials import SharedCredentialSource
from routing.apierrors import StatusError, excerpt
from routing.route import is_cluster
from routing.targets import join_path
from vwgate.endpoint import Doc, split_server
from vwgate.errors import UserError
from vwgate.kubeconfig import Connection, KubeconfigCredentialSource


@dataclass
class Session:
    connection: Connection
    backend: Backend
    url: str
    cluster: str  # the workspace that the kubeconfig leads into, if it does
    is_gateway: bool
    shards: list[Doc] | None  # None if this user may not list them
    known_identity: str = ""

    def require_gateway(self) -> None:
        if not self.is_gateway:
            raise UserError(
                f"{self.url} is not a vwgate gateway, and only the gateway does this; pass its URL with --server, and "
                "its CA with --certificate-authority"
            )

    def shard_prefixes(self) -> dict[str, str]:
        """How to reach each shard's wildcard, by the shard's name."""
        names = [shard["metadata"]["name"] for shard in self.shards or ()]
        if len(names) <= 1:
            return dict.fromkeys(names or [kcp.ROOT], "")
        if not self.is_gateway:
            raise UserError(f"only the gateway reaches all {len(names)} shards; pass its URL with --server")
        return {name: join_path("shards", name) for name in names}

    async def identity(self) -> str:
        self.known_identity = self.known_identity or await pager.tenancy_identity(self.backend)
        return self.known_identity

    async def everywhere(self, prefix: str, resource: str, **query: str) -> list[bytes]:
        """One shard's Workspaces or WorkspaceTypes, which only system:masters may list."""
        path = prefix + kcp.tenancy_path("*", resource + await self.identity())
        return [bytes(raw) for raw in await pager.items(self.backend, path, msgspec.Raw, **query)]

    async def workspaces(self, prefix: str, **query: str) -> list[WorkspaceInfo]:
        return [*map(parse_workspace, await self.everywhere(prefix, "workspaces", **query))]

    async def nearby_types(self) -> list[Doc]:
        """The WorkspaceTypes of root and of the current workspace, as far as this user may list them."""
        types: list[Doc] = []
        for cluster in dict.fromkeys((kcp.ROOT, self.cluster or kcp.ROOT)):
            try:
                types += await pager.items(self.backend, kcp.tenancy_path(cluster, "workspacetypes"), dict)
            except BackendError as error:
                if error.code not in (403, 404):
                    raise
        return types

    async def review(self, cluster: str, group: str, kind: str, spec: Doc) -> Doc:
        """The status of a review about this user. It is empty if the user has no access to the workspace."""
        path, review = kcp.review(cluster, group, kind, spec)
        try:
            return dict(msgspec.json.decode(await self.backend.call("POST", path, review))["status"])
        except BackendError as error:
            if error.code in (403, 404):
                return {}
            raise

    def kubectl(self, cluster: str, *words: str) -> str:
        return self._command("kubectl", words, server=f"{self.url}/clusters/{cluster}")

    def vwgate(self, *words: str) -> str:
        return self._command("vwgate", words, server=self.connection.server)

    def _command(self, program: str, words: tuple[str, ...], server: str | None) -> str:
        """A command line to paste, with this one's connection flags. A --token is never repeated."""
        flags = {
            "--kubeconfig": self.connection.kubeconfig,
            "--context": self.connection.context,
            "--certificate-authority": self.connection.certificate_authority,
            "--server": server,
        }
        return shlex.join([program, *words, *(f"{flag}={value}" for flag, value in flags.items() if value)])


def check_workspace(text: str) -> str:
    """kubectl's workspace plugin writes an absolute path with a colon in front."""
    if not is_cluster(name := text.removeprefix(":")):
        raise UserError(f"{excerpt(text)} is no workspace; give a path such as root:org:team, or a cluster name")
    return name


async def is_gateway(backend: Backend) -> bool:
    try:
        async with asyncio.timeout(10):
            with await backend.stream("/livez") as response:
                return is_from_gateway(response)
    except BackendError:
        return False
    except OSError as error:
        raise backend.unreachable(error) from None


def published_base(shard: Doc) -> str:
    return re.sub(r"/shards/[^/]+\Z", "", shard["spec"].get("virtualWorkspaceURL", "").rstrip("/"))


@asynccontextmanager
async def open_session(connection: Connection) -> AsyncIterator[Session]:
    url, cluster = split_server(connection.load().server)
    credentials = KubeconfigCredentialSource(connection, url)
    backend = Backend(url, credentials)
    session = Session(connection, backend, url, cluster, await is_gateway(backend), None)
    try:
        try:
            session.shards = await pager.items(backend, kcp.SHARDS, dict)
        except BackendError as error:
            if error.code == 401:
                raise UserError(f"{url} does not accept this credential; log in again, or check --context") from None
        if not session.is_gateway and session.shards:
            await _prefer_gateway(session, published_base(session.shards[0]))
        yield session
    finally:
        backend.close()
        session.backend.close()


async def _prefer_gateway(session: Session, published: str) -> None:
    candidate = Backend(
        published, SharedCredentialSource(session.backend.credentials, ShardAddress("gateway", published))
    )
    try:
        if published != session.url and await is_gateway(candidate):
            await candidate.call("GET", kcp.SHARDS)  # it may not accept this kind of credential
            session.backend, session.url, session.is_gateway = candidate, published, True
    except StatusError:
        candidate.close()
