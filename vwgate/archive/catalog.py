"""The archives in a store: adding one, finding them, and choosing a child's."""

import asyncio
import hashlib
import secrets
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import msgspec

from vwgate.archive import layout
from vwgate.archive.folder import Folder, NoSuchFileError
from vwgate.archive.layout import MANIFEST_SUFFIX, BadArchiveError, Manifest, damaged
from vwgate.archive.spool import TemporaryStream
from vwgate.errors import UserError


class StoredArchive(NamedTuple):
    folder: Folder
    key: str
    manifest: Manifest

    @property
    def url(self) -> str:
        return self.folder.url_of(self.key)

    def document(self) -> dict[str, Any]:
        return {"url": self.url, **msgspec.to_builtins(self.manifest)}


@contextmanager
def naming(url: str) -> Iterator[None]:
    try:
        yield
    except BadArchiveError as error:
        raise BadArchiveError(f"{url}: {error}") from None


async def publish(folder: Folder, content: TemporaryStream, manifest: Manifest) -> StoredArchive:
    """The manifest marks an archive complete, so it is written only once the store has given back every byte."""
    name = layout.archive_name(manifest.started_at, secrets.token_hex(8), encrypted=manifest.encrypted)
    key = f"{manifest.cluster}/{name}"
    await _create_checked(folder, key, content)
    with closing(TemporaryStream()) as text:
        text.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        await _create_checked(folder, key + MANIFEST_SUFFIX, text)
    return StoredArchive(folder, key, manifest)


async def _create_checked(folder: Folder, key: str, content: TemporaryStream) -> None:
    await folder.create(key, content)
    digest = hashlib.sha256()
    async for part in folder.read(key, await folder.size(key)):
        digest.update(part)
    if digest.digest() != content.digest.digest():
        raise UserError(f"{folder.url_of(key)} does not hold what was written to it; check the store")


async def download(stored: StoredArchive, temporary: TemporaryStream) -> None:
    size, manifest = await stored.folder.size(stored.key), stored.manifest
    if size != manifest.size:
        raise damaged(f"it has {size:,} bytes, and its manifest says {manifest.size:,}")
    async for part in stored.folder.read(stored.key, size):
        temporary.write(part)
    if temporary.digest.hexdigest() != manifest.sha256:
        raise damaged("it does not have the SHA-256 in its manifest")


async def locate(url: str) -> StoredArchive:
    """The archive at this URL, or whose manifest is."""
    folder, name = Folder(url).split()
    key = name.removesuffix(MANIFEST_SUFFIX)
    if not layout.is_archive_name(key):
        raise UserError(f"{url} is not one archive; give a URL that `vwgate archives list` prints")
    try:
        size = await folder.size(key + MANIFEST_SUFFIX)
    except NoSuchFileError:
        await folder.size(key)
        raise BadArchiveError(
            f"{url} has no manifest, so it may be incomplete; if you copied it, copy {key}{MANIFEST_SUFFIX} too"
        ) from None
    return await _read_manifest(folder, key, size)


async def list_archives(folder: Folder, cluster: str | None = None) -> tuple[list[StoredArchive], list[str]]:
    """The complete archives, oldest first, and what is wrong with each of the others."""
    sizes = await folder.sizes(cluster)
    keys = iter(sorted({k for key in sizes if layout.is_archive_name(k := key.removesuffix(MANIFEST_SUFFIX))}))
    complete, problems = [], []

    async def read() -> None:
        for key in keys:
            try:
                if key + MANIFEST_SUFFIX not in sizes:
                    raise BadArchiveError(f"{folder.url_of(key)} has no manifest, so it was not finished")
                stored = await _read_manifest(folder, key, sizes[key + MANIFEST_SUFFIX])
                if sizes.get(key) != stored.manifest.size:
                    raise BadArchiveError(f"{stored.url} is missing, or does not have the size in its manifest")
                complete.append(stored)
            except BadArchiveError as error:
                problems.append(str(error))

    await asyncio.gather(*(read() for _ in range(8)))
    return sorted(complete, key=lambda stored: (stored.manifest.started_at, stored.key)), sorted(problems)


async def _read_manifest(folder: Folder, key: str, size: int) -> StoredArchive:
    with naming(folder.url_of(key)):
        if size > layout.MAX_MANIFEST_BYTES:
            raise damaged("its manifest is too large")
        raw = b"".join([part async for part in folder.read(key + MANIFEST_SUFFIX, size)])
        return StoredArchive(folder, key, layout.parse_versioned(raw, Manifest, "manifest"))


def belong_together(parent: Manifest, child: Manifest) -> bool:
    """Whether one backup made both, or both show their workspace as it was deleted."""
    return child.deleted_at is not None if parent.deleted_at else child.series == parent.series


def choose_child(parent: Manifest, cluster: str, candidates: Iterable[StoredArchive]) -> StoredArchive | None:
    """The last that belongs with the parent's archive, or else the nearest to it in time.

    A tenant can make a Workspace name any cluster, so the child must name the parent too.
    """
    own = [one for one in candidates if (one.manifest.cluster, one.manifest.parent) == (cluster, parent.cluster)]
    if together := [one for one in own if belong_together(parent, one.manifest)]:
        return max(together, key=lambda one: one.manifest.started_at)
    return min(own, key=lambda one: abs(one.manifest.started_at - parent.started_at), default=None)
