"""A diagnosis as a tree in which each blocker has the command that clears it. No I/O."""

import json
from collections.abc import Collection, Iterator

import msgspec

from proxy.api import kcp
from proxy.api.durations import seconds_since, short_duration
from proxy.api.records import KCP_FINALIZER, OWN_FINALIZERS, RECORD_ANNOTATION
from proxy.api.summary import names
from proxy.reports.diagnosis import Diagnosis
from proxy.reports.observed_pair import clipped
from proxy.reports.remaining_content import Complaint, Finalized
from proxy.reports.status_row import MANAGED_FINALIZERS, Progress, Row, Turn
from routing.route import is_cluster, is_entry
from routing.targets import join_path
from vwgate.ops.command_lines import CommandLines

# The control plane removes these when the objects under them have gone, so they are a cause only if nothing else is.
_FOLLOWERS = ("apis.kcp.io/apibinding-finalizer", "customresourcecleanup.apiextensions.k8s.io", "foregroundDeletion")
_KCP_S_TURN = (Progress.RELEASED, Progress.SWEEPING, Progress.LOST)
_MAX_ENTRIES = 20
_MAX_CHAINED = 3  # commands on one line
_MAX_NAME = 512  # a longer terminator is no type's, and gets no command


class Node(msgspec.Struct, omit_defaults=True):
    kind: str
    text: str
    command: str = ""
    children: list["Node"] = []
    status: Row | None = None  # of a workspace: the fields that `status` has for it
    name: str = ""  # of a terminator, an initializer or a finalizer
    object: Finalized | None = None  # that has the finalizer


def blocker_tree(found: Diagnosis, lines: CommandLines, above: Progress | None = None) -> Node:
    """`above` is the state of the nearest deleted workspace above this one in the tree."""
    row = found.status
    living = row.state in (Progress.LIVING, Progress.INITIALIZING)
    state = above if living else row.state
    node = Node("workspace", f"{clipped(row.path)} ({row.cluster or 'no cluster'}): {_title(found, above)}", status=row)
    node.children += _remarks(found, lines, top=above is None)
    node.children += _legal_holds(row, lines, top=above is None)
    if above is None and row.state is Progress.INITIALIZING:
        node.children += _bounded([_initializer(row, name, lines) for name in row.initializers], "initializers")

    if row.state is Progress.RETAINED:
        node.children += _retention(row, lines)
        later = sorted(row.turns, key=_order)
        node.children += _bounded([_terminator(row, turn, lines) for turn in later], "terminators")
    # Once an unconfirmed Workspace has only kcp's finalizer left, kcp deletes the cluster that it claims.
    elif state not in (None, Progress.RETAINED, Progress.UNDELETING) and not row.unconfirmed:
        blockers = [*_blockers(found, lines)]
        node.children += blockers
        if row.state in _KCP_S_TURN and (_cluster_is_due(found) or not (blockers or found.children)):
            node.children += _unexplained(found, lines)
    children = [blocker_tree(child, lines, state) for child in found.children]
    if row.state is Progress.WAITING_FOR_CHILDREN:
        children = [Node("hold", "hold: content is kept until its child workspaces are cleaned up", children=children)]
    node.children += children
    node.children += _bounded([*map(_complaint, found.complaints)], "of kcp's conditions")
    node.children += (_condition(condition) for condition in row.conditions)
    node.children += (Node("unseen", text) for text in found.unseen)
    return node


def waits(tree: Node) -> bool | None:
    """Whether the workspace at the top waits for anything. None if what could not be seen may hide that."""
    row, kinds = tree.status, {child.kind for child in tree.children}
    if (row and (row.state is not Progress.LIVING or row.deleted_ancestor)) or "kcp-condition" in kinds:
        return True
    return None if row is None or "unseen" in kinds else False


