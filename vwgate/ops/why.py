"""Finds out all that blocks a workspace: from the gateway if this user may inspect, and else with the user's rights."""

from contextlib import suppress

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.client.diagnosis import Diagnosis, diagnose
from proxy.client.directory import Directory
from routing.apierrors import StatusError
from vwgate.errors import UserError
from vwgate.ops.blockers import Node, blocker_tree
from vwgate.ops.session import Session


async def explain(session: Session, name: str) -> Node:
    directory = Directory(session.backend)
    try:
        if answer := await session.inspect("workspaces", name):
            return blocker_tree(decode(answer, Diagnosis), session)
        subject = await directory.find(name)
    except StatusError as error:
        if error.code == 404:
            raise UserError(f'there is no workspace "{name}"; it may be gone, or try its full path from root') from None
        if error.code != 403:
            raise
        if above := await _frozen_ancestor(directory, name):
            text = f"{name}: cannot be read, because kcp refuses all requests below a frozen workspace"
            return Node("workspace", text, children=[blocker_tree(above, session)])
        advice = "if it is frozen, give its path, or " if kcp.is_name(name) else ""
        raise UserError(
            f'cannot read the LogicalCluster of "{name}" ({error.message}); {advice}try vwgate status --terminator'
        ) from None
    found = await diagnose(directory, subject)
    if subject.workspace and kcp.split_path(name)[1]:  # this user may be unable to read the path from the ancestors
        found.status.path = name if name.startswith(f"{kcp.ROOT}:") else found.status.path
    return blocker_tree(found, session)


async def _frozen_ancestor(directory: Directory, name: str) -> Diagnosis | None:
    while kcp.split_path(name := name.rpartition(":")[0])[1]:
        with suppress(StatusError):
            found = await diagnose(directory, await directory.find(name))
            return found if found.status.frozen else None
    return None
