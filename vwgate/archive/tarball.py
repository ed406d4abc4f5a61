"""Writing and reading the .tar.zst, as a stream.

Only plain ustar members are written or accepted. Links, extended headers and sparse files are never interpreted.
"""

import hashlib
import io
import tarfile
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from proxy.api.decoding import decode
from proxy.api.objects import Resource
from proxy.api.tenancy import parse_workspace
from routing.apierrors import excerpt
from vwgate.archive import layout
from vwgate.archive.kinds import WORKSPACES
from vwgate.archive.layout import ArchivedResource, ArchiveIndex, damaged
from vwgate.archive.spool import TemporaryStream, zstd
from vwgate.errors import UserError

__all__ = ["Packer", "members_of", "zstd"]

_READ_BYTES = 2**17
_END = bytes(2 * tarfile.BLOCKSIZE)
_MAX_WINDOW_LOG = 24  # 16 MiB, which bounds the decompressor's memory


class _ObjectName(msgspec.Struct):
    name: str
    namespace: str = ""


class _NamedObject(msgspec.Struct):
    metadata: _ObjectName
    kind: str = ""


class Packer:
    def __init__(self, temporary: TemporaryStream, seconds: float) -> None:
        """`seconds` is the modification time of every member."""
        self.objects = 0
        self.tar_size = 0
        self._temporary = temporary
        self._seconds = int(seconds)
        self._compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})
        self._resources: dict[Resource, ArchivedResource] = {}
        self._children: dict[str, str] = {}

    def add(self, resource: Resource, objects: Iterable[bytes]) -> None:
        blocks = []
        for raw in objects:
            found = decode(raw, _NamedObject)
            if resource not in self._resources:
                kind = found.kind or resource.kind
                self._resources[resource] = ArchivedResource(*resource[:3], kind=kind, members={})
            members = self._resources[resource].members
            name = layout.member_name(resource, found.metadata.namespace, found.metadata.name)
            if name in members or len(raw) > layout.MAX_OBJECT_BYTES:
                raise UserError(f"the server listed {name} twice, or it is larger than an archive allows")
            members[name] = hashlib.sha256(raw).hexdigest()
            blocks.append(self._member(name, raw))
            if str(resource) == WORKSPACES and (cluster := parse_workspace(raw).leads_to):
                self._children[found.metadata.name] = cluster
        self.objects += len(blocks)
        self._write(b"".join(blocks))

    def finish(self, **described: Any) -> ArchiveIndex:
        resources = sorted(self._resources.values(), key=lambda found: (found.group, found.resource))
        index = ArchiveIndex(
            version=layout.FORMAT_VERSION,
            objects=self.objects,
            children=self._children,
            resources=resources,
            **described,
        )
        raw = msgspec.json.encode(index)
        layout.parse_versioned(raw, ArchiveIndex, "index")  # what could not be restored must not pass for an archive
        self._write(self._member(layout.INDEX_MEMBER, raw) + _END)
        self._temporary.write(self._compressor.flush())
        return index

    def _member(self, name: str, content: bytes) -> bytes:
        header = tarfile.TarInfo(name)
        header.size, header.mtime, header.mode = len(content), self._seconds, 0o600
        return header.tobuf(tarfile.USTAR_FORMAT) + content + bytes(-len(content) % tarfile.BLOCKSIZE)

    def _write(self, data: bytes) -> None:
        self.tar_size += len(data)
        if self.tar_size > layout.MAX_TAR_BYTES or self.objects > layout.MAX_OBJECTS:
            raise UserError(
                f"an archive holds at most {layout.MAX_OBJECTS:,} objects and {layout.MAX_TAR_BYTES >> 30} GiB, "
                "and this workspace has more"
            )
        self._temporary.write(self._compressor.compress(data))


def members_of(temporary: TemporaryStream, tar_size: int) -> Iterator[tuple[str, bytes]]:
    """Each member's name and content. It never expands more than `tar_size` bytes."""
    left = tar_size

    def take(count: int) -> bytes:
        nonlocal left
        left -= count
        if left < 0:
            raise damaged("it expands to more than its manifest says")
        if len(data := stream.read(count)) < count:
            raise damaged("it is cut short")
        return data

    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG}
    try:
        with io.BufferedReader(zstd.ZstdFile(temporary.reader(), options=options), _READ_BYTES) as stream:
            count = 0
            while any(block := take(tarfile.BLOCKSIZE)):
                name, size = _parse_header(block, count)
                yield name, take(size)
                take(-size % tarfile.BLOCKSIZE)
                count += 1
            if left > tarfile.RECORDSIZE or any(take(left)) or stream.read(1):
                raise damaged("it does not end where its manifest says")
    except (zstd.ZstdError, EOFError, tarfile.TarError) as error:
        raise damaged(f"it is not a whole .tar.zst ({error})") from None


def _parse_header(block: bytes, before: int) -> tuple[str, int]:
    """The name and the size. tarfile's own parser would take a third of the time of a whole check."""
    prefix, name = (part.partition(b"\0")[0].decode(errors="replace") for part in (block[345:500], block[:100]))
    name = f"{prefix}/{name}" if prefix else name
    try:
        size, checksum = (int(part.strip(b"\0 "), 8) for part in (block[124:136], block[148:156]))
    except ValueError:
        size = checksum = -1
    if checksum != sum(block[:148]) + sum(b" " * 8) + sum(block[156:].rstrip(b"\0")):
        raise tarfile.HeaderError("bad checksum")
    if block[156:157] != tarfile.REGTYPE:
        raise damaged(f"its member {excerpt(name)} is not a plain file")
    if not 0 <= size <= (layout.max_index_bytes(before) if name == layout.INDEX_MEMBER else layout.MAX_OBJECT_BYTES):
        raise damaged(f"its member {excerpt(name)} is too large")
    if before > layout.MAX_OBJECTS:
        raise damaged("it has too many members")
    return name, size
