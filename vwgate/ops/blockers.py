"""A diagnosis as a tree in which each blocker has the command that clears it. No I/O."""

import json
import shlex
from collections.abc import Collection, Iterator
from typing import Protocol
from urllib.parse import urlsplit

import msgspec

from proxy.api import kcp
from proxy.api.durations import seconds_since, short_duration
from proxy.api.records import RECORD_ANNOTATION
from proxy.api.summary import names
from proxy.client.diagnosis import Diagnosis, Finalized
from proxy.client.standing import MANAGED_FINALIZERS, Progress, Row, Turn
from proxy.client.subject import clipped
from routing.targets import join_path

# The control plane removes these when the objects under them have gone, so they are a cause only if nothing else is.
_FOLLOWERS = ("apis.kcp.io/apibinding-finalizer", "customresourcecleanup.apiextensions.k8s.io", "foregroundDeletion")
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


class CommandLines(Protocol):
    url: str

    def vwgate(self, *words: str) -> str: ...
    def kubectl(self, cluster: str, *words: str) -> str: ...


def blocker_tree(found: Diagnosis, lines: CommandLines, above: Progress | None = None) -> Node:
    """`above` is the state of the nearest deleted workspace above this one in the tree."""
    row = found.status
    living = row.state in (Progress.LIVING, Progress.INITIALIZING)
    state = above if living else row.state
    node = Node("workspace", f"{clipped(row.path)} ({row.cluster or 'no cluster'}): {_title(row, above)}", status=row)
    node.children += _remarks(found, lines, top=above is None)
    node.children += _legal_holds(row, lines, top=above is None)
    if above is None and row.state is Progress.INITIALIZING:
        node.children += _bounded([_initializer(row, name, lines) for name in row.initializers], "initializers")

    if row.state is Progress.RETAINED:
        node.children += _retention(row, lines)
        later = sorted(row.turns, key=_order)
        node.children += _bounded([_terminator(row, turn, None) for turn in later], "terminators")
    elif state not in (None, Progress.RETAINED, Progress.UNDELETING):
        node.children += _blockers(found, lines)
    children = [blocker_tree(child, lines, state) for child in found.children]
    if row.state is Progress.WAITING_FOR_CHILDREN:
        children = [Node("hold", "hold: content is kept until its child workspaces are cleaned up", children=children)]
    node.children += children
    if not (node.children or living or found.unseen):
        node.children.append(Node("note", "nothing blocks it; kcp is still sweeping"))
    node.children += (_condition(condition) for condition in row.conditions)
    node.children += (Node("unseen", text) for text in found.unseen)
    return node


def _title(row: Row, above: Progress | None) -> str:
    age = f" for {short_duration(row.age_seconds)}" if row.since else ""
    match row.state:
        case Progress.LIVING if above in (Progress.RETAINED, Progress.UNDELETING):
            return "is retained with its parent"
        case Progress.LIVING if above:
            return "goes when its parent is swept"
        case Progress.LIVING if row.deleted_ancestor:
            return f"is not deleted itself, but {clipped(row.deleted_ancestor)} above it is"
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
            command = lines.vwgate("legal-hold", "clear", hold.cluster, f"--reason={hold.reason}")
            yield Node("legal-hold", f"{text}, with --freeze" if hold.freeze else text, command)
    if row.under_legal_hold and not row.legal_holds:
        yield Node("legal-hold", "a legal hold on a workspace above or below it", lines.vwgate("legal-hold", "list"))


def _retention(row: Row, lines: CommandLines) -> Iterator[Node]:
    by = clipped(", ".join(f"{one.path} ({one.retain_for})" for one in row.retained_by))
    if row.purged:
        yield Node("note", "it was purged, so its retention has ended")
    elif row.retained_until and seconds_since(row.retained_until) > 0:
        waits = "" if row.under_legal_hold else ", and no gateway has acted on that yet"
        yield Node("retention", f"its retention by {by} ended at {row.retained_until}{waits}")
    elif row.retained_by:
        until = row.retained_until or "its type's vwgate/retain-for is corrected"
        command = "" if row.under_legal_hold else lines.vwgate("purge", row.cluster)
        yield Node("retention", f"retained until {until} by {by}", command)
    if row.can_undelete:
        yield Node("undelete", "it can still be brought back", lines.vwgate("undelete", row.cluster))


