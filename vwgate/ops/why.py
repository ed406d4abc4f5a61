"""Finds out all that blocks a workspace: from the gateway if this user may inspect, and else with the user's rights."""

from contextlib import suppress
from dataclasses import replace

from proxy.api import kcp
from proxy.api.walk import walk
from proxy.client.backend import BackendError
from proxy.reports.diagnosis import Diagnosis, diagnose
from proxy.reports.directory import Directory
from proxy.reports.observed_pair import ObservedPair
from routing.apierrors import StatusError
from vwgate.errors import UserError
from vwgate.ops.command_lines import CommandLines
from vwgate.ops.gone import explain_gone
from vwgate.ops.pause import current_pause
from vwgate.ops.session import Session
from vwgate.ops.shard_scan import ShardScan
from vwgate.ops.why_tree import Node, blocker_tree
from vwgate.ops.workspace_names import confirmed_path

_CLEARED_AT_THE_GATEWAY = ("hold", "retention", "undelete", "legal-hold")


async def explain(session: Session, name: str) -> Node:
    lines = replace(session.lines, has_recycle_bin=await session.gateway() is not None)
    tree = await _tree(session, name, lines)
    lacking = {node.kind for node in walk([tree], lambda node: node.children, id) if not node.command}.intersection(
        _CLEARED_AT_THE_GATEWAY
    )
    if lines.sees_holds:
        lacking.discard("hold")
    if session.location.obstacle or (lacking and not lines.has_recycle_bin):
        text = f"the gateway was not asked, and commands that need it are left out: {session.gateway_advice}"
        tree.children.append(Node("problem", text))
    if (pause := await current_pause(session)).paused:
        tree.children.insert(0, Node("paused", f"{pause}; {pause.remedy}"))
    return tree


async def _tree(session: Session, name: str, lines: CommandLines) -> Node:
    directory = Directory(session.backend)
    try:
        if found := await session.diagnosis(name):
            return blocker_tree(found, lines)
        await confirmed_path(session, name.rpartition(":")[0])
        pair = await _find(session, directory, name)
    except StatusError as error:
        if error.code == 404:
            raise await _not_found(session, name) from None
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
    found = await diagnose(directory, pair)
    if pair.workspace and kcp.split_path(name)[1]:  # this user may be unable to read the path from the ancestors
        found.status.path = name if name.startswith(f"{kcp.ROOT}:") else found.status.path
    return blocker_tree(found, lines)


async def _not_found(session: Session, name: str) -> UserError:
    notes = await explain_gone(session, name)
    advice = "it is gone" if notes else "it may be gone, or try its full path from root"
    error = UserError(f'there is no workspace "{name}"; {advice}')
    for note in notes:
        error.add_note(note)
    return error


async def _find(session: Session, directory: Directory, name: str) -> ObservedPair:
    """kcp forgets a path with its Workspace. After a removal by force, system:masters can still find the cluster."""
    try:
        return await directory.find(name)
    except BackendError as error:
        if error.code == 404 and session.shards and not kcp.is_name(name):
            scan = ShardScan(session.backend)
            with suppress(StatusError):
                await scan.read(session)
            for pair in scan.pairs.values():
                if pair.is_forced_away and await scan.path_of(pair.key) == name:
                    return pair
        raise


async def _frozen_ancestor(directory: Directory, name: str) -> Diagnosis | None:
    while kcp.split_path(name := name.rpartition(":")[0])[1]:
        with suppress(StatusError):
            found = await diagnose(directory, await directory.find(name))
            return found if found.status.frozen else None
    return None
