"""Finds the cluster that `release` is to remove a terminator or an initializer from."""

from contextlib import suppress

from routing.apierrors import StatusError
from vwgate.endpoint import Endpoint, cluster_of
from vwgate.errors import UserError
from vwgate.ops.session import Session
from vwgate.ops.workspace_names import confirmed_path, find_workspace


async def waiting_cluster(session: Session, endpoint: Endpoint, text: str) -> tuple[str, str]:
    """The workspace that the user means, and its cluster, which waits at this endpoint."""
    audience, caveat = endpoint.audience, session.location.caveat
    try:
        name = await confirmed_path(session, await find_workspace(session, text, at=endpoint))
        document = await endpoint.get(name)
    except StatusError as error:
        raise UserError(". ".join(filter(None, (error.message, caveat)))) from None
    if document is None and (orphan := await _cluster_without_workspace(session, name)):
        document = await endpoint.get(orphan)
    if document:
        return name, cluster_of(document)
    if caveat:
        raise UserError(f'workspace "{name}" was not found waiting for {audience}. {caveat}')
    hint = session.lines.vwgate("why", name)
    raise UserError(f'workspace "{name}" does not wait for {audience} now; to see what it waits for, run: {hint}')


async def _cluster_without_workspace(session: Session, path: str) -> str:
    """The cluster at a path whose Workspace was removed by force, which only the gateway's records still know."""
    with suppress(StatusError):
        if (found := await session.diagnosis(path)) and found.status.forced_away:
            return found.status.cluster
    return ""