def _title(found: Diagnosis, above: Progress | None) -> str:
    row = found.status
    age = f" for {short_duration(row.age_seconds)}" if row.since else ""
    match row.state:
        case Progress.LIVING if above in (Progress.RETAINED, Progress.UNDELETING):
            return "is retained with its parent"
        case Progress.LIVING if above:
            return "goes when its parent is swept"
        case Progress.LIVING if row.deleted_ancestor:
            return f"is not deleted itself, but {clipped(row.deleted_ancestor)} above it is"
        case Progress.LIVING if found.unseen:
            return "is not being deleted, as far as can be seen"
        case Progress.LIVING:
            return "is not being deleted"
        case Progress.RETAINED | Progress.UNDELETING:
            return f"{row.state}, deleted {short_duration(row.age_seconds)} ago"
    return row.phase + age


def _remarks(found: Diagnosis, lines: CommandLines, *, top: bool) -> Iterator[Node]:
    row = found.status
    if row.state is Progress.LOST:
        yield Node("lost", "content is lost: kcp began to sweep it before it was released, which cannot be undone")
    if row.forced_away:
        yield Node("note", "its Workspace was removed by force; the gateway deletes the cluster once it is released")
    if row.state is Progress.UNDELETING:
        yield Node("note", "it is being undeleted; any running gateway finishes that")
    if row.frozen and top:
        text = "frozen: kcp refuses all requests in it, except those of system:masters"
        if row.deleted_ancestor and not any(hold.freeze for hold in row.legal_holds):
            text += f", while {clipped(row.deleted_ancestor)} is retained; undelete that one to get both back"
            yield Node("frozen", text, lines.vwgate("why", row.deleted_ancestor))
        else:
            yield Node("frozen", text)
    if row.unconfirmed:
        yield Node(
            "unconfirmed",
            f"unconfirmed, so the gateway neither protects nor deletes a cluster for it: {row.unconfirmed}",
        )
    if row.inactive:
        yield Node("problem", "it is marked inactive, so kcp refuses all requests in it", lines.vwgate("doctor"))
    yield from (Node("problem", f"problem: {problem}") for problem in row.problems)
    if row.skipped:
        yield Node("note", f"skipped at the deadline: {_listed(row, row.skipped)}")
    if row.unverified:
        yield Node("note", f"this rests on the cluster's own {RECORD_ANNOTATION}, which only the gateway can verify")


def _legal_holds(row: Row, lines: CommandLines, *, top: bool) -> Iterator[Node]:
    for hold in row.legal_holds:
        if top or hold.cluster == row.cluster:
            where = "" if hold.cluster == row.cluster else f" on {clipped(hold.path)}"
            text = f'legal hold "{hold.reason}"{where}, set by {hold.by} at {hold.at}'
            command = lines.recycle_bin(
                "legal-hold", "clear", hold.cluster if where else row.address, f"--reason={hold.reason}"
            )
            yield Node("legal-hold", f"{text}, with --freeze" if hold.freeze else text, command)
    if row.under_legal_hold and not row.legal_holds:
        yield Node(
            "legal-hold", "a legal hold on a workspace above or below it", lines.recycle_bin("legal-hold", "list")
        )


def _retention(row: Row, lines: CommandLines) -> Iterator[Node]:
    by = clipped(", ".join(f"{one.path} ({one.retain_for})" for one in row.retained_by))
    if row.purged:
        yield Node("note", "it was purged, so its retention has ended")
    elif row.retained_until and seconds_since(row.retained_until) > 0:
        waits = "" if row.under_legal_hold else ", and no gateway has acted on that yet"
        yield Node("retention", f"its retention by {by} ended at {row.retained_until}{waits}")
    elif row.retained_by:
        until = row.retained_until or "its type's vwgate/retain-for is corrected"
        command = "" if row.under_legal_hold else lines.recycle_bin("purge", row.address)
        yield Node("retention", f"retained until {until} by {by}", command)
    elif not row.under_legal_hold:
        yield Node("retention", "it has no retention, and is retained until deletions are resumed")
    if row.postponed:
        text = (
            "its end was postponed, because it came while no gateway watched, as after an outage or a restore of etcd"
        )
        yield Node("postponed", f"{text}; if it was undeleted before that restore, undelete it again")
    if row.can_undelete:
        yield Node("undelete", "it can still be brought back", lines.recycle_bin("undelete", row.address))


