"""A command's connection: to the gateway if one can be found, since it reaches every shard and knows about holds."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field

import msgspec

from authz.reviews import Action
from proxy.api import kcp
from proxy.api.core import ShardAddress
from proxy.api.decoding import decode
from proxy.api.records import POLICY_BINDING
from proxy.client import pager
from proxy.client.backend import Backend, BackendError
from proxy.client.credentials import SharedCredentialSource
from proxy.client.refusals import ignoring
from proxy.reports.diagnosis import Diagnosis
from routing.apierrors import StatusError
from routing.lifecycle import Audience
from routing.operations import Operation
from routing.targets import join_path
from vwgate.endpoint import Doc, Endpoint, by_cluster_name, split_server
from vwgate.errors import UserError
from vwgate.kubeconfig import Connection, KubeconfigCredentialSource
from vwgate.locator import Location, Served, locate
from vwgate.ops.command_lines import CommandLines

_INSPECT_SECONDS = 60.0


@dataclass
class Session:
    connection: Connection
    backend: Backend  # for kcp's own API: the gateway, unless a front-proxy hides it or none was found
    url: str
    cluster: str  # the workspace that the kubeconfig leads into, if it does
    location: Location
    lines: CommandLines
    shards: list[Doc] | None = None  # None if this user may not list them
    known_identity: str = ""
    _others: dict[str, Backend] = field(default_factory=dict)
    _gateway: list[Backend | None] = field(default_factory=list)  # empty until it has been looked for

    @property
    def is_gateway(self) -> bool:
        return self.location.served is Served.EVERYTHING

    async def endpoint(self, audience: Audience) -> Endpoint:
        """The gateway's, or else kcp's own virtual workspace."""
        return Endpoint(self.location.backend, await by_cluster_name(self.backend, audience))

    def backend_at(self, url: str) -> Backend:
        """For another of kcp's addresses, with the same credential."""
        if url not in self._others:
            self._others[url] = Backend(url, SharedCredentialSource(self.backend.credentials, ShardAddress(url, url)))
        return self._others[url]

    def close(self) -> None:
        for backend in (self.location.backend, *self._others.values()):
            backend.close()

    async def gateway(self) -> Backend | None:
        """What serves /vwgate/v1. A front-proxy may send that to the gateway, and answer /livez itself."""
        if self.is_gateway:
            return self.backend
        if not self._gateway:
            candidates = dict.fromkeys((self.location.backend, self.backend))
            self._gateway = [*[backend for backend in candidates if await _serves_own_api(backend)], None]
        return self._gateway[0]

    async def require_gateway(self) -> Backend:
        if backend := await self.gateway():
            return backend
        raise UserError(f"only the gateway does this, and {self.url} is not a vwgate gateway: {self.gateway_advice}")

    @property
    def gateway_advice(self) -> str:
        """What to do if `gateway` finds none."""
        return self.location.advice or (
            f"{self.location.url} does not send /vwgate/v1/ to the gateway; add that path to the front-proxy's mapping "
            "file, or pass the gateway's URL with --server and its CA with --certificate-authority"
        )

    async def inspect(self, operation: Operation, workspace: str = "") -> bytes | None:
        """The answer of one of the gateway's read-only routes. None if none is served to this user."""
        backend = await self.gateway()
        try:
            return await backend.call("GET", operation.target(workspace), timeout=_INSPECT_SECONDS) if backend else None
        except BackendError as error:
            if error.code in (403, 404) and not error.names(workspace):
                return None
            raise

    async def diagnosis(self, workspace: str) -> Diagnosis | None:
        answer = await self.inspect(Operation.WHY, workspace)
        return decode(answer, Diagnosis) if answer else None

    async def has_policies(self) -> bool:
        with ignoring(404):
            return bool(await self.backend.call("GET", kcp.POLICY_BINDINGS + join_path(POLICY_BINDING)))
        return False

    def shard_places(self) -> dict[str, tuple[Backend, str]]:
        """How to reach each shard's wildcard, by its name. Without a gateway, that is at the shard itself."""
        shards = {shard["metadata"]["name"]: shard["spec"]["baseURL"] for shard in self.shards or ()}
        if len(shards) <= 1:
            return dict.fromkeys(shards or [kcp.ROOT], (self.backend, ""))
        if self.is_gateway:
            return {name: (self.backend, join_path("shards", name)) for name in shards}
        return {name: (self.backend_at(url), "") for name, url in shards.items()}

    @property
    def root_shard(self) -> Backend:
        """For what only system:masters may read there. A front-proxy does not route to system:shard."""
        return self.shard_places().get(kcp.ROOT, (self.backend, ""))[0]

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
            with ignoring(403, 404):
                types += await pager.items(self.backend, kcp.tenancy_path(cluster, "workspacetypes"), dict)
        return types

    async def allows(self, cluster: str, action: Action) -> bool:
        status = await self.review(cluster, "authorization.k8s.io", "SelfSubjectAccessReview", action.attributes())
        return status.get("allowed") is True

    async def review(self, cluster: str, group: str, kind: str, spec: Doc) -> Doc:
        """The status of a review about this user. It is empty if the user has no access to the workspace."""
        path, review = kcp.review(cluster, group, kind, spec)
        with ignoring(403, 404):
            return dict(msgspec.json.decode(await self.backend.call("POST", path, review, repeatable=True))["status"])
        return {}


async def _serves_own_api(backend: Backend) -> bool:
    try:
        await backend.call("GET", join_path("vwgate", "v1", "none"))
    except StatusError as error:
        return isinstance(error, BackendError) and error.from_gateway
    return False


@asynccontextmanager
async def open_session(connection: Connection, audience: Audience | None = None) -> AsyncIterator[Session]:
    """The type of `audience` is one more place in which to look for the gateway's URL."""
    own_url, cluster = split_server(connection.load().server)
    with closing(Backend(own_url, KubeconfigCredentialSource(connection, own_url))) as home:
        location = await locate(home, own_url, [audience] if audience else [], direct=True)
        backend, url = (location.backend, location.url) if location.served is Served.EVERYTHING else (home, own_url)
        server_name = (await backend.credentials.current()).server_name
        lines = CommandLines(connection, url, server_name, sees_holds=location.served is not Served.NOTHING)
        with closing(Session(connection, backend, url, cluster, location, lines)) as session:
            not_impersonated = ""
            try:
                session.shards = await pager.items(backend, kcp.SHARDS, dict)
            except BackendError as error:
                if error.code == 401:
                    raise UserError(
                        f"{url} does not accept this credential; log in again, or check --context. If only one "
                        "workspace authenticates this user, pass the gateway's URL with --server, and the --token of a "
                        "ServiceAccount in that workspace"
                    ) from None
                if error.code == 403 and "impersonat" in error.message:
                    not_impersonated = error.message
            try:
                yield session
            except UserError as error:
                # Commands take a 403 for a right that the user lacks, and a tenant may impersonate elsewhere.
                if not_impersonated:
                    error.args = (f"{error}. In root, the impersonation itself was refused: {not_impersonated}",)
                raise
