"""All that blocks a workspace, as a tree in which each blocker has the command that clears it."""

import json
from collections.abc import Collection, Iterator, Sequence

import msgspec

from proxy.api import kcp
from proxy.api.durations import short_duration
from proxy.api.records import HOLD_FINALIZER
from proxy.api.tenancy import WorkspaceInfo, parse_workspace
from proxy.client.backend import BackendError
from proxy.client.inventory import Item, take_inventory
from routing.apierrors import StatusError
from routing.targets import join_path
from vwgate.endpoint import Doc, cluster_of
from vwgate.errors import UserError
from vwgate.ops.session import Session
from vwgate.ops.status import KCP_FINALIZERS, to_row

_WORKSPACES = "workspaces.tenancy.kcp.io"
_CLUSTERS = "logicalclusters.core.kcp.io"
# The control plane removes these when the objects under them have gone, so they are a cause only if nothing else is.
_FOLLOWERS = ("apis.kcp.io/apibinding-finalizer", "customresourcecleanup.apiextensions.k8s.io", "foregroundDeletion")


class Node(msgspec.Struct, omit_defaults=True):
    kind: str
    text: str
    command: str = ""
    children: list["Node"] = []


async def explain(session: Session, name: str) -> Node:
    try:
        document = await session.backend.read(kcp.cluster_path(name))
    except BackendError as error:
        if error.code == 404:
            raise UserError(f'there is no workspace "{name}"; it may be gone, or try its full path from root') from None
        raise UserError(
            f'cannot read the LogicalCluster of "{name}" ({error.message}); try vwgate status --terminator'
        ) from None
    return await _workspace(session, document, above=())


async def _workspace(session: Session, document: Doc, above: tuple[str, ...]) -> Node:
    cluster = cluster_of(document)
    node = Node("workspace", f"{document['metadata']['annotations'].get(kcp.PATH_ANNOTATION, cluster)} ({cluster})")
    workspace = await _owner(session, document, node)
    row = to_row(document, workspace)
    if row:
        node.text += f": {row.phase} for {short_duration(row.age_seconds)}"
    else:
        node.text += ": goes when its parent is swept" if above else ": is not being deleted"
    if not above and (row is None or row.phase == "Initializing"):
        node.children += (
            _entry(session, cluster, "initializer", name, "") for name in (row.initializers if row else ())
        )
        return node

    if workspace:  # before the hold, whose end would shift the indexes in these commands
        foreign = set(workspace.finalizers) - {*KCP_FINALIZERS, HOLD_FINALIZER}
        node.children += _finalizers(
            session, workspace.parent, _WORKSPACES, workspace.name, "", workspace.finalizers, only=foreign
        )
    held = row.content_held_for if row else []
    terminators = document.get("status", {}).get("terminators", [])
    if workspace and workspace.deleted and HOLD_FINALIZER in workspace.finalizers:
        text = f"content is kept until these release: {', '.join(held)}" if held else "no gateway has acted on it yet"
        hold = next(
            _finalizers(
                session, workspace.parent, _WORKSPACES, workspace.name, "", workspace.finalizers, only=[HOLD_FINALIZER]
            )
        )
        releases = [_entry(session, cluster, "terminator", name, "") for name in held]
        command = " && ".join(release.command for release in releases) or hold.command
        node.children.append(Node("hold", f"hold: {text}", command, releases))
    early = "" if document["metadata"].get("deletionTimestamp") else ", whose turn comes when the sweep begins"
    node.children += (_entry(session, cluster, "terminator", name, early) for name in terminators if name not in held)
    own = document["metadata"].get("finalizers", [])
    node.children += _finalizers(session, cluster, _CLUSTERS, "cluster", "", own, only=set(own) - set(KCP_FINALIZERS))
    node.children += await _content(session, cluster, (*above, cluster))
    if not node.children and row:
        node.children.append(Node("note", "nothing blocks it; kcp is still sweeping"))
    return node


async def _owner(session: Session, document: Doc, node: Node) -> WorkspaceInfo | None:
    if not (owner := document.get("spec", {}).get("owner")):
        return None
    try:
        path = kcp.tenancy_path(owner["cluster"], "workspaces", owner["name"])
        workspace = parse_workspace(await session.backend.call("GET", path))
    except StatusError as error:
        if error.code != 404:
            node.children.append(_unseen("its Workspace, and so any hold or finalizer on that", error))
        return None
    return workspace if workspace.cluster == cluster_of(document) else None  # a tenant can edit spec.owner


async def _content(session: Session, cluster: str, above: tuple[str, ...]) -> list[Node]:
    try:
        _, items, unread, _ = await take_inventory(session.backend, join_path("clusters", cluster))
    except StatusError as error:
        return [_unseen("its content and child workspaces", error)]
    nodes: list[Node] = []
    followers: list[Node] = []
    for item in items:
        resource, meta = str(item.resource), item.meta
        if resource == _WORKSPACES:
            nodes.append(await _child(session, cluster, item, above))
        elif resource != _CLUSTERS:
            where = (session, cluster, resource, meta.name, meta.namespace, meta.finalizers)
            nodes += _finalizers(*where, only=set(meta.finalizers) - set(_FOLLOWERS))
            followers += _finalizers(*where, only=_FOLLOWERS if meta.deletion_timestamp else ())
    by_code: dict[int, list[str]] = {}
    for what, failure in sorted(unread.items()):
        by_code.setdefault(failure.code, []).append(what)
    return (nodes or followers) + [_unseen(", ".join(names), unread[names[0]]) for names in by_code.values()]


async def _child(session: Session, parent: str, item: Item, above: tuple[str, ...]) -> Node:
    meta = item.meta
    try:
        workspace = parse_workspace(
            await session.backend.call("GET", kcp.tenancy_path(parent, "workspaces", meta.name))
        )
        if workspace.cluster and workspace.cluster not in above:
            return await _workspace(session, await session.backend.read(kcp.cluster_path(workspace.cluster)), above)
    except StatusError as error:
        if error.code != 404:
            return _unseen(f'child workspace "{meta.name}"', error)
    foreign = set(meta.finalizers) - set(KCP_FINALIZERS)
    blockers = _finalizers(session, parent, _WORKSPACES, meta.name, "", meta.finalizers, only=foreign)
    return Node("workspace", f"{meta.name}: has no cluster", children=[*blockers])


def _entry(session: Session, cluster: str, role: str, name: str, remark: str) -> Node:
    return Node(role, f"{role} {name}{remark}", session.vwgate("release", cluster, f"--{role}", name))


def _finalizers(
    session: Session,
    cluster: str,
    resource: str,
    name: str,
    namespace: str,
    present: Sequence[str],
    *,
    only: Collection[str],
) -> Iterator[Node]:
    """Last first, so that the commands work in the order shown. Each tests its index, so none can remove another."""
    for index, finalizer in reversed([*enumerate(present)]):
        if finalizer in only:
            path = f"/metadata/finalizers/{index}"
            patch = json.dumps(
                [{"op": "test", "path": path, "value": finalizer}, {"op": "remove", "path": path}],
                separators=(",", ":"),
            )
            inside = [f"--namespace={namespace}"] if namespace else []
            command = session.kubectl(cluster, "patch", f"{resource}/{name}", *inside, "--type=json", "-p", patch)
            yield Node(
                "finalizer",
                f"finalizer {finalizer} on {resource}/{name}" + f" in {namespace}" * bool(namespace),
                command,
            )


def _unseen(what: str, error: StatusError) -> Node:
    return Node(
        "unseen", f"not allowed to see {what}" if error.code == 403 else f"could not see {what}: {error.message}"
    )
