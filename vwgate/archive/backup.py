"""Making the archive of one workspace."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from proxy.api import kcp
from proxy.api.decoding import decode
from proxy.api.durations import now
from proxy.api.objects import Resource
from proxy.client.backend import Backend
from proxy.client.backoff import Backoff
from proxy.client.retry import with_retries
from vwgate.archive.encryption import PublicKeys, encrypt
from vwgate.archive.fingerprint import Stamped
from vwgate.archive.kinds import LOGICAL_CLUSTERS
from vwgate.archive.layout import ArchiveIndex, Manifest
from vwgate.archive.place import Place
from vwgate.archive.progress import ProgressBar
from vwgate.archive.snapshot import Snapshot, StaleRevisionError, current_revision
from vwgate.archive.spool import TemporaryStream
from vwgate.archive.store.catalog import StoredArchive, publish
from vwgate.archive.store.folder import Folder
from vwgate.archive.tarball import Packer
from vwgate.errors import UserError

_LOGICAL_CLUSTER = Resource("core.kcp.io", "v1alpha1", "logicalclusters", "LogicalCluster")
_ATTEMPTS = 6
_BACKOFF = Backoff(0.25, 4.0)


class SweptError(UserError):
    """kcp has begun to remove the workspace's content."""


@dataclass(frozen=True)
class Destination:
    folder: Folder
    recipients: PublicKeys  # with none, archives are not encrypted


@dataclass(frozen=True, kw_only=True)
class Origin:
    """A workspace to archive."""

    backend: Backend
    prefix: str
    place: Place
    series: str = ""
    in_run: bool = False
    # A terminator's endpoint serves LogicalClusters itself, and has no past revisions of them.
    logical_cluster: bytes = b""
    confirm: Callable[[], Awaitable[object]] | None = None  # raises if what has been read must not be stored


class Shortcut(NamedTuple):
    """What is known of a workspace already, and saves most of the requests for a small one."""

    revision: str
    kinds: Callable[[Resource], bool]  # whether it had any objects of a resource at that revision
    discovered: Mapping[str, list[Resource]] | None  # if that has all of those resources


class NewArchive(NamedTuple):
    stored: StoredArchive  # which the store has been seen to hold
    children: dict[str, str]  # their clusters, by name
    fingerprint: int


class BackupResult(StrEnum):
    ARCHIVED = "Archived"
    UNCHANGED = "Unchanged"
    DELETED = "Deleted"  # and so left out
    FAILED = "Failed"


class BackupItem(NamedTuple):
    """What a command reports of one workspace."""

    path: str
    cluster: str
    result: BackupResult
    stored: StoredArchive | None = None  # if it is new
    url: str = ""  # of an earlier archive that is still good
    error: str = ""

    def document(self) -> dict[str, Any]:
        own = {"path": self.path, "cluster": self.cluster, "result": self.result, "url": self.url, "error": self.error}
        return own | (self.stored.document() if self.stored else {})


async def make_archive(origin: Origin, destination: Destination, progress: ProgressBar) -> NewArchive:
    attempt = partial(archive_once, origin, destination, progress)
    return await with_retries(
        attempt, lambda error: isinstance(error, StaleRevisionError), attempts=_ATTEMPTS, backoff=_BACKOFF
    )


async def archive_once(
    origin: Origin, destination: Destination, progress: ProgressBar, shortcut: Shortcut | None = None
) -> NewArchive:
    with closing(TemporaryStream()) as plain, closing(TemporaryStream()) as encrypted:
        index, tar_size, fingerprint = await _capture(origin, plain, progress, shortcut)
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
        return NewArchive(await publish(destination.folder, content, manifest), index.children, fingerprint)


async def _capture(
    origin: Origin, temporary: TemporaryStream, progress: ProgressBar, shortcut: Shortcut | None
) -> tuple[ArchiveIndex, int, int]:
    path, started_at, fingerprint, exists = origin.place.shown, now(), 0, False
    progress.begin(f"Reading {path}")
    shortcut = shortcut or Shortcut(await current_revision(origin.backend, origin.prefix), lambda _: True, None)
    packer = Packer(temporary, started_at.timestamp())

    def take(resource: Resource, objects: list[bytes]) -> None:
        nonlocal fingerprint, exists
        if str(resource) == LOGICAL_CLUSTERS:
            exists = True
            if not origin.logical_cluster and decode(objects[0], kcp.Object).metadata.deletion_timestamp:
                raise SweptError(f"kcp is already removing the content of {path}, so an archive would be incomplete")
        packer.add(resource, objects)
        fingerprint += sum(decode(raw, Stamped).term for raw in objects)
        progress.advance(len(objects))

    def is_listed(resource: Resource) -> bool:
        return not origin.logical_cluster if str(resource) == LOGICAL_CLUSTERS else shortcut.kinds(resource)

    if origin.logical_cluster:
        take(_LOGICAL_CLUSTER, [origin.logical_cluster])
    snapshot = Snapshot(origin.backend, origin.prefix, shortcut.revision)
    await snapshot.read(take, only=is_listed, discovered=shortcut.discovered)
    if not exists:  # system:masters gets empty lists from a shard that does not have the cluster
        raise UserError(f"the shard no longer has the cluster of {path}; it is gone, or has moved")
    index = packer.finish(
        **origin.place.in_index(),
        revision=shortcut.revision,
        series=origin.series,
        in_run=origin.in_run,
        started_at=started_at,
        finished_at=now(),
    )
    return index, packer.tar_size, fingerprint
