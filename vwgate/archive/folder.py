"""A folder on a disk or in a bucket, through obstore. Credentials come from the store's own environment variables.

Each call is obstore's blocking one, in a thread. Its async calls can abort the process if it exits right after one.
"""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import obstore
from obstore.exceptions import BaseError, NotFoundError
from obstore.store import LocalStore, S3Store, from_url

from routing.apierrors import excerpt
from vwgate.archive.spool import TemporaryStream
from vwgate.errors import UserError

if TYPE_CHECKING:
    from obstore.store import ObjectStore, RetryConfig

_BUCKET_URL = re.compile(r"(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9._-]*(/[^/?#%]+)*")
_PART_BYTES = 5 * 2**20  # the least that S3 takes. obstore gives each request 30 s, so a large file moves in parts
_RETRIES: "RetryConfig" = {"max_retries": 4, "retry_timeout": timedelta(seconds=45)}


class NoSuchFileError(UserError):
    """The store answered, and does not have the file."""


class Folder:
    def __init__(self, url: str) -> None:
        if url.startswith("file:///"):
            url = unquote(url.removeprefix("file://"))
        self.is_local = not re.match(r"[A-Za-z0-9]+:/", url)
        if not url or not (self.is_local or _BUCKET_URL.fullmatch(url.rstrip("/"))):
            raise UserError(f"{excerpt(url)} is no store; give a folder, or s3://, gs:// or az:// and BUCKET/PREFIX")
        self.url = str(Path(url).expanduser().resolve()) if self.is_local else url.rstrip("/")

    def url_of(self, key: str) -> str:
        return f"{self.url.rstrip('/')}/{key}"

    def split(self) -> tuple["Folder", str]:
        """The folder above, and this one's name in it. At the top, that is this folder and no name."""
        above, _, name = self.url.rpartition("/")
        return (self, "") if above.endswith(":/") else (Folder(above or "/"), name)

    async def sizes(self, prefix: str | None = None) -> dict[str, int]:
        """Every file below, by its key."""
        with self._explained("list"):
            found = await asyncio.to_thread(obstore.list(self._store, prefix).collect)
        return {meta["path"]: meta["size"] for meta in found}

    async def size(self, key: str) -> int:
        with self._explained("read", key):
            return (await asyncio.to_thread(obstore.head, self._store, key))["size"]

    async def read(self, key: str, size: int) -> AsyncIterator[bytes]:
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
            if self.is_local:
                Path(self.url_of(key)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if content.size <= _PART_BYTES:
                await asyncio.to_thread(obstore.put, self._store, key, b"".join(content.chunks()), mode="create")
            else:
                await asyncio.to_thread(
                    obstore.put, self._store, key, content.chunks(), chunk_size=_PART_BYTES, max_concurrency=2
                )
            if self.is_local:
                await asyncio.to_thread(_make_durable, Path(self.url_of(key)))

    async def check_writable(self) -> None:
        """Finds a wrong URL or credential before there is something to store. It leaves no file behind."""
        with self._explained("use"):
            if self.is_local:
                Path(self.url).mkdir(mode=0o700, parents=True, exist_ok=True)
                if not os.access(self.url, os.W_OK):
                    raise PermissionError("it is not writable")
            else:
                await asyncio.to_thread(next, obstore.list(self._store, chunk_size=1), None)

    @cached_property
    def _store(self) -> "ObjectStore":
        if self.is_local:
            if not Path(self.url).is_dir():
                raise FileNotFoundError
            return LocalStore(self.url)
        if self.url.startswith("s3:"):  # a bucket with Object Lock takes only uploads that have a checksum
            return S3Store.from_url(self.url, checksum_algorithm="SHA256", retry_config=_RETRIES)
        return from_url(self.url, retry_config=_RETRIES)

    @contextmanager
    def _explained(self, verb: str, key: str = "") -> Iterator[None]:
        url = self.url_of(key) if key else self.url
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            if verb in ("read", "list") and isinstance(error, NotFoundError | FileNotFoundError):
                raise NoSuchFileError(f"{url} does not exist; check the URL") from None
            why = str(error).partition("\n\nDebug source")[0][:500]
            advice = "its path, its mode and the free space" if self.is_local else "the URL and the store's variables"
            if "builder error" in why:
                advice = "the endpoint; one with http:// needs AWS_ALLOW_HTTP=true"
            raise UserError(f"cannot {verb} {url}: {why}; check {advice}") from None


def _make_durable(file: Path) -> None:
    """obstore does not sync, and after a release this file is the only copy."""
    file.chmod(0o600)
    for path in (file, file.parent, file.parent.parent):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