def _blockers(found: Diagnosis, lines: CommandLines) -> Iterator[Node]:
    row = found.status
    if found.workspace:  # before the hold, whose end would shift the indexes in these commands
        yield from _finalizers(found.workspace, lines, but=MANAGED_FINALIZERS)
    turns = sorted(row.turns, key=_order)
    if row.state is Progress.HELD:
        holders = [_terminator(row, turn, lines) for turn in turns if turn.holds]
        commands = [node.command for node in holders if node.command]
        text = f"hold: content is kept until these release: {_listed(row, row.content_held_for)}"
        command = " && ".join(commands) if len(commands) <= _MAX_CHAINED else ""
        yield Node("hold", text, command, _bounded(holders, "terminators"))
        turns = [turn for turn in turns if not turn.holds]
    elif row.state is Progress.PENDING:
        yield Node("hold", "hold: no gateway has acted on it yet", lines.vwgate("doctor"))
    elif row.state is Progress.UNREADABLE:
        yield Node("hold", "hold: content is kept until its record can be read", lines.vwgate("doctor"))
    elif row.state in _KCP_S_TURN and found.workspace and {*found.workspace.finalizers} & {*OWN_FINALIZERS}:
        yield Node("hold", "hold: it has ended, but no gateway has removed its finalizer yet", lines.vwgate("doctor"))
    yield from _bounded([_terminator(row, turn, lines) for turn in turns], "terminators")
    if found.logical_cluster:
        yield from _finalizers(found.logical_cluster, lines, but=MANAGED_FINALIZERS)
    causes = [node for one in found.objects for node in _finalizers(one, lines, but=_FOLLOWERS)]
    if not (causes or found.children):
        causes = [node for one in found.objects if one.deleted for node in _finalizers(one, lines, but=())]
    yield from causes


def _cluster_is_due(found: Diagnosis) -> bool:
    """Whether kcp should have deleted the LogicalCluster. Until it has, nothing in there is the present cause."""
    workspace, cluster = found.workspace, found.logical_cluster
    return bool(workspace and cluster and not cluster.deleted and {*workspace.finalizers} <= {KCP_FINALIZER})


def _unexplained(found: Diagnosis, lines: CommandLines) -> Iterator[Node]:
    """kcp has the next step. It may be slow, or be failing in a way that it only logs."""
    row = found.status
    if found.logical_cluster is None:
        step = "remove the Workspace, which it looks at again within 5 minutes"
    elif not found.logical_cluster.deleted:
        step = "delete the LogicalCluster"
    elif found.remaining:
        step = "delete " + clipped(names([f"{name} ({count})" for name, count in found.remaining.items()]), 400)
    else:
        step = "finish its sweep"
    verdict = "kcp's conditions may say why" if found.complaints else "no cause was found"
    verdict += " in what could be seen" if found.unseen and not found.complaints else ""
    shard = f'shard "{row.shard}"' if row.shard else "its shard"
    yield Node("note", f"kcp has yet to {step}; {verdict}. If this lasts, read the log of {shard}")
    for name in found.admission:
        yield Node("admission", f"{name} may be refusing kcp's requests", lines.kubectl(row.cluster, "delete", name))


def _order(turn: Turn) -> tuple[bool, bool, bool, int]:
    return not turn.holds, turn.turn != "now", not turn.overdue, turn.stage or 0


