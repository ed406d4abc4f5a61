"""Checking every byte of an archive, which is untrusted input, and keeping the checked objects for a restore."""

import asyncio
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import msgspec

from proxy.api.decoding import decode
from proxy.api.objects import Resource
from routing.apierrors import excerpt
from vwgate.archive import layout
from vwgate.archive.encryption import PrivateKeys, decrypt
from vwgate.archive.layout import ArchiveIndex, BadArchiveError, Manifest, damaged
from vwgate.archive.spool import Spool, TemporaryStream
from vwgate.archive.store.catalog import StoredArchive, download, naming
from vwgate.archive.tarball import members_of

_UNLISTED = Resource("", "", "")


class ArchivedMeta(msgspec.Struct, rename="camel", omit_defaults=True):
    """The part of an object's metadata that a restore reads."""

    name: str
    namespace: str = ""
    generate_name: str = ""
    uid: str = ""
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    finalizers: list[str] | None = None
    owner_references: list[dict[str, str | bool]] | None = None


class Entry(NamedTuple):
    """An archived object, without its content."""

    resource: Resource
    namespace: str
    name: str
    uid: str
    owners: tuple[str, ...]  # their UIDs
    piece: int  # its number in the spool

    def __str__(self) -> str:
        return f"{self.resource}/{self.name}" + (f" in {self.namespace}" if self.namespace else "")


class VerifiedArchive(NamedTuple):
    stored: StoredArchive
    described: ArchiveIndex  # without its resources, which the entries stand for
    entries: list[Entry]
    spool: Spool

    @property
    def children(self) -> dict[str, str]:
        return self.described.children

    def content(self, entry: Entry) -> bytes:
        return self.spool.piece(entry.piece)


async def verify(stored: StoredArchive, identities: PrivateKeys, spool: Spool) -> VerifiedArchive:
    """The store is read once, so what is restored is what was checked."""
    with naming(stored.url), closing(TemporaryStream()) as fetched, closing(TemporaryStream()) as plain:
        if stored.manifest.encrypted and not identities:
            raise BadArchiveError("it is encrypted; pass the file that has its private key with --identity")
        await download(stored, fetched)
        if stored.manifest.encrypted:
            await asyncio.to_thread(decrypt, fetched, plain, identities)
        temporary = plain if stored.manifest.encrypted else fetched
        index, entries = await asyncio.to_thread(_unpack, temporary, stored.manifest, spool)
    return VerifiedArchive(stored, index, entries, spool)


class _SeenMember(msgspec.Struct, array_like=True):
    member: str
    digest: str
    namespace: str
    name: str
    uid: str
    owners: tuple[str, ...]
    piece: int


class _WithMeta(msgspec.Struct):
    metadata: ArchivedMeta


def _unpack(temporary: TemporaryStream, manifest: Manifest, spool: Spool) -> tuple[ArchiveIndex, list[Entry]]:
    """The index comes last and is large, so what is seen before it waits on the disk."""
    index = None
    with closing(TemporaryStream()) as seen:
        for name, raw in members_of(temporary, manifest.tar_size):
            if index:
                raise damaged(f"its member {excerpt(name)} is there twice, or follows the index")
            if name == layout.INDEX_MEMBER:
                index = layout.parse_versioned(raw, ArchiveIndex, "index")
            else:
                seen.write(msgspec.json.encode(_identify(name, raw, spool)) + b"\n")
            del raw
        if index is None:
            raise damaged("it has no index")
        entries = [*_match(index, map(msgspec.json.Decoder(_SeenMember).decode, seen.reader()))]
    if index.described() != manifest.described() or index.objects != len(entries):
        raise damaged("its index and its manifest disagree")
    return msgspec.structs.replace(index, resources=[]), entries


def _identify(member: str, raw: bytes, spool: Spool) -> _SeenMember:
    try:
        meta = decode(raw, _WithMeta).metadata
    except msgspec.DecodeError as error:
        raise damaged(f"its member {excerpt(member)} is no Kubernetes object ({error})") from None
    # Both become segments of a URL. This is Kubernetes' own rule for them.
    if not meta.name or any(part in (".", "..") or "/" in part or "%" in part for part in (meta.name, meta.namespace)):
        raise damaged(f"the object in its member {excerpt(member)} has a name that no object can have")
    owners = tuple(str(owner.get("uid")) for owner in meta.owner_references or ())
    digest = hashlib.sha256(raw).hexdigest()
    return _SeenMember(member, digest, meta.namespace, meta.name, meta.uid, owners, spool.add(raw))


def _match(index: ArchiveIndex, members: Iterable[_SeenMember]) -> Iterator[Entry]:
    """It empties the index's lists of members as it goes."""
    by_folder = {}
    for listed in index.resources:
        # An object is in a namespace if it names one, so every resource may be addressed as a namespaced one.
        resource = Resource(listed.group, listed.version, listed.resource, listed.kind, namespaced=True)
        by_folder[_folder_of(layout.member_name(resource, "", "any"))] = resource, listed.members
    for seen in members:
        resource, digests = by_folder.get(_folder_of(seen.member), (_UNLISTED, {}))
        if seen.member != layout.member_name(resource, seen.namespace, seen.name):
            raise damaged(f"its member {excerpt(seen.member)} is not in the index, or not named after the object in it")
        if digests.pop(seen.member, None) != seen.digest:
            raise damaged(f"its member {excerpt(seen.member)} is there twice, or does not have the digest in the index")
        yield Entry(resource, sys.intern(seen.namespace), seen.name, seen.uid, seen.owners, seen.piece)
    for missing in (member for listed in index.resources for member in listed.members):
        raise damaged(f"its member {excerpt(missing)} is missing")


def _folder_of(member: str) -> str:
    return member.partition("/")[2].partition("/")[0]
