"""Temporary files for what does not fit in memory.

They have no name, and are encrypted with a key that only this process has. So no Secret reaches the disk in the clear,
and what is read back is what was written.
"""

import hashlib
import io
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from vwgate.errors import UserError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_CHUNK_BYTES = 2**20


class Slot(NamedTuple):
    offset: int
    length: int


class Spool:
    """Pieces that are read back in any order. Only one thread may use it at a time."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="vwgate-", buffering=0)  # noqa: SIM115  close() closes it
        self._cipher = AESGCM(AESGCM.generate_key(256))
        self._end = 0

    def put(self, data: bytes) -> Slot:
        rest = memoryview(self._cipher.encrypt(self._end.to_bytes(12), data, None))
        slot = Slot(self._end, len(rest))
        self._end += slot.length
        try:
            self._file.seek(slot.offset)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise UserError(
                f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}; make room, or set TMPDIR"
            ) from None
        return slot

    def get(self, slot: Slot) -> bytes:
        self._file.seek(slot.offset)
        return self._cipher.decrypt(slot.offset.to_bytes(12), self._file.read(slot.length), None)

    def close(self) -> None:
        self._file.close()


class TemporaryStream:
    """A stream that is written once, and then read from its start."""

    def __init__(self) -> None:
        self.size = 0
        self.digest = hashlib.sha256()
        self._spool = Spool()
        self._slots: list[Slot] = []
        self._tail = bytearray()

    def write(self, data: bytes) -> int:
        """If this raises, the data is kept all the same. A caller that hides the error cannot cut the stream short."""
        self.size += len(data)
        self.digest.update(data)
        self._tail += data
        if len(self._tail) >= _CHUNK_BYTES:
            self._slots.append(self._spool.put(bytes(self._tail)))
            self._tail.clear()
        return len(data)

    def flush(self) -> None:
        """Writers expect this of a file. The tail is read back from memory, so it need not go anywhere."""

    def chunks(self) -> Iterator[bytes]:
        yield from map(self._spool.get, self._slots)
        if self._tail:
            yield bytes(self._tail)

    def reader(self) -> io.BufferedReader:
        return io.BufferedReader(_StreamReader(self.chunks()))

    def close(self) -> None:
        self._spool.close()


class _StreamReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(view), len(self._rest))
        view[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
