"""Which workspace a user means by a name on the command line."""

import re
from contextlib import suppress

from proxy.api import kcp
from proxy.client.backend import BackendError
from proxy.client.refusals import ignoring
from proxy.reports.directory import Directory
from routing.apierrors import StatusError, excerpt
from routing.route import is_cluster
from vwgate.endpoint import Endpoint
from vwgate.errors import UserError
from vwgate.ops.session import Session

_MADE_BY_KCP = re.compile(r"[0-9a-z]{16}")


def check_workspace(text: str) -> str:
    """kubectl's workspace plugin writes an absolute path with a colon in front."""
    if not is_cluster(name := text.removeprefix(":")):
        raise UserError(f"{excerpt(text)} is no workspace; give a path such as root:org:team, or a cluster name")
    return name


def as_child(current: str, text: str) -> str:
    """A name without a colon, as a path from the current workspace. Any other text stays as it is."""
    return text if ":" in text or text == kcp.ROOT or not current else f"{current}:{text}"


def stored_name(current: str, text: str) -> str:
    """For a workspace that may be gone, so that only its form tells a cluster's name from a child's."""
    return check_workspace(text if _MADE_BY_KCP.fullmatch(text) else as_child(current, text))


async def find_workspace(session: Session, text: str, *, only_reads: bool = False, at: Endpoint | None = None) -> str:
    """A path or a cluster name. `at` is one more place where a cluster may be seen.

    A tenant can name a child after another's cluster, so only a command that changes nothing may choose between them.
    """
    name, child = check_workspace(text), as_child(session.cluster, text)
    if child == text:
        return name
    has_child = False
    with suppress(StatusError):
        has_child = bool(await session.backend.call("GET", kcp.tenancy_path(session.cluster, "workspaces", name)))
    # kcp refuses a cluster that is frozen, or another's, as it refuses one that does not exist.
    may_be_cluster = _MADE_BY_KCP.fullmatch(name)
    if may_be_cluster and not has_child:
        return name
    seen = await _sees_cluster(session, name, at)
    if has_child and (seen or may_be_cluster) and not only_reads:
        raise UserError(
            f'"{name}" is a child of the current workspace, and may also be a cluster; write {child} for the child, '
            f"or :{name} for the cluster"
        )
    return name if seen else child


async def confirmed_path(session: Session, path: str) -> str:
    """Refuses a path that a tenant has led into another's cluster. kcp follows spec.cluster without a check."""
    directory, (above, names) = Directory(session.backend), kcp.split_path(path)
    for name in names:
        try:
            pair = await directory.with_cluster(await directory.workspace(above, name))
        except BackendError as error:
            if error.is_temporary:
                raise
        else:
            if pair.is_unconfirmed:
                raise UserError(
                    f'"{above}:{name}" claims a cluster that does not name it as its owner, so "{path}" may lead to '
                    "another tenant's cluster; vwgate why has the remedy"
                )
        above += f":{name}"
    return path


async def _sees_cluster(session: Session, name: str, at: Endpoint | None) -> bool:
    with ignoring(403, 404):
        return bool(await session.backend.call("GET", kcp.cluster_path(name)))
    with ignoring(403, 404):
        if at and await at.get(name):
            return True
    with ignoring(404):
        return await session.diagnosis(name) is not None
    return False
