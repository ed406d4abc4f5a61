"""kcp's paths and names, and reading its lists."""

import hashlib
from collections.abc import AsyncIterator
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import msgspec

from proxy.backend import Backend, BackendError
from routing.errors import unavailable
from routing.targets import join_path

ROOT = "root"
CLUSTER_ANNOTATION = "kcp.io/cluster"
PATH_ANNOTATION = "kcp.io/path"
SHARD_ANNOTATION = "core.kcp.io/shard"
MIGRATING_ANNOTATION = "internal.kcp.io/migrating"
BUILT_IN_INITIALIZERS = frozenset({"root:universal", "system:apibindings"})  # kcp is their controller

CORE = ("apis", "core.kcp.io", "v1alpha1")
TENANCY = ("apis", "tenancy.kcp.io", "v1alpha1")
METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

ALL_CLUSTERS = join_path("clusters", "*", *CORE, "logicalclusters")
SHARDS = join_path("clusters", ROOT, *CORE, "shards")
CORE_SCHEMA = join_path("clusters", ROOT, "openapi", "v3", *CORE)

_PAGE_SECONDS = 60.0

T = TypeVar("T")


def prefix_of(cluster: str) -> str:
    """The empty name stands for a plain Kubernetes cluster."""
    return join_path("clusters", cluster) if cluster else ""


def cluster_path(cluster: str, *subresource: str) -> str:
    return join_path("clusters", cluster, *CORE, "logicalclusters", "cluster", *subresource)


def review(cluster: str, group: str, kind: str, spec: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The path and the body of a review's POST."""
    path = prefix_of(cluster) + join_path("apis", group, "v1", f"{kind.lower()}s")
    return path, {"apiVersion": f"{group}/v1", "kind": kind} | ({"spec": spec} if spec else {})


def tenancy_path(cluster: str, resource: str, *rest: str) -> str:
    return join_path("clusters", cluster, *TENANCY, resource, *rest)


def is_name(cluster: str) -> bool:
    """Whether this is a cluster's name, as opposed to a readable path."""
    return ":" not in cluster or cluster.startswith("system:")


def home_cluster(user: str) -> str:
    """The cluster that the path `user:<name>` stands for: eight bytes of a hash, in base 36."""
    digest = hashlib.sha224(user.encode()).digest()[:8]
    number, digits = int.from_bytes(digest), ""
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return "0" * (len(digest) - len(digest.lstrip(b"\0"))) + digits


async def tenancy_identity(root: Backend) -> str:
    """The suffix that a wildcard list of Workspaces or WorkspaceTypes needs. It keeps out tenants' look-alike APIs."""
    export = await root.read(join_path("clusters", ROOT, "apis", "apis.kcp.io", "v1alpha1", "apiexports", TENANCY[1]))
    if identity := export.get("status", {}).get("identityHash"):
        return f":{identity}"
    raise BackendError(503, "APIExport tenancy.kcp.io has no identity yet; wait until kcp is ready")


class Meta(msgspec.Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = "0"
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    annotations: dict[str, str] = {}
    labels: dict[str, str] = {}
    finalizers: tuple[str, ...] = ()

    @property
    def cluster(self) -> str:
        return self.annotations.get(CLUSTER_ANNOTATION, "")

    @property
    def version(self) -> int:
        return int(self.resource_version)


class Object(msgspec.Struct):
    metadata: Meta


class _ListMeta(msgspec.Struct, rename="camel"):
    resource_version: str = "0"
    token: str = msgspec.field(default="", name="continue")


class Page(msgspec.Struct, Generic[T]):
    metadata: _ListMeta
    items: list[T] | None = None

    @property
    def version(self) -> int:
        return int(self.metadata.resource_version)


async def pages(
    backend: Backend, path: str, item: type[T], *, accept: str = "application/json", limit: int = 500, **query: str
) -> AsyncIterator[Page[T]]:
    """A most-recent list, a page at a time, so that no one step holds much memory or the event loop for long."""
    while True:
        target = f"{path}?{urlencode({'limit': limit, **query})}"
        answer = await backend.call("GET", target, accept=accept, timeout=_PAGE_SECONDS)
        try:
            page = msgspec.json.decode(answer, type=Page[item])  # type: ignore[valid-type]
        except msgspec.DecodeError as error:
            raise unavailable(
                f"{backend.name} did not answer with a Kubernetes list ({error}); check its URL"
            ) from None
        yield page
        if not page.metadata.token:
            return
        query["continue"] = page.metadata.token


async def items(
    backend: Backend, path: str, item: type[T], *, accept: str = "application/json", **query: str
) -> list[T]:
    return [
        found
        async for page in pages(backend, path, item, accept=accept, limit=500, **query)
        for found in page.items or ()
    ]
