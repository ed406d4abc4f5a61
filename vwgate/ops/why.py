"""Finds out all that blocks a workspace: from the gateway if this user may inspect, and else with the user's rights."""

from contextlib import suppress
from dataclasses import replace

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.client.backend import BackendError
from proxy.client.diagnosis import Diagnosis, diagnose
from proxy.client.directory import Directory
from proxy.client.subject import Subject
from routing.apierrors import StatusError
from vwgate.errors import UserError
from vwgate.ops.blockers import Node, blocker_tree, walk
from vwgate.ops.command_lines import CommandLines
from vwgate.ops.session import Session
from vwgate.ops.shard_scan import ShardScan

_CLEARED_AT_THE_GATEWAY = ("hold", "retention", "undelete", "legal-hold")


async def explain(session: Session, name: str) -> Node:
    lines = replace(session.lines, has_recycle_bin=await session.gateway() is not None)
    tree = await _tree(session, name, lines)
    lacking = {node.kind for node in walk(tree) if not node.command}.intersection(_CLEARED_AT_THE_GATEWAY)
    if lines.sees_holds:
        lacking.discard("hold")
    if session.location.obstacle or (lacking and not lines.has_recycle_bin):
        text = f"the gateway was not asked, and commands that need it are left out: {session.gateway_advice}"
        tree.children.append(Node("problem", text))
    return tree


async def _tree(session: Session, name: str, lines: CommandLines) -> Node:
    directory = Directory(session.backend)
    try:
        if answer := await session.inspect("workspaces", name):
            return blocker_tree(decode(answer, Diagnosis), lines)
        subject = await _find(session, directory, name)
    except StatusError as error:
        if error.code == 404:
            raise UserError(f'there is no workspace "{name}"; it may be gone, or try its full path from root') from None
        if error.code != 403:
            raise
        if above := await _frozen_ancestor(directory, name):
            text = f"{name}: cannot be read, because kcp refuses all requests below a frozen workspace"
            return Node("workspace", text, children=[blocker_tree(above, lines)])
        advice = "if it is frozen, give its path, or " if kcp.is_name(name) else ""
        raise UserError(
            f'cannot read the LogicalCluster of "{name}" ({error.message}); {advice}try vwgate status --terminator'
            + (f". The gateway was not asked: {session.location.obstacle}" if session.location.obstacle else "")
        ) from None
    found = await diagnose(directory, subject)
    if subject.workspace and kcp.split_path(name)[1]:  # this user may be unable to read the path from the ancestors
        found.status.path = name if name.startswith(f"{kcp.ROOT}:") else found.status.path
    return blocker_tree(found, lines)


async def _find(session: Session, directory: Directory, name: str) -> Subject:
    """kcp forgets a path with its Workspace. After a removal by force, system:masters can still find the cluster."""
    try:
        return await directory.find(name)
    except BackendError as error:
        if error.code == 404 and session.shards and not kcp.is_name(name):
            scan = ShardScan(session.backend)
            with suppress(StatusError):
                await scan.read(session)
            for subject in scan.subjects.values():
                if subject.is_forced_away and await scan.path_of(subject.key) == name:
                    return subject
        raise


async def cluster_without_workspace(session: Session, path: str) -> str:
    """The cluster at a path whose Workspace was removed by force, which only the gateway's records still know."""
    with suppress(StatusError):
        if answer := await session.inspect("workspaces", path):
            row = decode(answer, Diagnosis).status
            return row.cluster if row.forced_away else ""
    return ""


async def _frozen_ancestor(directory: Directory, name: str) -> Diagnosis | None:
    while kcp.split_path(name := name.rpartition(":")[0])[1]:
        with suppress(StatusError):
            found = await diagnose(directory, await directory.find(name))
            return found if found.status.frozen else None
    return None
