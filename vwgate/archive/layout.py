"""Version 1 of the format: the index, the manifest, the names and the limits. No I/O."""

import hashlib
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, TypeVar
from urllib.parse import quote

import msgspec

from proxy.api.decoding import decode
from proxy.api.objects import Resource
from vwgate.errors import UserError

FORMAT_VERSION = 1
INDEX_MEMBER = "index.json"
PLAIN_SUFFIX = ".tar.zst"
ENCRYPTED_SUFFIX = ".tar.zst.age"
MANIFEST_SUFFIX = ".json"  # follows the archive's whole name
PATHS_FOLDER = "_paths"  # no cluster's name has an underscore
RUNS_FOLDER = "_runs"
PROBE_FILE = "_probe"
TIME_IN_NAMES = "%Y%m%dT%H%M%SZ"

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
_CLUSTER_FOLDER = re.compile(r"[a-z0-9][a-z0-9:-]*")
_OWN_FOLDER = re.compile(rf"root|[a-z0-9]{{16}}|{PATHS_FOLDER}|{RUNS_FOLDER}")
# On a disk, obstore writes NAME#1 and then renames it.
_WRITTEN = re.compile(r"([a-z0-9][a-z0-9:-]*)/\d{8}T\d{6}Z-[0-9a-f]{16}\.tar\.zst(\.age)?(\.json)?(#\d+)?")
_PATH_FILE = re.compile(r"([a-z0-9][a-z0-9-]*)@([a-z0-9][a-z0-9.-]*)")

T = TypeVar("T")


class BadArchiveError(UserError):
    """The archive is not one that this version can restore."""


class ArchiveHeader(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """What both index and manifest say. A tenant can edit `type`, and unless `confirmed`, `path` and `parent`."""

    version: int
    cluster: ClusterName
    path: str
    type: str
    parent: str  # the cluster that has its Workspace
    revision: str
    series: str  # shared by the archives of one `vwgate backup`, and empty from the archiver
    started_at: Moment
    finished_at: Moment
    deleted_at: Moment | None
    objects: int
    confirmed: bool = False  # `path` and `parent` come from Workspaces that speak for their clusters
    in_run: bool = False  # of `backup --all`, in which a child that has not changed keeps an older archive
    restored_from: str = ""  # the cluster whose archive filled it, as its Workspace says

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


class ArchivedHold(msgspec.Struct, frozen=True):
    reason: str
    by: str
    at: Moment
    freeze: bool = False


class ArchiveIndex(ArchiveHeader, frozen=True, kw_only=True):
    """Unlike the manifest it is encrypted, so whatever tells more about a tenant than its path goes here."""

    children: dict[str, ClusterName]  # by the name of the Workspace
    resources: list[ArchivedResource]
    labels: dict[str, str] | None = None  # of its Workspace, or None if that could not be read
    annotations: dict[str, str] | None = None
    managed_fields: list[dict[str, Any]] | None = None
    location: dict[str, Any] | None = None  # its Workspace's spec.location
    legal_holds: list[ArchivedHold] = []  # its own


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
    """A tenant decides how large its Workspace's labels and annotations are, up to the size of an object."""
    return MAX_OBJECT_BYTES + 1024 * objects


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
    return f"{started_at:{TIME_IN_NAMES}}-{nonce}{ENCRYPTED_SUFFIX if encrypted else PLAIN_SUFFIX}"


def is_archive_name(name: str) -> bool:
    """macOS puts a file named ._NAME beside each that it copies."""
    return name.endswith((PLAIN_SUFFIX, ENCRYPTED_SUFFIX)) and not name.rpartition("/")[2].startswith("._")


def written_for(key: str) -> str:
    """The cluster for which vwgate would write a file with this key, if any."""
    return found[1] if (found := _WRITTEN.fullmatch(key)) else ""


def is_cluster_folder(name: str) -> bool:
    return bool(_CLUSTER_FOLDER.fullmatch(name))


def is_own_folder(name: str) -> bool:
    """Whether only kcp or vwgate would choose this name."""
    return bool(_OWN_FOLDER.fullmatch(name))


def path_file(cluster: str, path: str) -> str:
    """The key of the empty file that gives a cluster's confirmed path, or none if a file cannot have that name."""
    name = f"{cluster}@{path.replace(':', '.')}"
    return f"{PATHS_FOLDER}/{name}" if _PATH_FILE.fullmatch(name) and "." not in path and len(name) <= 240 else ""


def parse_path_files(names: Iterable[str]) -> dict[str, str]:
    """Each cluster's path."""
    return {found[1]: found[2].replace(".", ":") for found in map(_PATH_FILE.fullmatch, names) if found}


def is_within(path: str, top: str) -> bool:
    return path == top or path.startswith(f"{top}:")