def _blockers(found: Diagnosis, lines: CommandLines) -> Iterator[Node]:
    row = found.status
    if found.workspace:  # before the hold, whose end would shift the indexes in these commands
        yield from _finalizers(found.workspace, lines, but=MANAGED_FINALIZERS)
    turns = sorted(row.turns, key=_order)
    if row.state is Progress.HELD:
        holders = [_terminator(row, turn, lines) for turn in turns if turn.holds]
        commands = [node.command for node, turn in zip(holders, turns, strict=False) if turn.turn == "now"]
        text = f"hold: content is kept until these release: {_listed(row, row.content_held_for)}"
        command = " && ".join(filter(None, commands)) if len(commands) <= _MAX_CHAINED else ""
        yield Node("hold", text, command, _bounded(holders, "terminators"))
        turns = [turn for turn in turns if not turn.holds]
    elif row.state is Progress.PENDING:
        yield Node("hold", "hold: no gateway has acted on it yet", lines.vwgate("doctor"))
    elif row.state is Progress.UNREADABLE:
        yield Node("hold", "hold: content is kept until its record can be read", lines.vwgate("doctor"))
    yield from _bounded([_terminator(row, turn, lines) for turn in turns], "terminators")
    if found.logical_cluster:
        yield from _finalizers(found.logical_cluster, lines, but=MANAGED_FINALIZERS)
    causes = [node for one in found.objects for node in _finalizers(one, lines, but=_FOLLOWERS)]
    if not (causes or found.children):
        causes = [node for one in found.objects if one.deleted for node in _finalizers(one, lines, but=())]
    yield from causes


def _order(turn: Turn) -> tuple[bool, bool, bool, int]:
    return not turn.holds, turn.turn != "now", not turn.overdue, turn.stage or 0


def _terminator(row: Row, turn: Turn, lines: CommandLines | None) -> Node:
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
    return Node("terminator", text, _release(row, "terminator", turn.name, lines), name=clipped(turn.name, _MAX_NAME))


def _initializer(row: Row, name: str, lines: CommandLines) -> Node:
    command = _release(row, "initializer", name, lines)
    return Node("initializer", f"initializer {clipped(row.readable(name))}", command, name=clipped(name, _MAX_NAME))


def _release(row: Row, role: str, name: str, lines: CommandLines | None) -> str:
    return lines.vwgate("release", row.cluster, f"--{role}", name) if lines and len(name) <= _MAX_NAME else ""


def _condition(condition: dict[str, str]) -> Node:
    details = ": ".join(filter(None, (condition["reason"], condition["message"])))
    return Node(
        "condition", f"condition {condition['type']}={condition['status']}" + (f": {details}" if details else "")
    )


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
        return raw_edit(lines, one.cluster, path, f".spec.finalizers -= {json.dumps([finalizer])}", "/finalize")
    path = f"/metadata/finalizers/{index}"
    patch = [{"op": "test", "path": path, "value": finalizer}, {"op": "remove", "path": path}]
    inside = [f"--namespace={one.namespace}"] if one.namespace else []
    return lines.kubectl(
        one.cluster, "patch", target, *inside, "--type=json", "-p", json.dumps(patch, separators=(",", ":"))
    )


def raw_edit(lines: CommandLines, cluster: str, path: str, jq_filter: str, subresource: str = "") -> str:
    """A command for a change that kubectl patch cannot make. It needs no discovery."""
    raw = f"--raw={urlsplit(lines.url).path}{path}"
    write = lines.kubectl(cluster, "replace", raw + subresource, "--validate=false", "-f", "-")
    return f"{lines.kubectl(cluster, 'get', raw)} | {shlex.join(['jq', jq_filter])} | {write}"


def _bounded(nodes: list[Node], what: str) -> list[Node]:
    more = len(nodes) - _MAX_ENTRIES
    return [*nodes[:_MAX_ENTRIES], Node("count", f"{more} more {what}")] if more > 0 else nodes


def _listed(row: Row, entries: list[str]) -> str:
    return clipped(names([row.readable(entry) for entry in entries]), 200)
