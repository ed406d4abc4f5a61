"""A client's side of a virtual endpoint. It asks nothing that kcp's own virtual workspace cannot answer."""

import asyncio
import random
import re
from collections.abc import AsyncIterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urlencode

import msgspec
import structlog

from authz.patches import MERGE
from authz.status_rule import release
from proxy.api import kcp
from proxy.client.backend import Backend, BackendError, refusal
from proxy.client.reflector import batches
from routing.apierrors import StatusError, excerpt
from routing.lifecycle import LIFECYCLES, TERMINATING, Audience, Lifecycle
from routing.route import is_cluster, is_entry
from vwgate.errors import UserError

Doc = dict[str, Any]

_WATCH_SECONDS = 60
_SERVICES = "|".join(lifecycle.service for lifecycle in LIFECYCLES)
_SERVER = re.compile(rf"(?P<base>.*?)(?:/services/(?:{_SERVICES})/[^/]+)?(?:/clusters/(?P<cluster>[^/]+))?")

log = structlog.get_logger()


class Server(NamedTuple):
    base: str
    cluster: str  # the one that the URL leads into, if it does


def split_server(url: str) -> Server:
    """A kubeconfig's server may be bare, lead into a workspace, or be a virtual endpoint. All share one base."""
    found = _SERVER.fullmatch(url)
    assert found is not None
    cluster = unquote(found["cluster"] or "")
    return Server(found["base"], cluster if is_cluster(cluster) else "")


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
    try:
        cluster = cluster_of(await backend.read(kcp.cluster_path(audience.type_cluster)))
    except BackendError as error:
        raise UserError(
            f'{audience} has a path where kcp has a cluster name, and "{audience.type_cluster}" cannot be looked up '
            f"({error.message}); use the name that ends the URLs in the WorkspaceType's status.virtualWorkspaces"
        ) from None
    return audience._replace(name=f"{cluster}:{audience.type_name}")


class Endpoint:
    def __init__(self, backend: Backend, audience: Audience) -> None:
        self.audience = audience
        self._backend = backend
        self._all = audience.prefix + kcp.ALL_CLUSTERS

    def waits(self, document: Doc) -> bool:
        """kcp's own virtual workspace goes by labels, which trail the status, so its word is checked."""
        lifecycle, status = self.audience.lifecycle, document.get("status") or {}
        due = (
            document["metadata"].get("deletionTimestamp")
            if lifecycle is TERMINATING
            else status.get("phase") == lifecycle.phase
        )
        return bool(due) and self.audience.name in (status.get(lifecycle.field) or ())

    async def listed(self) -> tuple[list[Doc], str]:
        answer = await self._backend.read(self._all)
        return [item for item in answer["items"] or () if self.waits(item)], answer["metadata"]["resourceVersion"]

    async def changes(self, version: str) -> AsyncIterator[tuple[str, Doc]]:
        """The events after `version`, across broken connections. It ends when only a new list can go on."""
        while True:
            query = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_SECONDS}
            try:
                with await self._backend.stream(
                    f"{self._all}?{urlencode(query | {'resourceVersion': version})}"
                ) as response:
                    lines = aiter(batches(response))
                    while (batch := await asyncio.wait_for(anext(lines, None), _WATCH_SECONDS + 5)) is not None:
                        for event in map(msgspec.json.decode, batch):
                            if event["type"] == "ERROR":
                                raise refusal(event["object"].get("code", 500), msgspec.json.encode(event["object"]))
                            version = event["object"]["metadata"]["resourceVersion"]
                            yield event["type"], event["object"]
            except (StatusError, OSError) as error:
                if isinstance(error, BackendError) and error.code not in (429, 503):
                    return
                log.warning("the watch broke; resuming", error=str(error))
                await asyncio.sleep(1)
            await asyncio.sleep(0.05)

    async def get(self, cluster: str) -> Doc | None:
        """The cluster as it is now, if it waits."""
        try:
            document: Doc = await self._backend.read(self.audience.prefix + kcp.cluster_path(cluster))
        except BackendError as error:
            if error.code == 404:
                return None
            raise
        return document if self.waits(document) else None

    async def release(self, cluster: str, *, dry_run: bool = False) -> None:
        target = self.audience.prefix + kcp.cluster_path(cluster, "status") + "?dryRun=All" * dry_run
        while document := await self.get(cluster):
            version = {"resourceVersion": document["metadata"]["resourceVersion"]}
            try:
                patch = {"metadata": version, "status": release(document, self.audience)}
                await self._backend.call("PATCH", target, patch, content_type=MERGE)
                return
            except BackendError as error:
                if error.code != 409:
                    raise
            await asyncio.sleep(random.uniform(0, 0.05))
