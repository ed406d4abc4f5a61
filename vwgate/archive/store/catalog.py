"""The archives in a store: adding one, finding them, and choosing a child's."""

import hashlib
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from proxy.client.tasks import for_each
from vwgate.archive import layout
from vwgate.archive.layout import MANIFEST_SUFFIX, BadArchiveError, Manifest, damaged
from vwgate.archive.spool import TemporaryStream
from vwgate.archive.store.folder import Folder, NoSuchFileError, StoredFile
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
    await create_checked(folder, key, content)
    if manifest.confirmed and (path_file := layout.path_file(manifest.cluster, manifest.path)):
        with suppress(UserError):  # it only makes a search quicker
            await folder.touch(path_file)
    with closing(TemporaryStream()) as text:
        text.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        await create_checked(folder, key + MANIFEST_SUFFIX, text)
    return StoredArchive(folder, key, manifest)


async def create_checked(folder: Folder, key: str, content: TemporaryStream) -> None:
    try:
        await folder.create(key, content)
    except UserError:
        with suppress(UserError):  # a bucket may have stored it, and only the answer was lost
            if not folder.is_local and await _holds(folder, key, content):
                return
        raise
    if not await _holds(folder, key, content):
        raise UserError(f"{folder.url_of(key)} does not hold what was written to it; check the store")


async def _holds(folder: Folder, key: str, content: TemporaryStream) -> bool:
    digest = hashlib.sha256()
    async for part in folder.read(key, await folder.size(key)):
        digest.update(part)
    return digest.digest() == content.digest.digest()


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
    return await stored_at(folder, key)


async def stored_at(folder: Folder, key: str) -> StoredArchive:
    try:
        size = await folder.size(key + MANIFEST_SUFFIX)
    except NoSuchFileError:
        await folder.size(key)
        raise BadArchiveError(
            f"{folder.url_of(key)} has no manifest, so it may be incomplete; "
            f"if you copied it, copy {key}{MANIFEST_SUFFIX} too"
        ) from None
    return await _read_manifest(folder, key, size)


async def complete_keys(folder: Folder) -> set[str]:
    """The archives that have a manifest, which is not read."""
    files = await folder.files()
    return {key for key in files if key + MANIFEST_SUFFIX in files and layout.is_archive_name(key)}


async def list_archives(folder: Folder, cluster: str = "") -> tuple[list[StoredArchive], list[str]]:
    """The complete archives, oldest first, and what is wrong with each of the others."""
    complete, problems = await read_manifests(folder, await folder.files(cluster))
    return complete, sorted(problems.values())


async def read_manifests(folder: Folder, files: Mapping[str, StoredFile]) -> tuple[list[StoredArchive], dict[str, str]]:
    """The complete archives among these files, and by its key, what is wrong with each of the others."""
    sizes = {key: file.size for key, file in files.items()}
    keys = sorted({k for key in sizes if layout.is_archive_name(k := key.removesuffix(MANIFEST_SUFFIX))})
    complete, problems = [], {}

    async def read(key: str) -> None:
        try:
            if key + MANIFEST_SUFFIX not in sizes:
                raise BadArchiveError(f"{folder.url_of(key)} has no manifest, so it was not finished")
            stored = await _read_manifest(folder, key, sizes[key + MANIFEST_SUFFIX])
            if sizes.get(key) != stored.manifest.size:
                raise BadArchiveError(f"{stored.url} is missing, or does not have the size in its manifest")
            complete.append(stored)
        except BadArchiveError as error:
            problems[key] = str(error)
        except NoSuchFileError:
            problems[key] = f"{folder.url_of(key)} was deleted a moment ago"

    await for_each(keys, read, 8)
    return oldest_first(complete), problems


def oldest_first(archives: Iterable[StoredArchive]) -> list[StoredArchive]:
    return sorted(archives, key=lambda stored: (stored.manifest.started_at, stored.key))


async def _read_manifest(folder: Folder, key: str, size: int) -> StoredArchive:
    with naming(folder.url_of(key)):
        if size > layout.MAX_MANIFEST_BYTES:
            raise damaged("its manifest is too large")
        raw = b"".join([part async for part in folder.read(key + MANIFEST_SUFFIX, size)])
        return StoredArchive(folder, key, layout.parse_versioned(raw, Manifest, "manifest"))


def belong_together(parent: Manifest, child: Manifest) -> bool:
    """Whether one backup made both, a run found the child unchanged, or both show their workspace as it was deleted."""
    if parent.deleted_at and not parent.series:
        return child.deleted_at is not None
    return child.series == parent.series or (parent.in_run and child.in_run and child.started_at <= parent.started_at)


def choose_child(
    parent: Manifest, cluster: str, candidates: Iterable[StoredArchive], at: datetime | None = None
) -> StoredArchive | None:
    """The last that belongs with the parent's archive, or else the nearest to it in time.

    Later runs reuse a parent's archive while its children change, so with `at` all before that time belong with it.
    A tenant can make a Workspace name any cluster, so the child must name the parent too.
    """
    own = [one for one in candidates if (one.manifest.cluster, one.manifest.parent) == (cluster, parent.cluster)]
    together = [one for one in own if belong_together(parent, one.manifest)]
    if at and parent.in_run:
        together += (one for one in own if one.manifest.started_at <= at)
    if together:
        return oldest_first(together)[-1]
    return min(own, key=lambda one: abs(one.manifest.started_at - parent.started_at), default=None)
