"""A folder on a disk or in a bucket, through obstore. Credentials come from the store's own environment variables.

Each call is obstore's blocking one, in a thread. Its async calls can abort the process if it exits right after one.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, InvalidPathError, NotFoundError
from obstore.store import LocalStore, from_url

from proxy.client.retry import with_retries
from routing.apierrors import excerpt
from vwgate.archive import layout
from vwgate.archive.spool import TemporaryStream
from vwgate.archive.store import s3
from vwgate.errors import UserError

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

_BUCKET_URL = re.compile(r"(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9._-]*(/[^/?#%]+)*")
_PART_BYTES = 5 * 2**20  # the least that S3 takes. obstore gives each request 30 s, so a large file moves in parts
_RETRIES: "RetryConfig" = {"max_retries": 4, "retry_timeout": timedelta(seconds=45)}
_ADVICE = {  # by a piece of obstore's error
    "builder error": "check the endpoint; one with http:// needs AWS_ALLOW_HTTP=true",
    "InvalidCertificate": "its TLS certificate is not trusted; check the endpoint, and set AWS_CA_BUNDLE to its CA",
    "501 Not Implemented": "if the server lacks If-None-Match, set AWS_CONDITIONAL_PUT=disabled",
}


class NoSuchFileError(UserError):
    """The store answered, and does not have the file."""


class StoredFile(NamedTuple):
    size: int
    written: float  # in seconds since 1970


class Folder:
    def __init__(self, url: str) -> None:
        if url.startswith("file:///"):
            url = unquote(url.removeprefix("file://"))
        self.is_local = not re.match(r"[A-Za-z0-9]+:/", url)
        if not url or not (self.is_local or _BUCKET_URL.fullmatch(url.rstrip("/"))):
            raise UserError(f"{excerpt(url)} is no store; give a folder, or s3://, gs:// or az:// and BUCKET/PREFIX")
        self.url = str(Path(url).expanduser().resolve()) if self.is_local else url.rstrip("/")
        self._bucket = s3.S3Bucket(self.url) if self.url.startswith("s3:") else None

    def url_of(self, key: str) -> str:
        return f"{self.url.rstrip('/')}/{key}"

    def split(self) -> tuple["Folder", str]:
        """The folder above, and this one's name in it. At the top, that is this folder and no name."""
        above, _, name = self.url.rpartition("/")
        return (self, "") if above.endswith(":/") else (Folder(above or "/"), name)

    async def files(self, prefix: str = "") -> dict[str, StoredFile]:
        """Every file below, by its key. Those whose keys obstore could not read are none of ours, and are left out."""
        with self._explained("list"):
            found = await asyncio.to_thread(lambda: dict(self._on_disk(prefix) if self.is_local else self._in(prefix)))
        return {key: file for key, file in found.items() if key.isprintable() and "//" not in f"/{key}"}

    def _on_disk(self, prefix: str) -> Iterator[tuple[str, StoredFile]]:
        def refuse(error: OSError) -> None:
            """A volume has lost+found, and whatever else others put there."""
            name = os.path.relpath(error.filename, self.url)
            if name == "." or (isinstance(error, PermissionError) and layout.is_own_folder(name)):
                raise error

        for place, _, names in os.walk(Path(self.url, prefix), onerror=refuse, followlinks=True):
            above = place[len(self.url) :].strip("/")
            for name in names:
                with suppress(OSError):  # it was deleted a moment ago, or is a link to nowhere
                    found = os.stat(f"{place}/{name}")  # noqa: PTH116  a Path for each would double the time
                    yield f"{above}/{name}" if above else name, StoredFile(found.st_size, found.st_mtime)

    def _in(self, prefix: str) -> Iterator[tuple[str, StoredFile]]:
        try:
            for chunk in obstore.list(self._store, prefix or None, chunk_size=1000):
                yield from ((m["path"], StoredFile(m["size"], m["last_modified"].timestamp())) for m in chunk)
        except InvalidPathError:  # obstore gives up at the first odd key
            if self._bucket is None:
                raise
            for key, size, written in self._bucket.listing(prefix and f"{prefix}/"):
                yield key, StoredFile(size, written)

    async def names(self, prefix: str = "") -> list[str]:
        """The files and folders that are directly in this one, or in `prefix`."""
        with self._explained("list"):
            return await asyncio.to_thread(self._names, prefix)

    def _names(self, prefix: str) -> list[str]:
        if self.is_local:
            place = Path(self.url, prefix)
            return os.listdir(place) if place.is_dir() or not prefix else []  # noqa: PTH208  as above
        try:
            found = obstore.list_with_delimiter(self._store, prefix or None)
            keys = [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]
        except InvalidPathError:
            if self._bucket is None:
                raise
            keys = [key for key, _, _ in self._bucket.listing(prefix and f"{prefix}/", "/")]
        return [key.rpartition("/")[2] for key in keys]

    async def size(self, key: str) -> int:
        with self._explained("read", key):
            return (await asyncio.to_thread(obstore.head, self._store, key))["size"]

    async def read(self, key: str, size: int) -> AsyncIterator[bytes]:
        if self.is_local and size <= layout.MAX_MANIFEST_BYTES:  # a thread would cost ten times the read
            with self._explained("read", key), Path(self.url_of(key)).open("rb") as file:  # noqa: ASYNC230
                whole = file.read(size)
            yield whole
            return
        for start in range(0, size, _PART_BYTES):
            with self._explained("read", key):
                part = await asyncio.to_thread(
                    obstore.get_range, self._store, key, start=start, end=min(start + _PART_BYTES, size)
                )
            yield bytes(part)

    async def create(self, key: str, content: TemporaryStream) -> None:
        """The file appears whole or not at all.

        Only a file of one part can be refused if its key is taken, so the key of a large file must be a random one.
        """
        with self._explained("write", key):
            await self._put(key, content)
            if self.is_local:
                await asyncio.to_thread(_make_durable, Path(self.url_of(key)))

    async def touch(self, key: str) -> None:
        """Makes an empty file, unless it is there."""
        with self._explained("write", key), suppress(AlreadyExistsError):
            await self._put(key, None)

    async def _put(self, key: str, content: TemporaryStream | None) -> None:
        def send() -> None:
            if self.is_local:
                Path(self.url_of(key)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if content and in_parts:
                obstore.put(self._store, key, content.chunks(), chunk_size=_PART_BYTES, max_concurrency=2)
            else:
                blind = self._bucket and os.environ.get("AWS_CONDITIONAL_PUT", "").strip() == "disabled"
                data = b"".join(content.chunks()) if content else b""
                obstore.put(self._store, key, data, mode="overwrite" if blind else "create")

        in_parts = content is not None and content.size > _PART_BYTES
        await with_retries(partial(asyncio.to_thread, send), _is_unanswered, attempts=1 if in_parts else 2)

    async def delete(self, key: str) -> None:
        """With all its versions, on S3. A file that is not there counts as deleted."""
        with self._explained("delete", key), suppress(FileNotFoundError, NotFoundError):
            await asyncio.to_thread(self._delete, key)

    def _delete(self, key: str) -> None:
        if self.is_local:
            (file := Path(self.url_of(key))).unlink()
            if layout.is_cluster_folder(key.rpartition("/")[0]):
                with suppress(OSError):  # unless it is empty
                    file.parent.rmdir()
        elif not (self._bucket and self._bucket.delete_versions(key)):
            obstore.delete(self._store, key)

    async def past_keys(self, prefix: str) -> set[str]:
        """On S3, every key that has a version. That includes files which a lifecycle rule or a DELETE has hidden."""
        if (bucket := self._bucket) is None:
            return set()
        with self._explained("list", prefix):
            return {key for key, _ in await asyncio.to_thread(bucket.versions, prefix and f"{prefix}/")}

    async def check_writable(self) -> None:
        """Finds a wrong URL or credential before there is something to store. In a bucket it leaves one empty file."""
        with self._explained("use"), suppress(AlreadyExistsError):  # a store checks the right to write first
            if self.is_local:
                Path(self.url).mkdir(mode=0o700, parents=True, exist_ok=True)
                if not os.access(self.url, os.W_OK):
                    raise PermissionError("it is not writable")
            else:
                await asyncio.to_thread(next, obstore.list(self._store, layout.RUNS_FOLDER, chunk_size=1), None)
                await self._put(layout.PROBE_FILE, None)
                await asyncio.to_thread(obstore.head, self._store, layout.PROBE_FILE)

    @cached_property
    def _store(self) -> "ObjectStore":
        if self.is_local:
            if not Path(self.url).is_dir():
                raise FileNotFoundError
            return LocalStore(self.url)
        return (s3.open_store if self._bucket else from_url)(self.url, retry_config=_RETRIES)

    @contextmanager
    def _explained(self, verb: str, key: str = "") -> Iterator[None]:
        url = self.url_of(key) if key else self.url
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            if verb in ("read", "list") and isinstance(error, NotFoundError | FileNotFoundError):
                raise NoSuchFileError(f"{url} does not exist; check the URL") from None
            why = str(error).partition("\n\nDebug source")[0][:500]
            usual = "its path, its mode and the free space" if self.is_local else "the URL and the store's variables"
            if verb == "delete":
                usual = "whether it is locked, and that you may delete it"
            advice = next((text for piece, text in _ADVICE.items() if piece in str(error)), f"check {usual}")
            raise UserError(f"cannot {verb} {url}: {why}; {advice}") from None


def _make_durable(file: Path) -> None:
    """obstore does not sync, and after a release this file is the only copy."""
    file.chmod(0o600)
    for path in (file, file.parent, file.parent.parent):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _is_unanswered(error: Exception) -> bool:
    """The server may have just closed the connection, and obstore repeats no conditional write."""
    return isinstance(error, BaseError) and "error sending request" in str(error)
