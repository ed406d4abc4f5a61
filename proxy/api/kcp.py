"""kcp's paths and well-known names, and the metadata that all objects share."""

import hashlib
from collections.abc import Mapping
from typing import Any

import msgspec

from routing.targets import join_path

ROOT = "root"
CLUSTER_ANNOTATION = "kcp.io/cluster"
PATH_ANNOTATION = "kcp.io/path"
SHARD_ANNOTATION = "core.kcp.io/shard"
MIGRATING_ANNOTATION = "internal.kcp.io/migrating"
CLUSTER_CHOICE_ANNOTATION = "internal.tenancy.kcp.io/cluster"  # the name that kcp chose for a Workspace's cluster
INACTIVE_ANNOTATIONS = ("core.kcp.io/inactive", "internal.kcp.io/inactive")
FROZEN_PHASE = "Unavailable"  # in which kcp refuses everyone but system:masters
INACTIVE_PHASE = "Inactive"  # in which a workspace's admin can still reach its LogicalCluster
SHARD_CLUSTER = "system:shard"  # kcp keeps one on every shard, and no tenant can reach it
BUILT_IN_INITIALIZERS = frozenset({"root:universal", "system:apibindings"})  # kcp is their controller

CORE = ("apis", "core.kcp.io", "v1alpha1")
TENANCY = ("apis", "tenancy.kcp.io", "v1alpha1")
METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
METADATA_LIST = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

ALL_CLUSTERS = join_path("clusters", "*", *CORE, "logicalclusters")
SHARDS = join_path("clusters", ROOT, *CORE, "shards")
OWN_SHARD = join_path("clusters", SHARD_CLUSTER, *CORE, "shards")
ADMIN_SHARDS = join_path("services", "admin", *CORE, "shards")
TENANCY_EXPORT = join_path("clusters", ROOT, "apis", "apis.kcp.io", "v1alpha1", "apiexports", TENANCY[1])
POLICY_BINDINGS = join_path(
    "clusters", ROOT, "apis", "admissionregistration.k8s.io", "v1", "validatingadmissionpolicybindings"
)
CORE_SCHEMA = join_path("clusters", ROOT, "openapi", "v3", *CORE)

_MAX_SHOWN_PATH = 253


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


def shown_path(annotations: Mapping[str, str]) -> str:
    """A cluster's readable path. Its tenant can put any text there, so it is only for showing, and is cut short."""
    path = annotations.get(PATH_ANNOTATION, "")
    return path if len(path) <= _MAX_SHOWN_PATH else path[:_MAX_SHOWN_PATH] + "..."


def is_name(cluster: str) -> bool:
    """Whether this is a cluster's name, as opposed to a readable path."""
    return ":" not in cluster or cluster.startswith("system:")


def split_path(path: str) -> tuple[str, list[str]]:
    """The cluster in which a readable path starts, and the names of the Workspaces that lead on from there."""
    if is_name(path):
        return path, []
    cluster, *names = path.split(":")
    return (home_cluster(names[0]), names[1:]) if cluster == "user" else (cluster, names)


def home_cluster(user: str) -> str:
    """The cluster that the path `user:<name>` stands for: eight bytes of a hash, in base 36."""
    digest = hashlib.sha224(user.encode()).digest()[:8]
    number, digits = int.from_bytes(digest), ""
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return "0" * (len(digest) - len(digest.lstrip(b"\0"))) + digits


class ClusterAnnotation(msgspec.Struct, gc=False):
    """Of an object's annotations, only the one that says where it is."""

    cluster: str = msgspec.field(default="", name=CLUSTER_ANNOTATION)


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
