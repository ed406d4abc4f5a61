"""Version 1 of the format: the index, the manifest, the names and the limits. No I/O."""

import hashlib
import re
from datetime import datetime
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import msgspec

from proxy.api.decoding import decode
from proxy.client.inventory import Resource
from vwgate.errors import UserError

FORMAT_VERSION = 1
INDEX_MEMBER = "index.json"
PLAIN_SUFFIX = ".tar.zst"
ENCRYPTED_SUFFIX = ".tar.zst.age"
MANIFEST_SUFFIX = ".json"  # follows the archive's whole name

# No workspace comes near these. They bound what a hostile archive can make its reader do.
MAX_OBJECT_BYTES = 16 * 2**20
MAX_OBJECTS = 1_000_000
MAX_TAR_BYTES = 16 * 2**30
MAX_MANIFEST_BYTES = 64 * 2**10

ClusterName = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9][a-z0-9:-]{0,252}\Z")]
Moment = Annotated[datetime, msgspec.Meta(tz=True)]
_Segment = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9][a-z0-9.-]*\Z")]
_Group = Annotated[str, msgspec.Meta(pattern=r"\A([a-z0-9][a-z0-9.-]*)?\Z")]
_UNRESERVED = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")

T = TypeVar("T")


class BadArchiveError(UserError):
    """The archive is not one that this version can restore."""


class ArchiveHeader(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """What both the index and the manifest say. A tenant can edit `path`, `type` and `parent`."""

    version: int
    cluster: ClusterName
    path: str
    type: str
    parent: str  # the cluster that has its Workspace
    revision: str
    series: str  # shared by the archives of one `vwgate backup`
    started_at: Moment
    finished_at: Moment
    deleted_at: Moment | None  # only in an archive that the terminator made
    objects: int

    def described(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ArchiveHeader.__struct_fields__}


class Manifest(ArchiveHeader, frozen=True, kw_only=True):
    encrypted: bool
    size: Annotated[int, msgspec.Meta(gt=0, le=MAX_TAR_BYTES)]
    sha256: str
    tar_size: Annotated[int, msgspec.Meta(le=MAX_TAR_BYTES)]


class ArchivedResource(msgspec.Struct, frozen=True):
    group: _Group
    version: _Segment
    resource: _Segment
    kind: str
    members: dict[str, str]  # the SHA-256 of each, by its name


class ArchiveIndex(ArchiveHeader, frozen=True, kw_only=True):
    children: dict[str, ClusterName]  # by the name of the Workspace
    resources: list[ArchivedResource]


class _Versioned(msgspec.Struct):
    version: int


def parse_versioned(raw: bytes, kind: type[T], what: str) -> T:
    """The version is read first, since a later one may have other fields."""
    try:
        version = decode(raw, _Versioned).version
        if version != FORMAT_VERSION:
            raise BadArchiveError(
                f"its {what} has format version {version}, and this vwgate reads version {FORMAT_VERSION}; "
                "use a newer vwgate"
            )
        return decode(raw, kind)
    except msgspec.DecodeError as error:
        raise damaged(f"its {what} cannot be read ({error})") from None


def damaged(why: str) -> BadArchiveError:
    return BadArchiveError(f"{why}; it is damaged or was altered, so use another archive")


def max_index_bytes(objects: int) -> int:
    return 2**20 + 1024 * objects


def member_name(resource: Resource, namespace: str, name: str) -> str:
    """It always fits a ustar header, and cannot lead out of the folder in which it is unpacked."""
    inside = f"{_file_name(namespace, 63)}/" if namespace else ""
    return f"objects/{_file_name(str(resource), 80)}/{inside}{_file_name(name, 95)}.json"


def _file_name(text: str, limit: int) -> str:
    if len(text) <= limit and _UNRESERVED.fullmatch(text):
        return text
    escaped = re.sub(r"\A[.-]|~", lambda found: f"%{ord(found[0]):02X}", quote(text, safe=""))
    if len(escaped) <= limit:
        return escaped
    return f"{escaped[: limit - 33]}~{hashlib.sha256(text.encode()).hexdigest()[:32]}"


def archive_name(started_at: datetime, nonce: str, *, encrypted: bool) -> str:
    return f"{started_at:%Y%m%dT%H%M%SZ}-{nonce}{ENCRYPTED_SUFFIX if encrypted else PLAIN_SUFFIX}"


def is_archive_name(name: str) -> bool:
    return name.endswith((PLAIN_SUFFIX, ENCRYPTED_SUFFIX))
