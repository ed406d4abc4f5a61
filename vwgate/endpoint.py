"""A client's side of a virtual endpoint. It asks nothing that kcp's own virtual workspace cannot answer."""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode

from authz.patches import MERGE
from authz.status_rule import release
from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.workspace_metadata import WorkspaceMetadata
from proxy.client.backend import Backend, BackendError
from proxy.client.backoff import Backoff
from proxy.client.refusals import ignoring
from proxy.client.retry import is_conflict, with_retries
from routing.apierrors import excerpt
from routing.lifecycle import LIFECYCLES, TERMINATING, Audience, Lifecycle
from routing.route import OWN_WORKSPACE, is_cluster, is_entry
from routing.targets import join_path
from vwgate.errors import UserError

Doc = dict[str, Any]

_RELEASE_ATTEMPTS = 12
_CONFLICT_BACKOFF = Backoff(0.02, 1.0)
_SERVICES = "|".join(lifecycle.service for lifecycle in LIFECYCLES)
_SERVER = re.compile(rf"(?P<base>.*?)(?:/services/(?:{_SERVICES})/[^/]+)?(?:/clusters/(?P<cluster>[^/]+))?", re.DOTALL)


class NotWaitingError(UserError):
    """Nothing was released, because the workspace does not wait for this entry."""


class ServerURL(NamedTuple):
    base: str
    cluster: str  # the one that the URL leads into, if it does


def split_server(url: str) -> ServerURL:
    """A kubeconfig's server may be bare, lead into a workspace, or be a virtual endpoint. All share one base."""
    found = _SERVER.fullmatch(url)
    assert found is not None
    cluster = unquote(found["cluster"] or "")
    return ServerURL(found["base"], cluster if is_cluster(cluster) else "")


def names_endpoint(url: str) -> bool:
    return url.removeprefix(split_server(url).base).startswith("/services/")


def parse_audience(lifecycle: Lifecycle, name: str) -> Audience:
    audience = Audience(lifecycle, name)
    if not (is_entry(name) and is_cluster(audience.type_cluster) and audience.type_name):
        raise UserError(f"{excerpt(name)} is no {lifecycle.role}; write it as <cluster>:<type>, such as root:archive")
    return audience


def cluster_of(document: Doc) -> str:
    return str(document["metadata"]["annotations"][kcp.CLUSTER_ANNOTATION])


async def by_cluster_name(backend: Backend, audience: Audience) -> Audience:
    """kcp writes an entry with its type's cluster name, where people write the readable path."""
    if kcp.is_name(audience.type_cluster):
        return audience
    # A controller's RBAC lets it read its type. Someone who may use the workspace may be allowed only the other.
    home, refusals = audience.type_cluster, []
    for path in (kcp.tenancy_path(home, "workspacetypes", audience.type_name), kcp.cluster_path(home)):
        try:
            return audience._replace(name=f"{cluster_of(await backend.read(path))}:{audience.type_name}")
        except BackendError as error:
            if error.is_temporary:
                raise
            refusals.append(error.message)
    raise UserError(
        f'{audience} has a path where kcp has a cluster name, and "{home}" cannot be looked up ({refusals[0]}); check '
        "the path, and apply there what vwgate kubeconfig --rbac prints, or use the name that ends the URLs in the "
        "WorkspaceType's status.virtualWorkspaces"
    )


class Endpoint:
    def __init__(self, backend: Backend, audience: Audience) -> None:
        self.audience = audience
        self.backend = backend
        self.path = audience.prefix + kcp.ALL_CLUSTERS

    def waits(self, document: Doc) -> bool:
        """Being listed is not enough: kcp's own virtual workspace selects by labels, which trail the status."""
        lifecycle, status = self.audience.lifecycle, document.get("status") or {}
        due = (
            document["metadata"].get("deletionTimestamp")
            if lifecycle is TERMINATING
            else status.get("phase") == lifecycle.phase
        )
        return bool(due) and self.audience.name in (status.get(lifecycle.field) or ())

    async def listed(self) -> list[Doc]:
        answer = await self.backend.read(self.path)
        return [item for item in answer["items"] or () if self.waits(item)]

    async def get(self, cluster: str) -> Doc | None:
        """The cluster as it is now, if it waits."""
        with ignoring(404):
            document: Doc = await self.backend.read(self.audience.prefix + kcp.cluster_path(cluster))
            return document if self.waits(document) else None
        return None

    async def workspace(self, cluster: str) -> WorkspaceMetadata:
        """Empty for an initializer, and from kcp's own virtual workspace or an earlier gateway."""
        if self.audience.lifecycle is TERMINATING:
            target = self.audience.prefix + join_path("clusters", cluster, *OWN_WORKSPACE)
            with ignoring(403, 404):
                return decode(await self.backend.call("GET", target), WorkspaceMetadata)
        return WorkspaceMetadata()

    async def release(self, cluster: str, *, dry_run: bool = False, uid: str | None = None, reason: str = "") -> None:
        """Returns only if it removed the entry. With `uid`, a new cluster of the same name is left alone."""
        query = ({"dryRun": "All"} if dry_run else {}) | ({"reason": reason} if reason else {})
        target = self.audience.prefix + kcp.cluster_path(cluster, "status") + (f"?{urlencode(query)}" if query else "")

        async def attempt() -> None:
            document = await self.get(cluster)
            if document is None or uid not in (None, document["metadata"]["uid"]):
                raise NotWaitingError(
                    f'workspace "{cluster}" no longer waits for {self.audience}, so nothing was released'
                )
            version = {"resourceVersion": document["metadata"]["resourceVersion"]}
            patch = {"metadata": version, "status": release(document, self.audience)}
            await self.backend.call("PATCH", target, patch, content_type=MERGE)

        await with_retries(attempt, is_conflict, attempts=_RELEASE_ATTEMPTS, backoff=_CONFLICT_BACKOFF)
