"""Every workspace that is deleted or initializing, from the best source that this user may read."""

import msgspec

from proxy.api.decoding import decode, prune
from proxy.client import pager
from proxy.client.backend import BackendError
from proxy.client.directory import Directory
from proxy.client.overview import Overview, take_overview
from proxy.client.subject import Subject, served_subject
from routing.apierrors import StatusError
from routing.lifecycle import LIFECYCLES, TERMINATING, Audience
from vwgate.endpoint import Endpoint, cluster_of
from vwgate.errors import UserError
from vwgate.ops.session import Session
from vwgate.ops.shard_scan import ShardScan


async def survey(session: Session, audience: Audience | None) -> Overview:
    if audience is None and (whole := await survey_all(session)):
        return whole
    location = session.location
    try:
        if audience:
            found = await take_overview(Directory(session.backend), await _waiting_for(session, audience))
        else:
            found = await _by_types(session)
    except BackendError as error:
        raise StatusError(error.code, ". ".join(filter(None, (error.message, location.caveat)))) from None
    if location.obstacle or (location.caveat and (audience is None or audience.lifecycle is TERMINATING)):
        found.unseen.append(f"held workspaces, because {location.caveat}")
        found.failed |= location.obstacle is not None
    return found


async def survey_all(session: Session) -> Overview | None:
    """None unless this user may inspect all workspaces, or is in system:masters."""
    if answer := await session.inspect("workspaces"):
        return decode(answer, Overview)
    if session.shards is None:
        return None
    scan = ShardScan(session.backend)
    try:
        await scan.read(session)
    except StatusError as error:
        if error.code == 403:
            return None
        raise
    found = await take_overview(scan, scan.subjects.values())
    found.unseen, found.failed = scan.unseen, bool(scan.unseen)
    return found


async def _waiting_for(session: Session, audience: Audience) -> list[Subject]:
    endpoint = Endpoint(session.location.backend, audience)
    listed = [prune(bytes(raw)) for raw in await pager.items(endpoint.backend, endpoint.path, msgspec.Raw)]
    return [served_subject(raw) for raw in listed if endpoint.waits(decode(raw))]


async def _by_types(session: Session) -> Overview:
    types = await session.nearby_types()
    if not types:
        advice = session.location.obstacle or "pass --terminator or --initializer"
        raise UserError(f"this user may list neither all workspaces nor their types; {advice}")
    unseen = [
        "workspaces that are retained, or wait for no type of root or of the current workspace; to see those, you need "
        'verb "inspect" on workspaces.tenancy.kcp.io in root and a gateway, or system:masters'
    ]
    subjects: dict[str, Subject] = {}
    failed = False
    for document in types:
        for lifecycle in LIFECYCLES:
            if document.get("spec", {}).get(lifecycle.role):
                audience = Audience(lifecycle, f"{cluster_of(document)}:{document['metadata']['name']}")
                try:
                    subjects |= {subject.key: subject for subject in await _waiting_for(session, audience)}
                except BackendError as error:
                    unseen.append(f"{audience}: {error.message}")
                    failed |= error.code != 403
    found = await take_overview(Directory(session.backend), subjects.values())
    found.unseen, found.failed = unseen, failed
    return found