def _terminator(row: Row, turn: Turn, lines: CommandLines) -> Node:
    text = f"terminator {clipped(turn.path)}" + (f" (stage {turn.stage})" if turn.stage else "")
    if turn.turn == "atSweep":
        text += ", whose turn comes when the sweep begins"
    elif turn.turn == "later":
        text += (
            ", whose turn comes after the retention" if row.state is Progress.RETAINED else ", whose turn comes later"
        )
    elif turn.since:
        text += f", which has had its turn for {short_duration(seconds_since(turn.since))}"
    if turn.overdue:
        text += f"; overdue since {turn.deadline}" if turn.deadline else "; overdue"
    elif turn.deadline:
        text += f"; {'it is skipped at' if turn.on_deadline == 'release' else 'its deadline is'} {turn.deadline}"
    # Before its turn no endpoint shows the workspace, and during a hold only the gateway's does.
    possible = turn.turn == "now" and (lines.sees_holds or row.state is not Progress.HELD)
    command = _release(row, "terminator", turn.name, lines) if possible else ""
    return Node("terminator", text, command, name=clipped(turn.name, _MAX_NAME))


def _initializer(row: Row, name: str, lines: CommandLines) -> Node:
    command = _release(row, "initializer", name, lines)
    return Node("initializer", f"initializer {clipped(row.readable(name))}", command, name=clipped(name, _MAX_NAME))


def _release(row: Row, role: str, name: str, lines: CommandLines) -> str:
    if len(name) > _MAX_NAME:
        return ""
    home, _, type_name = name.rpartition(":")
    if is_entry(name) and is_cluster(home) and kcp.is_name(home) and type_name:
        return lines.vwgate("release", row.address, f"--{role}", name)
    # No type gives such a name, and so no endpoint has it.
    if row.place:
        return ""
    return lines.raw_edit(
        row.cluster, kcp.cluster_path(row.cluster), f".status.{role}s -= {json.dumps([name])}", "/status"
    )


def _condition(condition: dict[str, str]) -> Node:
    details = ": ".join(filter(None, (condition["reason"], condition["message"])))
    return Node(
        "condition", f"condition {condition['type']}={condition['status']}" + (f": {details}" if details else "")
    )


def _complaint(complaint: Complaint) -> Node:
    text = _condition(msgspec.structs.asdict(complaint.condition)).text.removeprefix("condition ")
    return Node("kcp-condition", f"kcp says of {complaint.resource}/{complaint.name}: {text}")


def _finalizers(one: Finalized, lines: CommandLines, *, but: Collection[str]) -> list[Node]:
    """Last first, so that the commands work in the order shown. Each tests its index, so none can remove another."""
    where = f"{one.resource}/{clipped(one.name)}" + (f" in {one.namespace}" if one.namespace else "")
    where = f"in spec.finalizers of {where}" if one.in_spec else f"on {where}"
    shown = msgspec.structs.replace(one, finalizers=one.finalizers[:_MAX_ENTRIES])
    nodes = [
        Node("finalizer", f"finalizer {clipped(name)} {where}", _removal(one, index, lines), name=name, object=shown)
        for index, name in reversed([*enumerate(one.finalizers)])
        if name not in but
    ]
    return _bounded(nodes, f"finalizers {where}")


def _removal(one: Finalized, index: int, lines: CommandLines) -> str:
    finalizer, target = one.finalizers[index], f"{one.resource}/{one.name}"
    if len(finalizer) + len(target) > 2 * _MAX_NAME:
        return ""
    if one.in_spec:  # only a PUT to the subresource changes these
        path = kcp.prefix_of(one.cluster) + join_path("api", "v1", "namespaces", one.name)
        return lines.raw_edit(one.cluster, path, f".spec.finalizers -= {json.dumps([finalizer])}", "/finalize")
    path = f"/metadata/finalizers/{index}"
    patch = [{"op": "test", "path": path, "value": finalizer}, {"op": "remove", "path": path}]
    inside = [f"--namespace={one.namespace}"] if one.namespace else []
    return lines.kubectl(
        one.cluster, "patch", target, *inside, "--type=json", "-p", json.dumps(patch, separators=(",", ":"))
    )


def _bounded(nodes: list[Node], what: str) -> list[Node]:
    more = len(nodes) - _MAX_ENTRIES
    return [*nodes[:_MAX_ENTRIES], Node("count", f"{more} more {what}")] if more > 0 else nodes


def _listed(row: Row, entries: list[str]) -> str:
    return clipped(names([row.readable(entry) for entry in entries]), 200)
