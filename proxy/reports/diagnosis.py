"""What `why` learns about one workspace and those below it. Of their objects, no content is kept."""

import time
from dataclasses import dataclass, field

import msgspec

from proxy.reports.directory import Directory, not_seen
from proxy.reports.observed_pair import ObservedPair
from proxy.reports.remaining_content import (
    CLUSTERS,
    WORKSPACES,
    Complaint,
    Finalized,
    complaints_about,
    read_remaining_content,
    workspace_complaints,
)
from proxy.reports.status_row import Progress, Row
from routing.apierrors import StatusError

_MAX_WORKSPACES = 200
_MAX_DEPTH = 24
_MAX_OBJECTS = 200  # of one workspace
_SECONDS = 30.0  # after which no further workspace's objects are listed


class Diagnosis(msgspec.Struct, rename="camel"):
    status: Row
    workspace: Finalized | None = None
    logical_cluster: Finalized | None = None
    objects: list[Finalized] = []
    children: list["Diagnosis"] = []
    unseen: list[str] = []
    complaints: list[Complaint] = []
    remaining: dict[str, int] = {}  # how many objects kcp has yet to delete, by resource
    admission: list[str] = []  # its webhook configurations and policy bindings


@dataclass
class _Walk:
    directory: Directory
    deadline: float = field(default_factory=lambda: time.monotonic() + _SECONDS)
    visited: set[str] = field(default_factory=set)
    allowance: int = _MAX_WORKSPACES

    async def visit(self, pair: ObservedPair, depth: int, *, doomed: bool) -> Diagnosis:
        """`doomed` says that a workspace above it is past retention, so that its objects will have to go."""
        self.visited.add(pair.key)
        workspace, row = pair.workspace, await self.directory.row(pair)
        found = Diagnosis(row, unseen=[*pair.unseen])
        if workspace:
            found.workspace = Finalized(workspace.parent, WORKSPACES, workspace.name, workspace.finalizers)
        if pair.is_swept or row.state is Progress.INITIALIZING:
            found.complaints += complaints_about(CLUSTERS, "cluster", pair.particulars.unmet)
        if workspace and pair.cluster is None and (pair.is_deleted or not depth):
            try:
                parent = workspace.parent
                found.complaints += await workspace_complaints(self.directory.reach(parent), parent, workspace.name)
            except StatusError as error:
                found.unseen.append(not_seen("the conditions of its Workspace", error))
        if pair.cluster is None or not (depth or pair.is_deleted):
            return found
        finalizers, deleted = pair.particulars.finalizers, bool(pair.cluster.deleted)
        found.logical_cluster = Finalized(row.cluster, CLUSTERS, "cluster", finalizers, deleted=deleted)
        if pair.is_deleted:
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
            content = await read_remaining_content(self.directory.reach(cluster), cluster)
        except StatusError as error:
            found.unseen.append(not_seen("its content", error))
            return
        objects, unread = sorted(content.finalized, key=lambda one: not one.deleted), content.unread
        found.complaints += content.complaints[:_MAX_OBJECTS]
        found.remaining, found.admission = content.counts, content.admission
        found.objects = objects[:_MAX_OBJECTS]
        if len(objects) > _MAX_OBJECTS:
            found.unseen.append(f"{len(objects) - _MAX_OBJECTS} more objects that have finalizers")
        by_code: dict[int, list[str]] = {}
        for what, failure in sorted(unread.items()):
            by_code.setdefault(failure.code, []).append(what)
        found.unseen += (not_seen(", ".join(names), unread[names[0]]) for names in by_code.values())


async def diagnose(directory: Directory, pair: ObservedPair) -> Diagnosis:
    return await _Walk(directory).visit(pair, 0, doomed=False)
