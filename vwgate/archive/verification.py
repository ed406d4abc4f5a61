"""Checking every byte of an archive, which is untrusted input, and keeping the checked objects for a restore."""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import msgspec

from proxy.api.decoding import decode
from proxy.client.inventory import Resource
from routing.apierrors import excerpt
from vwgate.archive import layout
from vwgate.archive.catalog import StoredArchive, download, naming
from vwgate.archive.encryption import PrivateKeys, decrypt
from vwgate.archive.layout import ArchiveIndex, BadArchiveError, Manifest, damaged
from vwgate.archive.raw_json import fields_of
from vwgate.archive.spool import Slot, Spool, TemporaryStream
from vwgate.archive.tarball import members_of, zstd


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
    slot: Slot

    def __str__(self) -> str:
        return f"{self.resource}/{self.name}" + (f" in {self.namespace}" if self.namespace else "")


class VerifiedArchive(NamedTuple):
    stored: StoredArchive
    children: dict[str, str]
    entries: list[Entry]
    spool: Spool

    def content(self, entry: Entry) -> bytes:
        return zstd.decompress(self.spool.get(entry.slot))


async def verify(stored: StoredArchive, identities: PrivateKeys, spool: Spool) -> VerifiedArchive:
    """The store is read once, so what is restored is what was checked."""
    with naming(stored.url), closing(TemporaryStream()) as fetched, closing(TemporaryStream()) as plain:
        if stored.manifest.encrypted and not identities:
            raise BadArchiveError("it is encrypted; pass the file that has its private key with --identity")
        await download(stored, fetched)
        if stored.manifest.encrypted:
            await asyncio.to_thread(decrypt, fetched, plain, identities)
        temporary = plain if stored.manifest.encrypted else fetched
        children, entries = await asyncio.to_thread(_unpack, temporary, stored.manifest, spool)
    return VerifiedArchive(stored, children, entries, spool)


def _unpack(temporary: TemporaryStream, manifest: Manifest, spool: Spool) -> tuple[dict[str, str], list[Entry]]:
    found: dict[str, tuple[bytes, tuple[Any, ...]]] = {}
    index = None
    compressor = zstd.ZstdCompressor(1)
    for name, raw in members_of(temporary, manifest.tar_size):
        if index or name in found:
            raise damaged(f"its member {excerpt(name)} is there twice, or follows the index")
        if name == layout.INDEX_MEMBER:
            index = layout.parse_versioned(raw, ArchiveIndex, "index")
        else:
            identity = _identify(name, raw)
            slot = spool.put(compressor.compress(raw, compressor.FLUSH_FRAME))
            found[name] = hashlib.sha256(raw).digest(), (*identity, slot)
    if index is None:
        raise damaged("it has no index")
    entries = [*_match(index, found)]
    if index.described() != manifest.described() or index.objects != len(entries):
        raise damaged("its index and its manifest disagree")
    return index.children, entries


def _identify(member: str, raw: bytes) -> tuple[str, str, str, tuple[str, ...]]:
    try:
        meta = decode(fields_of(raw).get("metadata", b"null"), ArchivedMeta)
    except msgspec.DecodeError as error:
        raise damaged(f"its member {excerpt(member)} is no Kubernetes object ({error})") from None
    # Both become segments of a URL. This is Kubernetes' own rule for them.
    if not meta.name or any(part in (".", "..") or "/" in part or "%" in part for part in (meta.name, meta.namespace)):
        raise damaged(f"the object in its member {excerpt(member)} has a name that no object can have")
    owners = tuple(str(owner.get("uid")) for owner in meta.owner_references or ())
    return meta.namespace, meta.name, meta.uid, owners


def _match(index: ArchiveIndex, found: dict[str, tuple[bytes, tuple[Any, ...]]]) -> Iterator[Entry]:
    for listed in index.resources:
        # An object is in a namespace if it names one, so every resource may be addressed as a namespaced one.
        resource = Resource(listed.group, listed.version, listed.resource, listed.kind, namespaced=True)
        for name, wanted in listed.members.items():
            digest, fields = found.pop(name, (b"", ()))
            if not fields or digest.hex() != wanted:
                raise damaged(f"its member {excerpt(name)} is missing, or does not have the digest in the index")
            entry = Entry(resource, *fields)
            if name != layout.member_name(resource, entry.namespace, entry.name):
                raise damaged(f"its member {excerpt(name)} is not named after the object in it")
            yield entry
    if found:
        raise damaged(f"its member {excerpt(next(iter(found)))} is not in the index")
