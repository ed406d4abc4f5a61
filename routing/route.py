"""Parses a request's URL into a Route.

The gateway both authorizes the request and builds the backend's URL from the Route, so the two cannot disagree.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from routing.accept import Form, negotiate
from routing.apierrors import StatusError, excerpt
from routing.lifecycle import LIFECYCLES, TERMINATING, Audience
from routing.requestinfo import RequestInfo, request_info
from routing.targets import Query, ambiguous, first, join_path, parse_query, split_target

WILDCARD = "*"
OWN_WORKSPACE = ("vwgate", "v1", "workspace")  # follows a terminator's URL and a cluster
_LIFECYCLES = {lifecycle.service: lifecycle for lifecycle in LIFECYCLES}
_CLUSTER = re.compile(r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?(?::[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?)*")
_ENTRY = re.compile(r"[A-Za-z0-9][A-Za-z0-9:._-]{0,511}")
_ONLY_IN_NAMES = re.compile(r"[\\\x00-\x1f\x7f]")
_PREFIXES = ("clusters", "services", "shards")


class Kind(StrEnum):
    PROBE = "probe"
    METRICS = "metrics"
    ADMISSION = "admission"
    DELETION = "deletion"  # the gateway's own API: undelete, purge, legal holds and reports
    PASS = "pass"  # passed through to kcp as the caller
    LIST = "list"
    WATCH = "watch"
    GET = "get"
    STATUS = "status"  # a write to a LogicalCluster's status
    WORKSPACE = "workspace"  # the labels and annotations of a terminating cluster's Workspace
    DISCOVERY = "discovery"
    CONTENT = "content"  # the objects in a workspace that waits for the controller
    UNSUPPORTED = "unsupported"  # a verb that LogicalClusters do not have here
    MISSING = "missing"  # a path under a controller's URL that is not served


@dataclass(frozen=True, slots=True)
class Route:
    kind: Kind
    method: str
    shard: str  # from /shards/<name>, else empty
    audience: Audience | None
    cluster: str  # a name, a readable path, the wildcard, or empty
    segments: tuple[str, ...]  # what follows the cluster
    info: RequestInfo
    raw_query: str
    query: Query
    accept: str

    def target(self, cluster: str) -> str:
        """The path and query to send to the backend. `cluster` is the name that the URL's cluster resolved to."""
        path = join_path("clusters", cluster, *self.segments) if cluster else join_path(*self.segments)
        return f"{path}?{self.raw_query}" if self.raw_query else path

    @property
    def service_cluster(self) -> str:
        """The cluster that a request to one of kcp's other virtual workspaces is about."""
        return _split_service(self.segments)[0]

    def form(self) -> Form:
        include_object = first(self.query, "includeObject")
        is_list, is_watch = self.kind is Kind.LIST, self.kind is Kind.WATCH
        return negotiate(self.accept, is_list=is_list, is_watch=is_watch, include_object=include_object)


def is_cluster(text: str) -> bool:
    """Whether the text has the form of a cluster name or a readable path."""
    return _CLUSTER.fullmatch(text) is not None


def is_entry(text: str) -> bool:
    """Whether the text can name a terminator or an initializer in a URL."""
    return _ENTRY.fullmatch(text) is not None


def parse_route(method: str, target: str, accept: str = "") -> Route:
    # Clients ask for the same few URLs again and again, so results are cached. Long URLs are not, to bound memory.
    return (_parse_cached if len(target) + len(accept) < 1024 else _parse)(method, target, accept)


