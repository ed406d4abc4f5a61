"""Making the archive of a workspace, and of those below it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.durations import now
from proxy.client.backend import Backend, BackendError
from proxy.client.backoff import Backoff
from proxy.client.inventory import Resource
from vwgate.archive.catalog import StoredArchive, publish
from vwgate.archive.encryption import PublicKeys, encrypt
from vwgate.archive.folder import Folder
from vwgate.archive.kinds import LOGICAL_CLUSTERS, Doc
from vwgate.archive.layout import ArchiveIndex, Manifest
from vwgate.archive.progress import ProgressBar
from vwgate.archive.retries import with_retries
from vwgate.archive.snapshot import Snapshot, StaleRevisionError, current_revision
from vwgate.archive.spool import TemporaryStream
from vwgate.archive.tarball import Packer
from vwgate.endpoint import cluster_of
from vwgate.errors import UserError

_TYPE_ANNOTATION = "internal.tenancy.kcp.io/type"
_LOGICAL_CLUSTER = Resource("core.kcp.io", "v1alpha1", "logicalclusters", "LogicalCluster")
_MAX_NAME = 253
_ATTEMPTS = 6
_BACKOFF = Backoff(0.25, 4.0)


@dataclass(frozen=True)
class Destination:
    folder: Folder
    recipients: PublicKeys  # with none, archives are not encrypted


@dataclass(frozen=True, kw_only=True)
class Origin:
    """A workspace to archive."""

    backend: Backend
    prefix: str
    logical_cluster: bytes
    series: str = ""
    deleted_at: datetime | None = None  # set if `prefix` is a terminator's endpoint
    confirm: Callable[[], Awaitable[object]] | None = None  # raises if what has been read must not be stored


async def make_archive(
    origin: Origin, destination: Destination, progress: ProgressBar
) -> tuple[StoredArchive, dict[str, str]]:
    """Returns the archive, which the store has been seen to hold, and the clusters of the workspace's children."""
    failures = 0
    while True:
        with closing(TemporaryStream()) as plain, closing(TemporaryStream()) as encrypted:
            try:
                index, tar_size = await _capture(origin, plain, progress)
            except StaleRevisionError as error:
                if (failures := failures + 1) == _ATTEMPTS:
                    raise
                await asyncio.sleep(_BACKOFF.delay(failures, error))
                continue
            if origin.confirm:
                await origin.confirm()
            progress.begin(f"Storing {index.path}")
            if destination.recipients:
                await asyncio.to_thread(encrypt, plain, encrypted, destination.recipients)
            content = encrypted if destination.recipients else plain
            manifest = Manifest(
                **index.described(),
                encrypted=content is encrypted,
                size=content.size,
                sha256=content.digest.hexdigest(),
                tar_size=tar_size,
            )
            return await publish(destination.folder, content, manifest), index.children


async def _capture(origin: Origin, temporary: TemporaryStream, progress: ProgressBar) -> tuple[ArchiveIndex, int]:
    document, started_at = decode(origin.logical_cluster), now()
    annotations = document["metadata"]["annotations"]
    path = kcp.shown_path(annotations) or cluster_of(document)
    progress.begin(f"Reading {path}")
    revision = await current_revision(origin.backend, origin.prefix)
    packer = Packer(temporary, started_at.timestamp())

    def take(resource: Resource, objects: list[bytes]) -> None:
        packer.add(resource, objects)
        progress.advance(len(objects))

    # A terminator's endpoint serves LogicalClusters itself, and has no past revisions of them.
    if origin.deleted_at:
        take(_LOGICAL_CLUSTER, [origin.logical_cluster])
    snapshot = Snapshot(origin.backend, origin.prefix, revision)
    await snapshot.read(take, without=LOGICAL_CLUSTERS if origin.deleted_at else "")
    index = packer.finish(
        cluster=cluster_of(document),
        path=path,
        type=annotations.get(_TYPE_ANNOTATION, "")[:_MAX_NAME],
        parent=_parent_of(document),
        revision=revision,
        series=origin.series,
        started_at=started_at,
        finished_at=now(),
        deleted_at=origin.deleted_at,
    )
    return index, packer.tar_size


def _parent_of(logical_cluster: Doc) -> str:
    return str(logical_cluster.get("spec", {}).get("owner", {}).get("cluster", ""))[:_MAX_NAME]


async def back_up(
    backend: Backend, workspace: str, destination: Destination, progress: ProgressBar, *, recursive: bool
) -> AsyncIterator[tuple[str, StoredArchive | UserError]]:
    """Each workspace's path, with its archive or why it has none. A child that fails does not stop the others."""
    series, waiting, seen = secrets.token_hex(8), [(workspace, workspace, "")], set()
    while waiting:
        path, name, parent = waiting.pop()
        try:
            raw = await _read_living(backend, path, name)
            cluster = cluster_of(document := decode(raw))
            if cluster in seen or (parent and parent != _parent_of(document)):
                raise UserError(f"its Workspace names the cluster {cluster}, which belongs to another Workspace")
            seen.add(cluster)
            origin = Origin(backend=backend, prefix=kcp.prefix_of(cluster), logical_cluster=raw, series=series)
            stored, children = await make_archive(origin, destination, progress)
        except (UserError, BackendError) as error:
            if not parent:
                raise
            yield path, UserError(error)
            continue
        yield path, stored
        if recursive:
            waiting += [(f"{path}:{child}", children[child], cluster) for child in sorted(children, reverse=True)]


async def _read_living(backend: Backend, path: str, name: str) -> bytes:
    try:
        raw = await with_retries(partial(backend.call, "GET", kcp.cluster_path(name)))
    except BackendError as error:
        if error.code not in (403, 404):
            raise
        raise UserError(
            f"cannot read workspace {path} ({error}); check its path, and that you may get and list everything in it"
        ) from None
    if decode(raw)["metadata"].get("deletionTimestamp"):
        raise UserError(f"kcp is already removing the content of {path}, so an archive would be incomplete")
    return raw
