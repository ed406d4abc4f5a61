"""Every workspace that is deleted or initializing, from the best source that this user may read."""

import msgspec

from authz.reviews import Action
from proxy.api import kcp
from proxy.api.decoding import decode, prune
from proxy.api.walk import Frontier
from proxy.client import pager
from proxy.client.backend import BackendError
from proxy.client.refusals import ignoring
from proxy.reports.directory import Directory, not_seen
from proxy.reports.observed_pair import ObservedPair, served_pair
from proxy.reports.overview import Overview, take_overview
from routing.apierrors import StatusError
from routing.lifecycle import LIFECYCLES, TERMINATING, Audience
from routing.operations import Operation
from vwgate.endpoint import Endpoint, cluster_of
from vwgate.errors import UserError
from vwgate.ops.session import Session
from vwgate.ops.shard_scan import ShardScan


async def waiting(session: Session, audience: Audience | None) -> Overview:
    if audience is None and (whole := await all_waiting(session)):
        return whole
    location = session.location
    try:
        if audience:
            found = await take_overview(Directory(session.backend), await _waiting_for(session, audience))
        else:
            found = await _without_inspect(session)
    except BackendError as error:
        raise StatusError(error.code, ". ".join(filter(None, (error.message, location.caveat)))) from None
    if location.obstacle or (location.caveat and (audience is None or audience.lifecycle is TERMINATING)):
        found.unseen.append(f"held workspaces, because {location.caveat}")
        found.failed |= location.obstacle is not None
    return found


async def all_waiting(session: Session) -> Overview | None:
    """None unless this user may inspect all workspaces, or is in system:masters."""
    if answer := await session.inspect(Operation.STATUS):
        return decode(answer, Overview)
    if session.shards is None:
        return None
    scan = ShardScan(session.backend)
    with ignoring(403):
        await scan.read(session)
        found = await take_overview(scan, scan.pairs.values())
        found.unseen, found.failed = scan.unseen, bool(scan.unseen)
        return found
    return None


async def _waiting_for(session: Session, audience: Audience) -> list[ObservedPair]:
    endpoint = Endpoint(session.location.backend, audience)
    listed = [prune(bytes(raw)) for raw in await pager.items(endpoint.backend, endpoint.path, msgspec.Raw)]
    return [served_pair(raw) for raw in listed if endpoint.waits(decode(raw))]


async def own_deletions(session: Session, top: str, *, recursive: bool) -> Overview:
    """The deleted children of a workspace that this user may undelete, as far as the user's own rights show them."""
    directory, deleted, unseen = Directory(session.backend), [], []
    parents, top_cluster = Frontier([top]), top
    for parent in parents:
        try:
            children = await directory.workspaces(parent)
        except StatusError as error:
            if parent == top:
                raise
            unseen.append(not_seen(f"the workspaces in {await directory.path_of(parent)}", error))
            continue
        if parent == top and children:
            top_cluster = children[0].parent
        parents.extend(child.cluster for child in children if recursive and child.cluster and not child.deleted)
        for child in children:
            undelete = Action("undelete", kcp.TENANCY[1], "workspaces", child.name)
            if child.deleted and await session.allows(child.parent, undelete):
                deleted.append(await directory.with_cluster(child))
    found = await take_overview(directory, deleted)
    for row in found.items:  # this user may be unable to read the path from the LogicalCluster
        if row.path.startswith(f"{top_cluster}:"):
            row.path = top + row.path.removeprefix(top_cluster)
    if recursive and any(row.frozen for row in found.items):
        unseen.append("what was deleted inside a frozen workspace; run this again once that workspace is back")
    found.unseen = unseen
    return found


async def _without_inspect(session: Session) -> Overview:
    """What a tenant may undelete in the current workspace, and what a controller may release."""
    here, types = session.cluster or kcp.ROOT, await session.nearby_types()
    try:
        own = (await own_deletions(session, here, recursive=False)).items
        hidden = f"workspaces outside {here}, and those that this user may not undelete"
    except BackendError as error:
        if error.code != 403:
            raise
        if not types:
            advice = session.location.obstacle or "pass --terminator or --initializer"
            raise UserError(f"this user may list neither all workspaces nor their types; {advice}") from None
        own, hidden = [], "workspaces that are retained, or wait for no type of root or of the current workspace"
    unseen = [f'{hidden}; to see all, you need verb "inspect" on workspaces in root and a gateway, or system:masters']
    pairs: dict[str, ObservedPair] = {}
    failed = False
    for document in types:
        for lifecycle in LIFECYCLES:
            if document.get("spec", {}).get(lifecycle.role):
                audience = Audience(lifecycle, f"{cluster_of(document)}:{document['metadata']['name']}")
                try:
                    pairs |= {pair.key: pair for pair in await _waiting_for(session, audience)}
                except BackendError as error:
                    if error.code != 403:  # most users are no type's controller
                        unseen.append(f"{audience}: {error.message}")
                        failed = True
    found = await take_overview(Directory(session.backend), pairs.values())
    found.items += (row for row in own if row.cluster not in pairs)
    found.unseen, found.failed = unseen, failed
    return found