def _parse(method: str, target: str, accept: str) -> Route:
    segments, raw_query = split_target(target)
    shard, segments = _strip_prefix("shards", segments)
    audience = None
    if len(segments) > 1 and segments[0] == "services" and segments[1] in _LIFECYCLES:
        lifecycle = _LIFECYCLES[segments[1]]
        name, segments = _strip_prefix(lifecycle.service, segments[1:])
        if not is_entry(name):
            raise StatusError(400, f"{excerpt(name)} is no {lifecycle.role}; write it as <cluster>:<type>")
        audience = Audience(lifecycle, name)
    cluster, segments = _strip_prefix("clusters", segments)
    if cluster not in ("", WILDCARD) and not is_cluster(cluster):
        raise StatusError(400, f"{excerpt(cluster)} is no cluster; use a cluster name, a path like root:org, or *")
    # kcp strips one prefix and routes the rest again. A second prefix could reach a cluster that was not authorized.
    if segments and segments[0] in _PREFIXES and (cluster or audience or segments[0] == "shards"):
        raise StatusError(400, f"/{segments[0]} cannot follow another prefix; use one cluster and one service")

    query = parse_query(raw_query)
    info = request_info(method, _split_service(segments)[1], query)
    # RBAC objects may have any name, such as CORP\pat. No other part of a path that kcp serves has such characters.
    if _ONLY_IN_NAMES.search(shard + "".join([segment for segment in segments if segment != info.name])):
        raise ambiguous(target.partition("?")[0], "backslashes and control characters, except in an object's name")
    if audience:
        cluster = cluster or WILDCARD
        kind = _virtual_kind(info, wildcard=cluster == WILDCARD)
        if kind is Kind.CONTENT and (method, audience.lifecycle, *segments) == ("GET", TERMINATING, *OWN_WORKSPACE):
            kind = Kind.WORKSPACE
    else:
        kind = Kind.PASS if cluster else _plain_kind(segments)
    return Route(kind, method, shard, audience, cluster, tuple(segments), info, raw_query, query, accept)


_parse_cached = lru_cache(maxsize=1024)(_parse)


def _strip_prefix(prefix: str, segments: list[str]) -> tuple[str, list[str]]:
    """Splits /<prefix>/<name> off the front of a path. The name is empty if the path has no such prefix."""
    if segments[:1] != [prefix]:
        return "", segments
    if len(segments) < 2 or not segments[1]:
        raise StatusError(404, f"/{prefix}/ must be followed by a name")
    return segments[1], segments[2:]


def _split_service(segments: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The cluster and the API path in a URL of kcp's other virtual workspaces: /services/.../clusters/<name>/api..."""
    if segments and segments[0] == "services":
        for index in range(2, len(segments) - 2):
            if (
                segments[index] == "clusters"
                and segments[index + 2] in ("api", "apis")
                and index not in _name_indexes(segments)
            ):
                return segments[index + 1], segments[index + 2 :]
    return "", segments


def _name_indexes(segments: Sequence[str]) -> tuple[int, ...]:
    """The indexes of segments that name a workspace or an APIExport. A user may have called either "clusters"."""
    return (2, 3) if segments[1] in ("apiexport", "replication") else ()


def _plain_kind(segments: list[str]) -> Kind:
    match segments:
        case ["livez" | "readyz" | "healthz"] | ["livez" | "readyz" | "healthz", ""] | ["healthz", "holds"]:
            return Kind.PROBE
        case ["metrics"] | ["metrics", ""]:
            return Kind.METRICS
        case ["vwgate", "admission"] | ["vwgate", "admission", _]:
            return Kind.ADMISSION
        case ["vwgate", "v1", *_]:
            return Kind.DELETION
    return Kind.PASS


def _virtual_kind(info: RequestInfo, *, wildcard: bool) -> Kind:
    if ":" in info.resource:  # kcp reads secrets:abc as secrets, which the gateway's rules would not match
        raise StatusError(400, "a resource takes no identity hash here; leave out the part from the colon")
    if info.group == "core.kcp.io" and info.resource.lower() in ("logicalclusters", "logicalcluster"):
        return _logicalcluster_kind(info, wildcard=wildcard)
    if not info.resource and info.verb in ("get", "head") and info.path.split("/")[1] in _DISCOVERY:
        return Kind.DISCOVERY
    return Kind.MISSING if wildcard else Kind.CONTENT


_DISCOVERY = ("api", "apis", "version", "openapi")


def _logicalcluster_kind(info: RequestInfo, *, wildcard: bool) -> Kind:
    served = (info.version, info.resource) == ("v1alpha1", "logicalclusters") and info.subresource in ("", "status")
    if not served or info.namespace or info.surplus:
        return Kind.MISSING
    match info.verb:
        case "list":
            return Kind.LIST
        case "watch" if not info.subresource:
            return Kind.WATCH
        case "get" if not wildcard:
            return Kind.GET
        case "patch" | "update" if info.subresource and not wildcard:
            return Kind.STATUS
    return Kind.UNSUPPORTED
