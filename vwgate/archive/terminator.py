"""The ready-made terminator. It releases a workspace once the store holds its archive."""

from contextlib import closing
from functools import partial
from urllib.parse import unquote

import structlog
from msgspec.structs import replace

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.history import Archive
from proxy.api.records import State, UnreadableRecordError, parse_record
from proxy.api.workspace_metadata import WorkspaceMetadata
from proxy.client.backend import Backend
from proxy.client.retry import with_retries
from routing.lifecycle import TERMINATING, Audience
from vwgate.archive.backup import Destination, Origin, make_archive
from vwgate.archive.kinds import Doc
from vwgate.archive.place import Place, by_its_own_word
from vwgate.archive.progress import ProgressBar
from vwgate.endpoint import Endpoint, cluster_of, split_server
from vwgate.errors import UserError
from vwgate.kit.workspace import Workspace
from vwgate.kubeconfig import KubeconfigCredentialSource

_SWEEP_CONDITION = "WorkspaceContentDeleted"  # kcp adds it, true or false, when it starts to sweep

log = structlog.get_logger()


def is_held(logical_cluster: Doc) -> bool:
    """Whether kcp has left the content of a deleted workspace alone so far."""
    try:
        record = parse_record(logical_cluster["metadata"]["annotations"], cluster_of(logical_cluster))
    except UnreadableRecordError:
        return False
    conditions = logical_cluster.get("status", {}).get("conditions") or ()
    swept = any(condition.get("type") == _SWEEP_CONDITION for condition in conditions)
    return record is not None and record.state is State.HELD and not swept


async def archive_deleted(
    credentials: KubeconfigCredentialSource, destination: Destination, workspace: Workspace
) -> Archive:
    base = split_server(workspace.server).base
    prefix = workspace.server.removeprefix(base)
    audience = Audience(TERMINATING, unquote(prefix.split("/")[3]))
    with closing(Backend(base, credentials)) as backend:

        async def read_held() -> bytes:
            target = prefix + kcp.cluster_path(workspace.cluster).removeprefix(kcp.prefix_of(workspace.cluster))
            raw = await with_retries(partial(backend.call, "GET", target))
            if not is_held(decode(raw)):
                raise UserError(
                    "its content is not held, so kcp may have removed some of it; annotate the terminator's type "
                    'vwgate/hold-content: "true", and let this workspace go with `vwgate release`'
                )
            return raw

        raw = await read_held()
        metadata = await with_retries(partial(Endpoint(backend, audience).workspace, workspace.cluster))
        place = replace(_place(decode(raw), metadata), deleted_at=workspace.deletion_timestamp)
        origin = Origin(backend=backend, prefix=prefix, place=place, logical_cluster=raw, confirm=read_held)
        stored = (await make_archive(origin, destination, ProgressBar())).stored
    manifest = stored.manifest
    log.info("archived", cluster=manifest.cluster, url=stored.url, objects=manifest.objects, bytes=manifest.size)
    return Archive(stored.url, manifest.sha256)


def _place(logical_cluster: Doc, metadata: WorkspaceMetadata) -> Place:
    """The gateway shows a held cluster only if it has signed its record, so the type in that is true."""
    place = by_its_own_word(logical_cluster)
    record = parse_record(logical_cluster["metadata"]["annotations"], place.cluster)
    place = replace(place, type="" if record and record.type else place.type).with_record(record)
    if not metadata.path:  # as from an earlier gateway
        return place
    place = replace(place, path=metadata.path, parent=metadata.parent)
    known = bool(metadata.annotations)  # kcp gives every Workspace some
    labels, annotations = (metadata.labels, metadata.annotations) if known else (None, None)
    return replace(place, claimed="" if place.confirmed else place.claimed, labels=labels, annotations=annotations)
