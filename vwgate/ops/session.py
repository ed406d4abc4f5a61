"""A command's connection: to the gateway if one can be found, since it reaches every shard and knows about holds."""

import asyncio
import re
import shlex
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import msgspec

from proxy.api import kcp
from proxy.api.core import ShardAddress
from proxy.api.records import POLICY_BINDING
from proxy.client import pager
from proxy.client.backend import Backend, BackendError, is_from_gateway
from proxy.client.credentials import SharedCredentialSource
from routing.apierrors import StatusError, excerpt
from routing.route import is_cluster
from routing.targets import join_path
from vwgate.endpoint import Doc, split_server
from vwgate.errors import UserError
from vwgate.kubeconfig import Connection, KubeconfigCredentialSource

_INSPECT_SECONDS = 60.0


@dataclass
class Session:
    connection: Connection
    backend: Backend
    url: str
    cluster: str  # the workspace that the kubeconfig leads into, if it does
    is_gateway: bool
    shards: list[Doc] | None  # None if this user may not list them
    known_identity: str = ""
    gateway_problem: str = ""  # why the gateway that kcp publishes is not used
    _others: dict[str, Backend] = field(default_factory=dict)
    _gateway: list[Backend | None] = field(default_factory=list)  # empty until it has been looked for

    def backend_at(self, url: str) -> Backend:
        """For another of kcp's addresses, with the same credential."""
        if url not in self._others:
            self._others[url] = Backend(url, SharedCredentialSource(self.backend.credentials, ShardAddress(url, url)))
        return self._others[url]

    def close(self) -> None:
        for backend in (self.backend, *self._others.values()):
            backend.close()

    async def gateway(self) -> Backend | None:
        """What serves /vwgate/v1. A front-proxy may send that to the gateway, and answer /livez itself."""
        if self.is_gateway:
            return self.backend
        if not self._gateway:
            published = published_base(self.shards[0]) if self.shards and not self.gateway_problem else ""
            candidates = [self.backend, *([self.backend_at(published)] if published not in ("", self.url) else ())]
            self._gateway = [*[backend for backend in candidates if await _serves_own_api(backend)], None]
        return self._gateway[0]

    async def require_gateway(self) -> Backend:
        if backend := await self.gateway():
            return backend
        remedy = self.gateway_problem or (
            "pass the gateway's URL with --server and its CA with --certificate-authority, or map /vwgate/v1/ to it "
            "in the front-proxy"
        )
        raise UserError(f"{self.url} is not a vwgate gateway, and only the gateway does this; {remedy}")

    async def inspect(self, *segments: str) -> bytes | None:
        """The answer of one of the gateway's read-only routes. None if none is served to this user."""
        backend = await self.gateway()
        try:
            target = join_path("vwgate", "v1", *segments)
            return await backend.call("GET", target, timeout=_INSPECT_SECONDS) if backend else None
        except BackendError as error:
            if error.code in (403, 404) and not error.names(segments[-1]):
                return None
            raise

    async def has_policies(self) -> bool:
        try:
            await self.backend.call("GET", kcp.POLICY_BINDINGS + join_path(POLICY_BINDING))
        except BackendError as error:
            if error.code == 404:
                return False
            raise
        return True

    def shard_places(self) -> dict[str, tuple[Backend, str]]:
        """How to reach each shard's wildcard, by its name. Without a gateway, that is at the shard itself."""
        shards = {shard["metadata"]["name"]: shard["spec"]["baseURL"] for shard in self.shards or ()}
        if len(shards) <= 1:
            return dict.fromkeys(shards or [kcp.ROOT], (self.backend, ""))
        if self.is_gateway:
            return {name: (self.backend, join_path("shards", name)) for name in shards}
        return {name: (self.backend_at(url), "") for name, url in shards.items()}

    async def identity(self) -> str:
        self.known_identity = self.known_identity or await pager.tenancy_identity(self.backend)
        return self.known_identity

    async def everywhere(self, backend: Backend, prefix: str, resource: str) -> list[bytes]:
        """One shard's Workspaces or WorkspaceTypes, which only system:masters may list."""
        path = prefix + kcp.tenancy_path("*", resource + await self.identity())
        return [bytes(raw) for raw in await pager.items(backend, path, msgspec.Raw)]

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


async def _serves_own_api(backend: Backend) -> bool:
    try:
        await backend.call("GET", join_path("vwgate", "v1", "none"))
    except StatusError as error:
        return isinstance(error, BackendError) and error.from_gateway
    return False


def published_base(shard: Doc) -> str:
    return re.sub(r"/shards/[^/]+\Z", "", shard["spec"].get("virtualWorkspaceURL", "").rstrip("/"))


@asynccontextmanager
async def open_session(connection: Connection) -> AsyncIterator[Session]:
    url, cluster = split_server(connection.load().server)
    credentials = KubeconfigCredentialSource(connection, url)
    await credentials.current()  # loading it can be slow, and that must not count against the first request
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
        session.close()


async def _prefer_gateway(session: Session, published: str) -> None:
    candidate = Backend(
        published, SharedCredentialSource(session.backend.credentials, ShardAddress("gateway", published))
    )
    try:
        if published != session.url and await is_gateway(candidate):
            await candidate.call("GET", kcp.SHARDS)  # it may not accept this kind of credential
            session.backend, session.url, session.is_gateway = candidate, published, True
    except StatusError as error:
        if published not in (shard["spec"]["baseURL"].rstrip("/") for shard in session.shards or ()):
            session.gateway_problem = _gateway_problem(published, error)
    finally:
        if session.backend is not candidate:
            candidate.close()


def _gateway_problem(published: str, error: StatusError) -> str:
    if isinstance(error.__cause__, ssl.SSLError):
        cause = f"its certificate is not trusted here ({error.__cause__})"
        remedy = f"pass --server {published} with its CA in --certificate-authority"
    elif error.code == 401:
        cause, remedy = "it does not accept this credential", "use a token, or give the gateway --client-ca-file"
    else:
        cause = f"it does not answer ({error.message.removesuffix('; try again shortly')})"
        remedy = "start it, or pass an address that reaches it with --server"
    return f"kcp publishes the gateway at {published}, but {cause}; {remedy}"
