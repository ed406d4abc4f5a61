"""The ready-made terminator. It releases a workspace once the store holds its archive."""

from contextlib import closing
from functools import partial

import structlog

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.records import State, UnreadableRecordError, parse_record
from proxy.client.backend import Backend
from vwgate.archive.backup import Destination, Origin, make_archive
from vwgate.archive.kinds import Doc
from vwgate.archive.progress import ProgressBar
from vwgate.archive.retries import with_retries
from vwgate.endpoint import cluster_of, split_server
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
) -> None:
    base = split_server(workspace.server).base
    prefix = workspace.server.removeprefix(base)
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

        origin = Origin(
            backend=backend,
            prefix=prefix,
            logical_cluster=await read_held(),
            deleted_at=workspace.deletion_timestamp,
            confirm=read_held,
        )
        stored, _ = await make_archive(origin, destination, ProgressBar())
    manifest = stored.manifest
    log.info("archived", cluster=manifest.cluster, url=stored.url, objects=manifest.objects, bytes=manifest.size)
