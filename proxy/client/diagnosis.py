"""What `why` learns about one workspace and those below it. Of their objects, only names and finalizers are kept."""

import time
from dataclasses import dataclass, field

import msgspec

from proxy.api import kcp
from proxy.client import pager
from proxy.client.directory import Directory, not_seen
from proxy.client.inventory import take_inventory
from proxy.client.standing import Progress, Row
from proxy.client.subject import Subject
from routing.apierrors import StatusError

WORKSPACES = "workspaces.tenancy.kcp.io"
CLUSTERS = "logicalclusters.core.kcp.io"

_MAX_WORKSPACES = 200
_MAX_DEPTH = 24
_MAX_OBJECTS = 200  # of one workspace
_SECONDS = 30.0  # after which no further workspace's objects are listed


class Finalized(msgspec.Struct, rename="camel"):
    """An object that has finalizers."""

    cluster: str
    resource: str
    name: str
    finalizers: tuple[str, ...]
    namespace: str = ""
    deleted: bool = False
    in_spec: bool = False  # they are a Namespace's spec.finalizers


class Diagnosis(msgspec.Struct, rename="camel"):
    status: Row
    workspace: Finalized | None = None
    logical_cluster: Finalized | None = None
    objects: list[Finalized] = []
    children: list["Diagnosis"] = []
    unseen: list[str] = []


class _NamespaceSpec(msgspec.Struct):
    finalizers: tuple[str, ...] | None = None


class _Namespace(kcp.Object):
    spec: _NamespaceSpec = msgspec.field(default_factory=_NamespaceSpec)


@dataclass
class _Walk:
    directory: Directory
    deadline: float = field(default_factory=lambda: time.monotonic() + _SECONDS)
    visited: set[str] = field(default_factory=set)
    allowance: int = _MAX_WORKSPACES

    async def visit(self, subject: Subject, depth: int, *, doomed: bool) -> Diagnosis:
        """`doomed` says that a workspace above it is past retention, so that its objects will have to go."""
        self.visited.add(subject.key)
        workspace, row = subject.workspace, await self.directory.row(subject)
        found = Diagnosis(row, unseen=[*subject.unseen])
        if workspace:
            found.workspace = Finalized(workspace.parent, WORKSPACES, workspace.name, workspace.finalizers)
        if subject.cluster is None or not (depth or subject.is_deleted):
            return found
        found.logical_cluster = Finalized(row.cluster, CLUSTERS, "cluster", subject.particulars.finalizers)
        if subject.is_deleted:
            doomed = row.state not in (Progress.RETAINED, Progress.UNDELETING)
        if doomed:
            await self._add_objects(found, row.cluster)
        try:
            limit = self.allowance if depth < _MAX_DEPTH else 0
            children, count = await self.directory.children(row.cluster, limit)
        except StatusError as error:
            found.unseen.append(not_seen("its child workspaces", error))
            return found
        self.allowance -= len(children)
        for child in children:
            if child.key not in self.visited:
                found.children.append(await self.visit(child, depth + 1, doomed=doomed))
        if count > len(children):
            found.unseen.append(f"{count - len(children)} more child workspaces; ask about each by its own path")
        return found

    async def _add_objects(self, found: Diagnosis, cluster: str) -> None:
        if time.monotonic() > self.deadline:
            found.unseen.append("there was no time to list its objects; ask about it by its own path")
            return
        try:
            objects, unread = await _finalized(self.directory, cluster)
        except StatusError as error:
            found.unseen.append(not_seen("its content", error))
            return
        objects.sort(key=lambda one: not one.deleted)
        found.objects = objects[:_MAX_OBJECTS]
        if len(objects) > _MAX_OBJECTS:
            found.unseen.append(f"{len(objects) - _MAX_OBJECTS} more objects that have finalizers")
        by_code: dict[int, list[str]] = {}
        for what, failure in sorted(unread.items()):
            by_code.setdefault(failure.code, []).append(what)
        found.unseen += (not_seen(", ".join(names), unread[names[0]]) for names in by_code.values())


async def diagnose(directory: Directory, subject: Subject) -> Diagnosis:
    return await _Walk(directory).visit(subject, 0, doomed=False)


async def _finalized(directory: Directory, cluster: str) -> tuple[list[Finalized], dict[str, StatusError]]:
    backend, prefix = directory.reach(cluster), kcp.prefix_of(cluster)
    _, items, unread, _ = await take_inventory(backend, prefix)
    objects = [
        Finalized(cluster, str(resource), meta.name, meta.finalizers, meta.namespace, bool(meta.deletion_timestamp))
        for resource, meta in items
        if meta.finalizers and str(resource) not in (WORKSPACES, CLUSTERS)
    ]
    try:
        for namespace in await pager.items(backend, f"{prefix}/api/v1/namespaces", _Namespace):
            meta, names = namespace.metadata, tuple(n for n in namespace.spec.finalizers or () if n != "kubernetes")
            if names:
                objects.append(
                    Finalized(cluster, "namespaces", meta.name, names, "", bool(meta.deletion_timestamp), True)
                )
    except StatusError as error:
        unread.setdefault("namespaces", error)
    return objects, unread
